//! Making tensors.

use std::sync::Arc;

use super::{Ints, Tensor, dims::shape_from};
use crate::{
    ByteSource, DType, Device, Element, Error, Result, Scalar,
    base::require,
    device::Node,
    ir::graph::{Layout, Op},
    storage::{Home, HostBytes, Value},
};

impl Tensor {
    /// Takes over elements in row-major order. They go to a GPU when an op first needs them.
    pub fn from_vec<T: Element>(data: Vec<T>, shape: impl Ints, device: &Device) -> Result<Self> {
        let shape = shape_from("from_vec", &shape)?;
        let len: usize = shape.iter().product();
        require!(
            data.len() == len,
            "from_vec",
            "shape {shape:?} takes {len} elements, not {}",
            data.len()
        );
        Self::from_source(Arc::new(HostBytes(data)), 0, &shape[..], T::DTYPE, device)
    }

    /// Copies elements in row-major order.
    pub fn from_slice<T: Element>(data: &[T], shape: impl Ints, device: &Device) -> Result<Self> {
        Self::from_vec(data.to_vec(), shape, device)
    }

    /// A tensor whose little-endian, row-major elements start at `offset` in a source.
    ///
    /// Nothing is read yet. The source stays the tensor's home: under a memory budget, the pager
    /// drops parts of it from the GPU and reads them again.
    pub fn from_source(
        source: Arc<dyn ByteSource>,
        offset: u64,
        shape: impl Ints,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape = shape_from("from_source", &shape)?;
        let layout = Layout::dense(&shape);
        require!(
            cfg!(feature = "quantised") || !matches!(dtype, DType::Quantised(_)),
            "from_source",
            "{dtype} needs the cargo feature `quantised`"
        );
        let block = dtype.block_len();
        require!(
            shape.last().unwrap_or(&1) % block == 0,
            "from_source",
            "the last size of a {dtype} tensor must be a multiple of {block}, and {shape:?} has another"
        );
        if offset.saturating_add(dtype.bytes(layout.len())) > source.size() {
            let message =
                format!("it ends before the {dtype} {shape:?} tensor at byte {offset} does");
            return Err(Error::file(source.name(), message));
        }
        if layout.len() == 0 {
            return Ok(Self::constant(0, &shape, dtype, device));
        }
        let node = Node::ready(Value::from_source(Home { source, offset }, dtype, layout.len()));
        Ok(Self::showing(node, layout, device))
    }

    /// One value everywhere. It takes no memory.
    pub fn full(
        shape: impl Ints,
        value: impl Into<Scalar>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::filled("full", &shape_from("full", &shape)?, value.into(), dtype, device)
    }

    pub(super) fn filled(
        op: &'static str,
        shape: &[usize],
        value: Scalar,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let overflow = || Error::invalid(op, format!("{value} does not fit in {dtype}"));
        Ok(Self::constant(value.bits(dtype).ok_or_else(overflow)?, shape, dtype, device))
    }

    /// All zeros.
    pub fn zeros(shape: impl Ints, dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 0, dtype, device)
    }

    /// All ones.
    pub fn ones(shape: impl Ints, dtype: DType, device: &Device) -> Result<Self> {
        Self::full(shape, 1, dtype, device)
    }

    /// The `i32` values 0, 1, and so on below `count`. It takes no memory.
    pub fn arange(count: usize, device: &Device) -> Result<Self> {
        let layout = Layout::dense(&shape_from("arange", &count)?);
        let node = Node::pending(Op::Iota, Vec::new(), &[], DType::I32, count.max(1));
        let all = Self::showing(node, layout.clone(), device);
        Ok(all.with_layout(layout))
    }

    /// `torch.arange(start, end, step)`. Floats give `f32`. Integers give `i32`, or `i64` if that
    /// cannot hold them.
    pub fn arange_by<T: Into<Scalar>>(start: T, end: T, step: T, device: &Device) -> Result<Self> {
        let (start, end, step) = (start.into(), end.into(), step.into());
        let (count, dtype) = match (start, end, step) {
            (Scalar::Int(start), Scalar::Int(end), Scalar::Int(step)) if step != 0 => {
                let count = end.abs_diff(start).div_ceil(step.unsigned_abs());
                let last = start.wrapping_add(step.wrapping_mul(count.saturating_sub(1) as i64));
                let fits = [start, last, step].iter().all(|&it| i32::try_from(it).is_ok());
                let direction = if (end < start) == (step < 0) { 1.0 } else { -1.0 };
                (direction * count as f64, if fits { DType::I32 } else { DType::I64 })
            }
            _ => (((end.as_f64() - start.as_f64()) / step.as_f64()).ceil(), DType::I32),
        };
        require!(
            count >= 0.0 && count.is_finite(),
            "arange",
            "steps of {step} do not lead from {start} to {end}"
        );
        Self::arange(count as usize, device)?.to_dtype(dtype)?.mul(step)?.add(start)
    }

    /// `steps` evenly spaced `f32` values, from `start` to `end` inclusive.
    pub fn linspace(start: f64, end: f64, steps: usize, device: &Device) -> Result<Self> {
        let (at, last) = (Self::arange(steps, device)?, steps.saturating_sub(1) as i64);
        let step = (end - start) / last.max(1) as f64;
        // Each half counts from its own end, so that both ends are exact.
        at.le(last / 2)?.where_cond(at.mul(step)?.add(start)?, at.sub(last)?.mul(step)?.add(end)?)
    }

    /// Ones on the diagonal of a square of zeros.
    pub fn eye(size: usize, dtype: DType, device: &Device) -> Result<Self> {
        let at = Self::arange(size, device)?;
        at.unsqueeze(1)?.eq(&at)?.to_dtype(dtype)
    }

    /// Zeros with this tensor's shape, dtype and device.
    #[must_use]
    pub fn zeros_like(&self) -> Self {
        Self::constant(0, self.shape(), self.dtype(), &self.0.device)
    }

    /// Ones with this tensor's shape, dtype and device.
    #[must_use]
    pub fn ones_like(&self) -> Self {
        self.full_like(1).expect("every dtype holds 1")
    }

    /// One value, with this tensor's shape, dtype and device.
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Self> {
        Self::filled(
            "full_like",
            self.shape(),
            value.into(),
            self.dtype().computed(),
            &self.0.device,
        )
    }

    /// For each element of `shape`, its position along one dimension.
    pub(super) fn positions(shape: &[usize], axis: usize, device: &Device) -> Result<Self> {
        Ok(Self::arange(shape[axis], device)?.along(axis, shape.len())?.broadcast(shape))
    }
}
