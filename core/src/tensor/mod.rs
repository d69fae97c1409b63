//! The tensor API. It checks arguments, and builds the graph.

mod activation;
mod arithmetic;
mod attention;
mod attention_blocks;
mod attention_gradient;
mod attention_options;
pub(crate) mod autocast;
pub mod autograd;
mod bag;
mod batch_norm;
mod blocks;
#[cfg(feature = "gpu")]
mod buffer;
#[cfg(any(feature = "fft", feature = "linalg"))]
pub(crate) mod built_in;
pub(crate) mod cells;
mod complex;
#[cfg(feature = "compile")]
mod control;
mod convolution;
mod create;
mod ctc;
mod custom;
mod derivatives;
mod diagonals;
mod dims;
mod distance;
mod einsum;
mod elementwise;
mod everyday;
#[cfg(feature = "models")]
pub(crate) mod gathered;
mod grids;
mod host_check;
mod index;
mod interpolate;
mod join;
#[cfg(feature = "compile")]
pub(crate) mod late_check;
mod loss;
mod matmul;
mod norm;
mod operators;
mod order;
mod pad;
mod pages;
mod patches;
mod pool;
mod print;
mod products;
pub(crate) mod promote;
mod put;
mod quantiles;
#[cfg(feature = "quantised")]
mod quantise;
mod random;
mod read;
mod rearrange;
mod reduce;
mod rope;
#[cfg(feature = "models")]
pub(crate) mod routed;
mod sample;
mod scan;
mod scatter;
#[cfg_attr(not(feature = "compile"), path = "no_scope.rs")]
pub(crate) mod scope;
mod slicing;
mod sorts;
mod special;
mod statistics;
#[cfg(feature = "models")]
mod stored;
pub(crate) mod tape;
mod variable_size;
mod view;
pub(crate) mod wide;
mod window;

use std::{
    fmt,
    sync::{Arc, Weak},
};

pub use attention_options::AttentionOptions;
pub use autocast::autocast;
pub use bag::{BagMode, BagOptions};
pub use batch_norm::RunningStats;
#[cfg(feature = "gpu")]
pub use buffer::TensorBuffer;
#[cfg(feature = "compile")]
pub use control::{cond, for_loop, vmap};
pub use convolution::ConvOptions;
pub use ctc::CtcOptions;
pub use custom::{CustomGradient, CustomOp};
pub use dims::{Int, Ints};
pub use grids::Indexing;
pub use interpolate::{Interpolation, Resize};
pub use loss::{ClassOptions, Reduction};
pub use pad::PadMode;
pub use pool::PoolOptions;
pub use promote::Operand;
pub use quantiles::QuantileMethod;
pub use read::{Reading, eval};
pub use sample::{SampleMode, SampleOptions, SamplePadding};
pub use scatter::ScatterReduce;
pub use slicing::{Index, Indices, NewAxis, Rest, step};
pub use variable_size::Unique;
pub(crate) use {
    dims::{collect, sizes_for},
    host_check::HostCheck,
    view::Span,
};

use crate::{
    DType, Device, Result,
    base::require,
    device::{Node, NodeView, note_placement},
    ir::graph::{Layout, MAX_ELEMENTS, Op, Routine},
};

/// An immutable n-dimensional array on a device. Cloning it is cheap, and shares the data.
///
/// Names and semantics follow PyTorch, with negative dimensions, broadcasting and type promotion.
/// Ops are lazy. They check their arguments at the call, and run at [`eval`](Self::eval) or when
/// the result is read.
#[derive(Clone)]
pub struct Tensor(Arc<Parts>);

/// Behind a pointer, since moving and dropping them in place at every `?` would double the code.
#[derive(Clone)]
struct Parts {
    view: NodeView,
    device: Device,
    /// Present if gradients flow to it or through it.
    tape: Option<Arc<tape::Step>>,
}

/// A tensor, for as long as something else holds its data. It stops no work in place.
pub(crate) struct WeakTensor(Weak<Node>, Layout, Device);

