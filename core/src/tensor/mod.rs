//! The tensor API. It checks arguments, and builds the graph.

mod activation;
mod attention;
mod create;
mod dims;
mod elementwise;
mod index;
mod join;
mod matmul;
mod norm;
mod operators;
mod promote;
mod read;
mod reduce;
mod view;

use std::fmt;

pub use attention::AttentionOptions;
pub use dims::{Int, Ints};
pub use promote::Operand;
pub use read::eval;

use crate::{
    DType, Device, Result,
    error::require,
    graph::{Layout, Node, NodeView, Op},
};

/// An immutable n-dimensional array on a device. Cloning it is cheap, and shares the data.
///
/// Names and semantics follow PyTorch, with negative dimensions, broadcasting and type promotion.
/// Ops are lazy. They check their arguments at the call, and run at [`eval`](Self::eval) or when
/// the result is read.
#[derive(Clone)]
pub struct Tensor {
    view: NodeView,
    device: Device,
}

impl Tensor {
    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.view.layout.shape
    }

    /// The number of dimensions.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.view.layout.len()
    }

    /// The size of one dimension.
    pub fn size(&self, dim: isize) -> Result<usize> {
        Ok(self.shape()[self.axis("size", dim)?])
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.node.dtype
    }

    /// Where it is computed.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Adds a node to the graph. The operands are not empty unless the result is.
    fn compute(
        name: &'static str,
        op: Op,
        operands: &[&Self],
        arguments: &[u32],
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        let device = &operands[0].device;
        for other in operands {
            require!(
                other.device == *device,
                name,
                "its tensors are on different devices: {} and {}, or two that were opened apart",
                device,
                other.device
            );
        }
        let len = dims::element_count(name, shape)?;
        tracing::debug!(target: "coracle::placement", "{name} -> {dtype} {shape:?} on {device}");
        if len == 0 {
            return Ok(Self::constant(0, shape, dtype, device));
        }
        let operands = operands.iter().map(|operand| operand.view.clone()).collect();
        let node = Node::pending(op, operands, arguments, dtype, len);
        Ok(Self { view: NodeView { node, layout: Layout::dense(shape) }, device: device.clone() })
    }

    /// One element, seen everywhere in `shape`. Every empty tensor is one of these, so no kernel
    /// ever meets an empty buffer.
    fn constant(bits: u32, shape: &[usize], dtype: DType, device: &Device) -> Self {
        let node = Node::pending(Op::Constant, Vec::new(), &[bits], dtype, 1);
        let layout = Layout::dense(&[]).broadcast(shape);
        Self { view: NodeView { node, layout }, device: device.clone() }
    }

    /// Another view of the same data.
    fn with_layout(&self, layout: Layout) -> Self {
        if layout.shape.contains(&0) {
            return Self::constant(0, &layout.shape, self.dtype(), &self.device);
        }
        Self {
            view: NodeView { node: self.view.node.clone(), layout },
            device: self.device.clone(),
        }
    }
}

/// Shows the dtype, shape and device. It never reads the data.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype(), self.shape(), self.device)
    }
}
