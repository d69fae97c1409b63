//! Writing tensors into others.

use std::borrow::Borrow;

use super::{Span, Tensor, dims::element_count, promote::promote, scope};
use crate::{
    Error, Result,
    base::{Site, require},
    device::Node,
    ir::graph::{Dims, Layout, Op},
};

#[coracle_derive::ops]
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
        let window = Layout::dense(self.shape()).slice(axis, start, source.shape()[axis], 1);
        self.written("slice_scatter", window, source)
    }

    /// Like [`slice_scatter`](Self::slice_scatter), from a position that a 0-d tensor of integers holds.
    /// If that is a scalar of a [compiled](crate::Compiled::call_with) function, only the window is
    /// written. Otherwise the whole tensor is.
    #[track_caller]
    pub fn slice_scatter_at(&self, source: &Self, dim: isize, start: &Self) -> Result<Self> {
        const OP: &str = "slice_scatter_at";
        let _site = Site::enter(OP);
        let (axis, shape) = (self.axis(OP, dim)?, self.shape());
        require!(
            agree_except(shape, source.shape(), axis) && source.shape()[axis] <= shape[axis],
            OP,
            "shape {:?} does not fit into {shape:?} along dimension {dim}",
            source.shape()
        );
        let (count, dense) = (source.shape()[axis], Layout::dense(shape));
        let start = start.valid_position(OP, shape[axis] - count)?;
        if source.numel() == 0 {
            return self.slice_scatter(source, dim, 0);
        }
        let has_gradient = self.requires_grad() || source.requires_grad();
        if let Some(scalar) = scope::scalar_number(&start).filter(|_| !has_gradient) {
            // The kernel counts on the alignment of this window, and none is less aligned than the second.
            let window = dense.slice(axis, usize::from(count < shape[axis]), count, 1);
            let result = self.written(OP, window, source)?;
            scope::link(&result, 0, scalar, dense.strides[axis] as usize);
            return Ok(result);
        }
        let row = Self::arange(shape[axis], self.device())?.sub(start)?.along(axis, shape.len())?;
        let is_inside = row.ge(0)?.logical_and(&row.lt(count as i64)?)?;
        let source = source.to_dtype(self.dtype().computed())?;
        is_inside.where_cond(source.pick(axis, &row.clamp(0, count as i64 - 1)?)?, self)
    }

    /// Joins tensors along a dimension that they have. One of shape `[0]` fits any others.
    pub fn cat<T: Borrow<Self>>(tensors: &[T], dim: isize) -> Result<Self> {
        let (void, tensors): (Vec<&Self>, Vec<&Self>) =
            tensors.iter().map(Borrow::borrow).partition(|it| it.shape() == [0]);
        let first = tensors
            .first()
            .or(void.first())
            .ok_or_else(|| Error::invalid("cat", "the list is empty"))?;
        let dtype =
            tensors.iter().chain(&void).fold(first.dtype(), |dtype, it| promote(dtype, it.dtype()));
        let axis = if tensors.is_empty() { 0 } else { first.axis("cat", dim)? };
        let (mut shape, mut parts) = (first.shape_with(axis, 0), Vec::new());
        for tensor in &tensors {
            require!(
                agree_except(&shape, tensor.shape(), axis),
                "cat",
                "shapes {:?} and {:?} may differ only in dimension {dim}",
                first.shape(),
                tensor.shape()
            );
            let span = Span { axis, start: shape[axis], count: tensor.shape()[axis], step: 1 };
            shape[axis] = shape[axis].saturating_add(span.count);
            super::wide::refuse_mixing("cat", dtype, tensor)?;
            parts.push((span, tensor.to_dtype(dtype)?));
        }
        let joined = if parts.is_empty() {
            Self::zeros(0, dtype, &first.0.device)?
        } else {
            Self::from_parts(&shape, &parts)?
        };
        Ok(if void.is_empty() { joined } else { joined.ignoring(&void) })
    }

    /// Joins tensors of one shape along a new dimension.
    pub fn stack<T: Borrow<Self>>(tensors: &[T], dim: isize) -> Result<Self> {
        let lifted = tensors.iter().map(Borrow::borrow).map(|tensor| {
            let (first, shape) = (tensors[0].borrow().shape(), tensor.shape());
            require!(shape == first, "stack", "shapes {first:?} and {shape:?} must be equal");
            tensor.new_axis("stack", dim).and_then(|_| tensor.unsqueeze(dim))
        });
        require!(!tensors.is_empty(), "stack", "the list is empty");
        Self::cat(&lifted.collect::<Result<Vec<_>>>()?, dim)
    }

    /// Parts of one dtype that do not overlap, with zeros between them.
    pub(crate) fn from_parts(shape: &[usize], parts: &[(Span, Self)]) -> Result<Self> {
        let (spans, tensors): (Vec<Span>, Vec<&Self>) =
            parts.iter().map(|(span, it)| (*span, it)).unzip();
        let (len, dense) = (element_count("cat", shape)?, Layout::dense(shape));
        let (dtype, device) = (tensors[0].dtype(), tensors[0].device());
        let mut joined = match len > 0 && tensors.iter().map(|it| it.numel()).sum::<usize>() == len
        {
            true => Self::showing(
                Node::pending(Op::Blank, Vec::new(), &[], dtype, len),
                dense.clone(),
                device,
            ),
            false => Self::zeros(shape, dtype, device)?.contiguous()?,
        };
        for (span, tensor) in parts {
            joined = joined.update("cat", span.of(&dense), tensor)?;
        }
        Ok(joined.record_stateless(&tensors, move |grad, part| {
            let Span { axis, start, count, step } = spans[part];
            Ok(grad.sliced(axis, start, count, step))
        }))
    }

    /// This tensor with `source` written to a window of its dense layout, which names no element twice.
    pub(super) fn written(&self, op: &'static str, window: Layout, source: &Self) -> Result<Self> {
        let source = source.to_dtype(self.dtype().computed())?;
        let result = self.contiguous()?.update(op, window.clone(), &source)?;
        Ok(result.record_stateless(&[self, &source], move |grad, operand| match operand {
            0 => grad.written(
                op,
                window.clone(),
                &Self::constant(0, &window.shape, grad.dtype(), grad.device()),
            ),
            _ => grad.restrided(op, |_| window.clone(), true),
        }))
    }

    /// `self` is all of its node, in order. It records nothing.
    fn update(&self, op: &'static str, window: Layout, source: &Self) -> Result<Self> {
        if source.numel() == 0 {
            return Ok(self.clone());
        }
        Self::compute(
            op,
            Op::Update,
            &[&self.with_layout(window), source],
            &[],
            self.shape(),
            self.dtype(),
        )
    }

    /// Any view with no element twice. With `needs_dense`, `view` takes only a dense layout.
    pub(super) fn restrided(
        &self,
        op: &'static str,
        view: impl Fn(&Layout) -> Layout,
        needs_dense: bool,
    ) -> Result<Self> {
        let base = if needs_dense { self.contiguous()? } else { self.clone() };
        let (shape, window) = (Dims::from_slice(self.shape()), view(&Layout::dense(self.shape())));
        Ok(base.with_layout(view(&base.0.view.layout)).record_stateless(&[self], move |grad, _| {
            Self::constant(0, &shape, grad.dtype(), grad.device()).written(op, window.clone(), grad)
        }))
    }
}

fn agree_except(a: &[usize], b: &[usize], axis: usize) -> bool {
    a.len() == b.len() && (0..a.len()).all(|other| other == axis || a[other] == b[other])
}
