//! Views: other shapes over the same data, with no copy.

use super::{
    Ints, Tensor,
    dims::{collect, intermediate_count, sizes_from, wrap},
    tape::Rule,
};
use crate::{
    Error, ErrorKind, Result,
    base::{function::Function, require, sort_by_number},
    ir::graph::{Dims, Layout},
};

/// `count` positions of one dimension, `step` apart from `start` on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub axis: usize,
    pub start: usize,
    pub count: usize,
    pub step: isize,
}

impl Span {
    pub fn ends_before(self, other: Self) -> bool {
        let are_plain = self.axis == other.axis && self.step == 1 && other.step == 1;
        are_plain && self.start + self.count <= other.start
    }

    pub(super) fn of(self, layout: &Layout) -> Layout {
        layout.slice(self.axis, self.start, self.count, self.step)
    }
}

/// The four views that all others are made of. Their arguments are checked already.
impl Tensor {
    pub(super) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape && !self.requires_grad() {
            return Ok(self.clone());
        }
        let view = if self.numel() == 0 {
            Self::constant(0, shape, self.dtype(), &self.0.device)
        } else if let Some(layout) = self.0.view.layout.reshape(shape) {
            self.with_layout(layout)
        } else {
            return self.copy()?.reshaped(shape);
        };
        let from = Dims::from_slice(self.shape());
        Ok(view.record_stateless(&[self], move |grad, _| grad.reshaped(&from)))
    }

    pub(super) fn broadcast(&self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self.clone();
        }
        let (from, view) =
            (Dims::from_slice(self.shape()), self.with_layout(self.0.view.layout.broadcast(shape)));
        view.record_stateless(&[self], move |grad, _| grad.summed_to(&from))
    }

    /// Undoes a broadcast from `shape`.
    pub(crate) fn summed_to(&self, shape: &[usize]) -> Result<Self> {
        let added = self.ndim() - shape.len();
        let is_repeated = |&axis: &usize| axis < added || shape[axis - added] != self.shape()[axis];
        let axes: Dims = (0..self.ndim()).filter(is_repeated).collect();
        match axes.is_empty() {
            true => Ok(self.clone()),
            false => self.widened()?.sum(&axes[..], true)?.reshaped(shape),
        }
    }

    pub(super) fn permuted(&self, order: &[usize]) -> Self {
        let order = Dims::from_slice(order);
        self.with_layout(self.0.view.layout.permute(&order)).record_stateless(
            &[self],
            move |grad, _| {
                let mut back: Dims = (0..order.len()).collect();
                sort_by_number(&mut back, |&axis| order[axis] as u128);
                Ok(grad.permuted(&back))
            },
        )
    }

    pub(super) fn sliced(&self, axis: usize, start: usize, count: usize, step: isize) -> Self {
        if (count, step) == (self.shape()[axis], 1) && !self.requires_grad() {
            return self.clone();
        }
        let span = Span { axis, start, count, step };
        let view = self.with_layout(span.of(&self.0.view.layout));
        if count == self.shape()[axis] {
            // All positions, forwards or backwards.
            return view.record_stateless(&[self], move |grad, _| {
                Ok(grad.sliced(axis, start, count, step))
            });
        }
        view.record_with(&[self], || Rule::Part(span))
    }

    /// The same elements in a dense node of their own.
    pub(crate) fn copy(&self) -> Result<Self> {
        Self::apply("contiguous", Function::Identity, &[self], self.dtype().lane(), self.dtype())
    }
}

#[coracle_derive::ops]
impl Tensor {
    /// The same elements, laid out densely in row-major order. It copies only if they are not, or
    /// are quantised.
    pub fn contiguous(&self) -> Result<Self> {
        let (node, layout) = (&self.0.view.node, &self.0.view.layout);
        let is_plain = !node.is_generated() && node.dtype.blocks().is_none();
        if layout.covers(node.len) && is_plain { Ok(self.clone()) } else { self.copy() }
    }

    /// The same elements in another shape. One size may be -1, and is then inferred. It copies only
    /// if strides cannot express the result.
    pub fn reshape(&self, shape: impl Ints) -> Result<Self> {
        self.reshaped(&infer_shape("reshape", &collect(&shape), self.shape())?)
    }

    /// Repeats it along new leading dimensions and those of size 1. A size of -1 is kept.
    pub fn expand(&self, shape: impl Ints) -> Result<Self> {
        let mut sizes = collect(&shape);
        let mismatch = |sizes: &[i64]| {
            Error::invalid("expand", format!("shape {:?} cannot expand to {sizes:?}", self.shape()))
        };
        let added = sizes.len().checked_sub(self.ndim()).ok_or_else(|| mismatch(&sizes))?;
        for (axis, &own) in self.shape().iter().enumerate() {
            match sizes[added + axis] {
                -1 => sizes[added + axis] = own as i64,
                size if own == 1 || size == own as i64 => {}
                _ => return Err(mismatch(&sizes)),
            }
        }
        let shape = sizes_from("expand", &&sizes[..])?;
        intermediate_count("expand", &shape).map(|_| self.broadcast(&shape))
    }

