//! The checks of a compiled function on a GPU. They are ops like any other, and leave what they find
//! in the device's flag, so a call need not wait for them.

use super::{Tensor, scope::stand_in};
use crate::{DType, Device, Result, base::Site};

pub(crate) struct LateChecks {
    /// The stand-in for the flag as a call finds it, and the flag after the checks so far.
    pub flag_before: Tensor,
    pub flag: Tensor,
    /// Neither these checks nor those of an earlier call have found a bad index.
    pub is_clear: Tensor,
    /// An argument of the program.
    pub first_code: Tensor,
    pub lookups: Vec<(Site, usize)>,
}

impl LateChecks {
    pub fn new(op: &'static str, device: &Device) -> Result<Self> {
        let flag = stand_in(op, &[2], DType::U32, device);
        Ok(Self {
            is_clear: flag.select(0, 0)?.eq(0)?,
            flag_before: flag.clone(),
            flag,
            first_code: Tensor::constant(0, &[], DType::U32, device),
            lookups: Vec::new(),
        })
    }

    /// Checks indices for a table of so many rows. Returns them with a harmless one for each that is bad.
    pub fn add(&mut self, index: &Tensor, rows: usize, site: Site) -> Result<Tensor> {
        // A negative index becomes a huge one.
        let unsigned = index.to_dtype(DType::U32)?;
        let (highest, last_row) = (unsigned.amax((), false)?, rows as i64 - 1);
        let code = self.first_code.add(self.lookups.len() as i64)?;
        let raised = Tensor::arange(2, index.device())?.eq(0)?.where_cond(code, &highest)?;
        let is_first = self.is_clear.logical_and(&highest.gt(last_row)?)?;
        self.flag = is_first.where_cond(raised, &self.flag)?;
        self.is_clear = self.flag.select(0, 0)?.eq(0)?;
        self.lookups.push((site, rows));
        index.clamp(0, last_row)
    }
}