impl WeakTensor {
    pub fn upgrade(&self) -> Option<Tensor> {
        Some(Tensor::showing(self.0.upgrade()?, self.1.clone(), &self.2))
    }
}

impl Tensor {
    /// Whether one is a clone of the other, like Python's `is`. It compares no elements.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.0.view.layout.shape
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.0.view.layout.len()
    }

    /// The size of one dimension.
    pub fn size(&self, dim: isize) -> Result<usize> {
        Ok(self.shape()[self.axis("size", dim)?])
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.view.node.dtype
    }

    /// Where it is computed.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.0.view.node
    }

    #[cfg(feature = "compile")]
    pub(crate) fn layout(&self) -> &Layout {
        &self.0.view.layout
    }

    pub(crate) fn downgrade(&self) -> WeakTensor {
        WeakTensor(Arc::downgrade(self.node()), self.0.view.layout.clone(), self.0.device.clone())
    }

    pub(crate) fn showing(node: Arc<Node>, layout: Layout, device: &Device) -> Self {
        Self(Arc::new(Parts {
            view: NodeView { node, layout },
            device: device.clone(),
            tape: None,
        }))
    }

    /// Adds a node for a kernel that wants its operands dense, and in their lanes' dtypes.
    pub(crate) fn routine(
        name: &'static str,
        routine: Routine,
        operands: &[&Self],
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        let dense = operands.iter().map(|it| it.detach().widened()?.contiguous());
        let dense = dense.collect::<Result<Vec<_>>>()?;
        let op = Op::Routine(Box::new(routine));
        Self::compute(name, op, &dense.iter().collect::<Vec<_>>(), &[], shape, dtype)
    }

    /// Adds a node to the graph, with no gradient. The operands are not empty unless the result is.
    fn compute(
        name: &'static str,
        op: Op,
        operands: &[&Self],
        arguments: &[u32],
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        let device = &operands[0].0.device;
        for other in operands {
            require!(
                other.0.device == *device,
                name,
                "its tensors are on different devices: {} and {}{}; move one with `to`",
                device,
                other.0.device,
                if other.device().info().id == device.info().id { ", opened apart" } else { "" }
            );
        }
        wide::require_support(name, &op, operands, dtype)?;
        let len = dims::intermediate_count(name, shape)?;
        note_placement(format_args!("{name} -> {dtype} {shape:?} on {device}"));
        if len == 0 {
            return Ok(Self::constant(0, shape, dtype, device));
        }
        device.count_op();
        let views = operands.iter().map(|operand| operand.0.view.clone()).collect();
        let node = Node::pending(op, views, arguments, dtype.computed(), len);
        if len > MAX_ELEMENTS {
            node.never_store();
        }
        let result = Self::showing(node, Layout::dense(shape), device);
        #[cfg(feature = "anomaly")]
        autograd::anomaly::note(operands, &result);
        Ok(result)
    }

    /// One element, seen everywhere in `shape`. Every empty tensor is one of these, so no kernel
    /// ever meets an empty buffer.
    pub(crate) fn constant(bits: u64, shape: &[usize], dtype: DType, device: &Device) -> Self {
        let words = &[bits as u32, (bits >> 32) as u32][..dtype.lane().words()];
        let node = Node::pending(Op::Constant, Vec::new(), words, dtype.computed(), 1);
        let layout = Layout::dense(&[]).broadcast(shape);
        Self::showing(node, layout, device)
    }

    /// Another view of the same data, with no gradient.
    fn with_layout(&self, layout: Layout) -> Self {
        if layout.shape.contains(&0) {
            return Self::constant(0, &layout.shape, self.dtype(), &self.0.device);
        }
        Self::showing(self.0.view.node.clone(), layout, &self.0.device)
    }
}

/// Shows the dtype, shape and device. It never reads the data.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype(), self.shape(), self.0.device)
    }
}
