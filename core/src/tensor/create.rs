//! Making tensors.

use std::sync::Arc;

use super::{Ints, Tensor, dims::shape_from};
use crate::{
    ByteSource, DType, Device, Element, Error, Result, Scalar,
    error::{Shown, require},
    graph::{Layout, Node, Op},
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
        let overflow =
            || Error::invalid(op, format!("{} does not fit in {dtype}", Shown(value.as_f64())));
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

    /// `torch.arange(start, end, step)`: `i32` if all three are integers, and otherwise `f32`.
    pub fn arange_by<T: Into<Scalar>>(start: T, end: T, step: T, device: &Device) -> Result<Self> {
        let (start, step) = (start.into(), step.into());
        let (first, end, by) = (start.as_f64(), end.into().as_f64(), step.as_f64());
        let count = ((end - first) / by).ceil();
        require!(
            count >= 0.0 && count.is_finite(),
            "arange",
            "steps of {by} do not lead from {first} to {end}",
            by = Shown(by),
            first = Shown(first),
            end = Shown(end)
        );
        let last = first + (count - 1.0).max(0.0) * by;
        let fits = start.dtype().is_float() || Scalar::Float(last).bits(DType::I32).is_some();
        require!(fits, "arange", "{last} does not fit in i32", last = Shown(last));
        Self::arange(count as usize, device)?.mul(step)?.add(start)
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