    /// Reorders the dimensions: dimension `i` of the result is `dims[i]`.
    pub fn permute(&self, dims: impl Ints) -> Result<Self> {
        let order = self.axes("permute", &dims)?;
        require!(
            order.len() == self.ndim(),
            "permute",
            "{:?} does not name every dimension of shape {:?}",
            collect(&dims),
            self.shape()
        );
        Ok(self.permuted(&order))
    }

    /// Swaps two dimensions.
    pub fn transpose(&self, dim0: isize, dim1: isize) -> Result<Self> {
        let mut order: Dims = (0..self.ndim()).collect();
        if let ([a], [b]) =
            (&self.axes("transpose", &dim0)?[..], &self.axes("transpose", &dim1)?[..])
        {
            order.swap(*a, *b);
        }
        Ok(self.permuted(&order))
    }

    /// Reverses the order along some dimensions.
    pub fn flip(&self, dims: impl Ints) -> Result<Self> {
        let reverse = |tensor: Self, axis: usize| {
            let size = tensor.shape()[axis];
            tensor.sliced(axis, size.saturating_sub(1), size, -1)
        };
        Ok(self.axes("flip", &dims)?.into_iter().fold(self.clone(), reverse))
    }

    /// Inserts a dimension of size 1.
    pub fn unsqueeze(&self, dim: isize) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        shape.insert(self.new_axis("unsqueeze", dim)?, 1);
        self.reshaped(&shape)
    }

    /// Removes those of `dims` that have size 1. With `()` it removes all that have.
    pub fn squeeze(&self, dims: impl Ints) -> Result<Self> {
        let (all, axes) = (collect(&dims).is_empty(), self.axes("squeeze", &dims)?);
        let sizes = self.shape().iter().enumerate();
        let kept = sizes.filter(|&(axis, &size)| size != 1 || !(all || axes.contains(&axis)));
        self.reshaped(&kept.map(|(_, &size)| size).collect::<Dims>())
    }

    /// Merges the dimensions from `start_dim` to `end_dim`, both included.
    pub fn flatten(&self, start_dim: isize, end_dim: isize) -> Result<Self> {
        let (at_least_1d, start) = self.with_axis("flatten", start_dim)?;
        let end = at_least_1d.axis("flatten", end_dim)?;
        require!(start <= end, "flatten", "dimension {start_dim} comes after {end_dim}");
        let mut shape = Dims::from_slice(at_least_1d.shape());
        let merged = shape.drain(start..=end).product();
        shape.insert(start, merged);
        self.reshaped(&shape)
    }

    /// Splits one dimension into several. One size may be -1.
    pub fn unflatten(&self, dim: isize, sizes: impl Ints) -> Result<Self> {
        let axis = self.axis("unflatten", dim)?;
        let mut shape = Dims::from_slice(self.shape());
        let size = shape.remove(axis);
        shape.insert_from_slice(axis, &infer_shape("unflatten", &collect(&sizes), &[size])?);
        self.reshaped(&shape)
    }

    /// `length` positions of one dimension, from `start` on.
    pub fn narrow(&self, dim: isize, start: isize, length: usize) -> Result<Self> {
        let axis = self.axis("narrow", dim)?;
        let size = self.shape()[axis];
        let first = if start < 0 { size.checked_add_signed(start) } else { Some(start as usize) };
        let first =
            first.filter(|first| first.saturating_add(length) <= size).ok_or_else(|| {
                let shape = self.shape();
                Error::invalid(
                    "narrow",
                    format!("{length} from {start} on leave dimension {dim} of shape {shape:?}"),
                )
            })?;
        Ok(self.sliced(axis, first, length, 1))
    }

    /// One position of a dimension, which is removed.
    pub fn select(&self, dim: isize, index: isize) -> Result<Self> {
        let axis = self.axis("select", dim)?;
        let (index, size) = (index as i64, self.shape()[axis]);
        self.sliced(axis, wrap(index, size).ok_or(ErrorKind::Index { index, size })?, 1, 1)
            .squeeze(axis)
    }
}

/// Fills in a size of -1, so that the shape has as many elements as `from`.
fn infer_shape(op: &'static str, sizes: &[i64], from: &[usize]) -> Result<Dims> {
    let total: usize = from.iter().product();
    let known = |&size: &i64| if size == -1 { Some(1) } else { usize::try_from(size).ok() };
    let mismatch = || {
        Error::invalid(
            op,
            format!("shape {from:?} has {total} elements, which do not fill {sizes:?}"),
        )
    };
    let mut shape: Dims = sizes.iter().map(known).collect::<Option<_>>().ok_or_else(mismatch)?;
    if let Some(open) = sizes.iter().position(|&size| size == -1) {
        require!(!sizes[open + 1..].contains(&-1), op, "only one size of {sizes:?} can be -1");
        shape[open] = total.checked_div(intermediate_count(op, &shape)?).ok_or_else(mismatch)?;
    }
    if intermediate_count(op, &shape)? == total { Ok(shape) } else { Err(mismatch()) }
}
