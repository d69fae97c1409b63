//! Making tensors.

use std::sync::Arc;

use super::{Ints, Tensor, dims::shape_from};
use crate::{
    ByteSource, DType, Device, Element, Error, Result, Scalar,
    error::require,
    graph::{Layout, Node, NodeView, Op},
    storage::{Home, HostBytes, Sharding, Value},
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
        if offset.saturating_add(dtype.bytes(layout.len())) > source.size() {
            let message =
                format!("it ends before the {dtype} {shape:?} tensor at byte {offset} does");
            return Err(Error::file(source.name(), message));
        }
        if layout.len() == 0 {
            return Ok(Self::constant(0, &shape, dtype, device));
        }
        let sharding = Sharding::by_rows(&shape, dtype, device.target().shard_bytes);
        let node =
            Node::ready(Value::at_home(Home { source, offset }, dtype, layout.len(), sharding));
        Ok(Self { view: NodeView { node, layout }, device: device.clone() })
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
        let overflow = || Error::invalid(op, format!("{} does not fit in {dtype}", value.as_f64()));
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
        let all = Self { view: NodeView { node, layout: layout.clone() }, device: device.clone() };
        Ok(all.with_layout(layout))
    }

    /// For each element of `shape`, its position along one dimension.
    pub(super) fn positions(shape: &[usize], axis: usize, device: &Device) -> Result<Self> {
        let along = Self::arange(shape[axis], device)?;
        let mut column = vec![1; shape.len() - axis];
        column[0] = shape[axis];
        Ok(along.reshaped(&column)?.broadcast(shape))
    }
}
