//! Where f64 and c64 can be computed. Nothing stands in for them where they cannot.

use super::Tensor;
use crate::{
    DType, Result,
    base::{IS_NATIVE, Lane, function::Function, require},
    ir::graph::{Op, Routine},
};

/// Fails unless the build, the device and the op's kernel all have these dtypes.
pub(super) fn require_support(
    name: &'static str,
    op: &Op,
    operands: &[&Tensor],
    result: DType,
) -> Result<()> {
    let mut dtypes = operands.iter().map(|it| it.dtype()).chain([result]);
    let Some(wide) = dtypes.clone().find(|it| it.lane().is_optional()) else { return Ok(()) };
    let has_kernel = match op {
        // Any build and any device can move the elements, and round an f64 to f32.
        Op::Gather { .. } | Op::Update => return Ok(()),
        Op::Map { function: Function::Identity, lane }
            if lane.dtype() == result || (*lane, result) == (Lane::F64, DType::F32) =>
        {
            return Ok(());
        }
        Op::Map { .. } | Op::Reduce { .. } | Op::Custom(_) => true,
        Op::Matmul(_) => result == DType::F64,
        Op::Routine(routine) => matches!(**routine, Routine::Scan { .. }),
        _ => false,
    };
    require_built(name, wide.lane())?;
    require!(has_kernel, name, "it does not take {wide}; cast with to_dtype");
    let device = operands[0].device();
    require!(
        device.target().has_f64 || dtypes.all(|it| it != DType::F64),
        name,
        "{device} has no f64; use the CPU, or cast to f32"
    );
    Ok(())
}

pub(super) fn require_built(name: &'static str, lane: Lane) -> Result<()> {
    let remedy = match lane {
        _ if !IS_NATIVE => "import coracle/science before init",
        Lane::F64 => "turn on the cargo feature `f64`",
        _ => "turn on the cargo feature `complex`",
    };
    require!(lane.is_built(), name, "to compute in {}, {remedy}", lane.dtype());
    Ok(())
}

/// Together they would need complex numbers of 128 bits.
pub(crate) fn refuse_mixing(name: &'static str, dtype: DType, operand: &Tensor) -> Result<()> {
    let is_mixed = dtype.is_computed_complex() && operand.dtype() == DType::F64;
    require!(!is_mixed, name, "there is no complex type of f64; cast that operand to f32");
    Ok(())
}

impl Tensor {
    /// A setting that is given as an f32. Beside an f64 it means the decimal that was typed: 0.1, and not 0.10000000149.
    pub(super) fn setting(&self, given: f32) -> f64 {
        match self.dtype().is_computed_f64() {
            true => given.to_string().parse().expect("Rust reads the floats that it prints"),
            false => given.into(),
        }
    }

    /// As f32, for work that exists in no other type.
    pub(crate) fn as_single(&self, op: &'static str) -> Result<Self> {
        require!(self.dtype() != DType::F64, op, "it does not take f64; cast with to_dtype");
        self.to_dtype(DType::F32)
    }

    /// Integers that order as its elements do, if those are too wide for the kernels that sort.
    pub(super) fn wide_sort_keys(&self, op: &'static str) -> Result<Option<Self>> {
        require!(!self.dtype().is_complex(), op, "complex numbers have no order");
        if !self.dtype().is_computed_f64() {
            return Ok((self.dtype() == DType::I64).then(|| self.clone()));
        }
        let [low, high] = [Function::LowKey, Function::HighKey]
            .map(|word| Self::apply(op, word, &[&self.detach()], Lane::F64, DType::I64));
        high?.sub(1i64 << 31)?.bitwise_left_shift(32)?.add(low?).map(Some)
    }
}
