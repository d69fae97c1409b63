//! Writing tensors into others.

use std::borrow::Borrow;

use super::{Tensor, dims::element_count, promote::promote};
use crate::{
    Error, Result,
    error::require,
    graph::{Dims, Layout, Node, NodeView, Op},
};

impl Tensor {
    /// This tensor, with `source` in place of the positions of one dimension from `start` on.
    ///
    /// If nothing else refers to this tensor by the time the result is evaluated, its memory is
    /// updated in place. `start` is a run-time value, so a new one compiles nothing.
    pub fn slice_scatter(&self, source: &Self, dim: isize, start: usize) -> Result<Self> {
        let axis = self.axis("slice_scatter", dim)?;
        require!(
            agree_except(self.shape(), source.shape(), axis)
                && start.saturating_add(source.shape()[axis]) <= self.shape()[axis],
            "slice_scatter",
            "shape {:?} does not fit into {:?} at position {start} of dimension {dim}",
            source.shape(),
            self.shape()
        );
        self.contiguous()?.update("slice_scatter", source, axis, start)
    }

    /// Joins tensors along a dimension that they have.
    pub fn cat<T: Borrow<Self>>(tensors: &[T], dim: isize) -> Result<Self> {
        let tensors: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        let first = tensors.first().ok_or_else(|| Error::invalid("cat", "the list is empty"))?;
        let axis = first.axis("cat", dim)?;
        let (mut shape, mut dtype) = (Dims::from_slice(first.shape()), first.dtype());
        for other in &tensors[1..] {
            require!(
                agree_except(&shape, other.shape(), axis),
                "cat",
                "shapes {:?} and {:?} may differ only in dimension {dim}",
                first.shape(),
                other.shape()
            );
            shape[axis] = shape[axis].saturating_add(other.shape()[axis]);
            dtype = promote("cat", dtype, other.dtype())?;
        }
        let len = element_count("cat", &shape)?;
        if len == 0 {
            return Self::zeros(&shape[..], dtype, &first.device);
        }
        let node = Node::pending(Op::Blank, Vec::new(), &[], dtype, len);
        let mut joined = Self {
            view: NodeView { node, layout: Layout::dense(&shape) },
            device: first.device.clone(),
        };
        let mut start = 0;
        for tensor in tensors {
            joined = joined.update("cat", tensor, axis, start)?;
            start += tensor.shape()[axis];
        }
        Ok(joined)
    }

    /// `self` is all of its node, in order.
    fn update(&self, op: &'static str, source: &Self, axis: usize, start: usize) -> Result<Self> {
        if source.numel() == 0 {
            return Ok(self.clone());
        }
        let window = self.sliced(axis, start, source.shape()[axis], 1);
        let source = source.to_dtype(self.dtype())?;
        Self::compute(op, Op::Update, &[&window, &source], &[], self.shape(), self.dtype())
    }
}

fn agree_except(a: &[usize], b: &[usize], axis: usize) -> bool {
    a.len() == b.len() && (0..a.len()).all(|other| other == axis || a[other] == b[other])
}
