//! What convolution and pooling share: batches of planes, and a window's geometry.

use super::{Tensor, dims::element_count};
use crate::{
    Result,
    base::require,
    ir::graph::{Axis, Dims, Window},
};

impl Window {
    pub(super) fn of(op: &'static str, axes: &[Axis]) -> Result<Self> {
        for axis in axes {
            let reach = (axis.output * axis.stride)
                .saturating_add(axis.span())
                .saturating_add(axis.padding);
            element_count(op, &[reach])?;
        }
        let mut window = [Axis::NONE; 3];
        window[3 - axes.len()..].copy_from_slice(axes);
        Ok(Self(window))
    }

    pub(super) fn output_shape(&self, dims: usize) -> Dims {
        self.0[3 - dims..].iter().map(|axis| axis.output).collect()
    }
}

impl Tensor {
    /// The sizes of its last `dims` dimensions, which follow the channels and perhaps a batch.
    pub(super) fn plane(&self, op: &'static str, dims: usize) -> Result<&[usize]> {
        self.require_float(op)?;
        let plane = &self.shape()[self.ndim().saturating_sub(dims)..];
        require!(
            (dims + 1..=dims + 2).contains(&self.ndim()) && !plane.contains(&0),
            op,
            "shape {:?} must be a batch (which may be left out), the channels, and {dims} more sizes above zero",
            self.shape()
        );
        Ok(plane)
    }
}
