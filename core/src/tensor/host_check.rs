//! Checks of indices that the host has. They spare the device its own check, and the read of a flag.

use super::Tensor;
use crate::{DType, Error, Result, Scalar, Shareable, device::NodeView, tensor::scope};

trait Rule: Fn(&mut dyn Iterator<Item = i32>) -> Result<()> + Shareable {}
impl<F: Fn(&mut dyn Iterator<Item = i32>) -> Result<()> + Shareable> Rule for F {}

/// Takes the elements in row-major order.
pub(crate) struct HostCheck(Box<dyn Rule>);

impl HostCheck {
    pub fn new(
        rule: impl Fn(&mut dyn Iterator<Item = i32>) -> Result<()> + Shareable + 'static,
    ) -> Self {
        Self(Box::new(rule))
    }

    /// For a view of so many elements that all show one number.
    #[cfg(feature = "compile")]
    pub fn run_on(&self, number: Scalar, count: usize) -> Result<()> {
        let number = number.as_i64().unwrap_or_default().clamp(i32::MIN.into(), i32::MAX.into());
        self.0(&mut std::iter::repeat_n(number as i32, count))
    }

    /// Says whether the host has the elements.
    pub fn run(&self, view: &NodeView) -> Result<bool> {
        let value = view.node.value().filter(|it| matches!(it.dtype, DType::I32 | DType::I64));
        let Some(bytes) = value.as_ref().and_then(|it| it.host_bytes()) else { return Ok(false) };
        let element = |address: usize| match view.node.dtype {
            DType::I64 => {
                let long: i64 = bytemuck::pod_read_unaligned(&bytes[8 * address..][..8]);
                long.clamp(i32::MIN.into(), i32::MAX.into()) as i32
            }
            _ => bytemuck::pod_read_unaligned(&bytes[4 * address..][..4]),
        };
        self.0(&mut view.layout.addresses().map(element)).map(|()| true)
    }
}

impl Tensor {
    /// Its elements, if they are integers that the host has already, as after [`from_vec`](Self::from_vec).
    /// It runs nothing and waits for nothing.
    pub fn host_integers(&self) -> Option<Vec<i64>> {
        let value = self.node().value().filter(|it| it.dtype.is_integer())?;
        let (bytes, size) = (value.host_bytes()?, value.dtype.size());
        let element = |at: usize| Scalar::decode(&bytes[size * at..][..size], value.dtype).as_i64();
        self.0.view.layout.addresses().map(element).collect()
    }

    /// These integers in an `i32` tensor that the host has, if it has them. One that does not fit is
    /// an error.
    pub(crate) fn narrowed_on_host(&self, op: &'static str) -> Result<Option<Self>> {
        // What is broadcast stays so.
        let mut layout = self.0.view.layout.clone();
        let dims = layout.shape.iter_mut().zip(&layout.strides);
        dims.filter(|it| *it.1 == 0).for_each(|(size, _)| *size = (*size).min(1));
        let distinct = self.with_layout(layout);
        let Some(integers) = distinct.host_integers() else { return Ok(None) };
        let too_large = |it| Error::invalid(op, format!("{it} is out of range for i32"));
        let narrow = integers.into_iter().map(|it| i32::try_from(it).map_err(|_| too_large(it)));
        let narrow =
            Self::from_vec(narrow.collect::<Result<_>>()?, distinct.shape(), self.device())?;
        Ok(Some(narrow.broadcast(self.shape())))
    }

    /// These integers as `i32`. None wraps around into the range of a dimension.
    pub(crate) fn as_indices(&self, op: &'static str) -> Result<Self> {
        if !matches!(self.dtype(), DType::I64 | DType::U32) {
            return self.to_dtype(DType::I32);
        }
        let on_device =
            || self.to_dtype(DType::I64)?.clamp(i32::MIN, i32::MAX)?.to_dtype(DType::I32);
        self.narrowed_on_host(op)?.map_or_else(on_device, Ok)
    }

    /// Says whether it is checked: now, or before each replay of what is being compiled.
    pub(crate) fn checked_on_host(&self, check: HostCheck) -> Result<bool> {
        Ok(self.numel() == 0 || check.run(&self.0.view)? || scope::postpones(&self.0.view, check))
    }
}
