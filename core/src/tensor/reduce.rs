//! Reductions. They take a list of dimensions, where `()` means all, and whether to keep those
//! dimensions with size 1. Integers are summed and multiplied in 64 bits.

use super::{Ints, Tensor, dims::collect};
use crate::{
    DType, Result,
    base::require,
    ir::graph::{Dims, Fold, MAX_ELEMENTS, Op},
};

#[coracle_derive::ops]
impl Tensor {
    /// The sum. That of integers or bools is `i64`.
    pub fn sum(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.total("sum", Fold::Sum, &dims, keepdim)
    }

    /// The sum of small integers or bools, which is known to fit in its 32 bits, or may wrap around.
    pub(crate) fn count(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.folded("sum", Fold::Sum, &dims, keepdim)
    }

    fn total(&self, op: &'static str, fold: Fold, dims: &dyn Ints, keepdim: bool) -> Result<Self> {
        let terms = self.as_terms()?;
        terms.folded(op, fold, dims, keepdim)?.cast_like(&terms)
    }

    /// With integers and bools as `i64`.
    pub(super) fn as_terms(&self) -> Result<Self> {
        if self.dtype().is_inexact() { Ok(self.clone()) } else { self.to_dtype(DType::I64) }
    }

    /// The mean.
    pub fn mean(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        if !self.dtype().is_complex() {
            self.require_float("mean")?;
        }
        let count = self.reduced_count("mean", &dims)?;
        self.folded("mean", Fold::Sum, &dims, keepdim)?.div(count as f64)?.cast_like(self)
    }

    /// The largest element, or NaN if any is. Ties share the gradient.
    pub fn amax(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.folded("amax", Fold::Max, &dims, keepdim)?.cast_like(self)
    }

    /// The smallest element, or NaN if any is.
    pub fn amin(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.folded("amin", Fold::Min, &dims, keepdim)?.cast_like(self)
    }

    /// Where the largest element first occurs along a dimension. NaN counts as largest.
    pub fn argmax(&self, dim: isize, keepdim: bool) -> Result<Self> {
        self.find_extreme("argmax", Fold::Max, dim, keepdim)
    }

    /// Where the smallest element first occurs along a dimension. NaN counts as smallest.
    pub fn argmin(&self, dim: isize, keepdim: bool) -> Result<Self> {
        self.find_extreme("argmin", Fold::Min, dim, keepdim)
    }

    fn find_extreme(
        &self,
        op: &'static str,
        fold: Fold,
        dim: isize,
        keepdim: bool,
    ) -> Result<Self> {
        let Some(&axis) = self.axes(op, &dim)?.first() else {
            return Self::zeros((), DType::I32, &self.0.device);
        };
        let is_extreme = self.eq(self.folded(op, fold, &dim, true)?)?.logical_or(&self.isnan()?)?;
        let positions = Self::positions(self.shape(), axis, &self.0.device)?;
        is_extreme.where_cond(positions, i32::MAX)?.folded(op, Fold::Min, &dim, keepdim)
    }

    /// The largest element along a dimension, and where it first occurs: `torch.max(x, dim)`.
    pub fn max_dim(&self, dim: isize, keepdim: bool) -> Result<(Self, Self)> {
        self.with_values(self.find_extreme("max_dim", Fold::Max, dim, true)?, dim, keepdim)
    }

    /// The smallest element along a dimension, and where it first occurs: `torch.min(x, dim)`.
    pub fn min_dim(&self, dim: isize, keepdim: bool) -> Result<(Self, Self)> {
        self.with_values(self.find_extreme("min_dim", Fold::Min, dim, true)?, dim, keepdim)
    }

    pub(super) fn with_values(
        &self,
        index: Self,
        dim: isize,
        keepdim: bool,
    ) -> Result<(Self, Self)> {
        let Some(&axis) = self.axes("max_dim", &dim)?.first() else {
            return Ok((self.clone(), index));
        };
        let values = self.pick(axis, &index)?;
        if keepdim {
            Ok((values, index))
        } else {
            Ok((values.squeeze(axis)?, index.squeeze(axis)?))
        }
    }

    /// The product. That of integers or bools is `i64`.
    pub fn prod(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.total("prod", Fold::Product, &dims, keepdim)
    }

    /// How many elements are not zero, as `i64`.
    pub fn count_nonzero(&self, dims: impl Ints) -> Result<Self> {
        self.ne(0)?.total("count_nonzero", Fold::Sum, &dims, false)
    }

    /// Whether some element is not zero.
    pub fn any(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.ne(0)?.has_true("any", &dims, keepdim)
    }

    /// Whether no element is zero.
    pub fn all(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.eq(0)?.has_true("all", &dims, keepdim)?.logical_not()
    }

    fn has_true(&self, op: &'static str, dims: &dyn Ints, keepdim: bool) -> Result<Self> {
        // A sum could wrap around to zero, and nothing has no maximum.
        let fold = if self.numel() == 0 { Fold::Sum } else { Fold::Max };
        self.folded(op, fold, dims, keepdim)?.ne(0)
    }

    /// How many elements go into each result.
    pub(super) fn reduced_count(&self, op: &'static str, dims: &dyn Ints) -> Result<usize> {
        Ok(self.reduced_axes(op, dims)?.iter().map(|&axis| self.shape()[axis]).product())
    }

    fn reduced_axes(&self, op: &'static str, dims: &dyn Ints) -> Result<Dims> {
        if collect(dims).is_empty() { Ok((0..self.ndim()).collect()) } else { self.axes(op, dims) }
    }

    pub(super) fn require_foldable(&self, op: &'static str, fold: Fold) -> Result<()> {
        let compares = matches!(fold, Fold::Max | Fold::Min);
        require!(
            !(compares && self.dtype().is_computed_complex()),
            op,
            "complex numbers have no order"
        );
        Ok(())
    }

    /// The result has the dtype of the elements' lane.
    fn folded(&self, op: &'static str, fold: Fold, dims: &dyn Ints, keepdim: bool) -> Result<Self> {
        self.require_foldable(op, fold)?;
        let axes = self.reduced_axes(op, dims)?;
        let folded = self.detach().fold_axes(op, fold, &axes)?;
        let kept = (0..self.ndim()).filter(|axis| keepdim || !axes.contains(axis));
        let shape: Dims = kept.map(|axis| folded.shape()[axis]).collect();
        if !self.requires_grad() {
            return folded.reshaped(&shape);
        }
        let (input, from) = (self.clone(), Dims::from_slice(self.shape()));
        let folded = match fold {
            Fold::Sum => folded.record_stateless(&[self], move |grad, _| Ok(grad.broadcast(&from))),
            Fold::Product => folded.record(&[self], move |grad, _| {
                grad.mul(input.widened()?.product_of_others(&axes)?.conj()?)
            }),
            Fold::Max | Fold::Min => folded.clone().record(&[self], move |grad, _| {
                let is_extreme = input.eq(&folded)?;
                grad.div(is_extreme.count(&axes[..], true)?)?.mul(is_extreme)
            }),
        };
        folded.reshaped(&shape)
    }

    /// Dividing the whole product would fail on a zero.
    fn product_of_others(&self, axes: &[usize]) -> Result<Self> {
        let Some((&axis, outer)) = axes.split_first() else { return Ok(self.ones_like()) };
        let before = self.shifted(axis, 1, 1)?.cumprod(axis as isize)?;
        let after = self.flip(axis)?.shifted(axis, 1, 1)?.cumprod(axis as isize)?.flip(axis)?;
        before.mul(after)?.mul(self.prod(axis, true)?.product_of_others(outer)?)
    }

    /// The folded dimensions stay, with size 1.
    fn fold_axes(&self, op: &'static str, fold: Fold, axes: &[usize]) -> Result<Self> {
        let (lane, mut shape) = (self.dtype().lane(), Dims::from_slice(self.shape()));
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if self.numel() == 0 {
            let has_answer = matches!(fold, Fold::Sum | Fold::Product)
                || axes.iter().all(|&axis| self.shape()[axis] > 0);
            require!(
                has_answer,
                op,
                "shape {:?} has no elements along a reduced dimension",
                self.shape()
            );
            return Ok(Self::constant(fold.identity(lane), &shape, lane.dtype(), &self.0.device));
        }

        // Each run of neighbouring dimensions is one node, innermost first. So the operand keeps
        // its order, and the work that makes it can be fused.
        // Only nodes are split, so a view that repeats a small one too often for a kernel becomes one.
        let mut folded =
            if self.numel() > MAX_ELEMENTS { self.contiguous()? } else { self.clone() };
        let mut end = self.ndim();
        while end > 0 {
            let sizes = folded.shape();
            let stays = |&axis: &usize| sizes[axis] > 1 && !axes.contains(&axis);
            let start = (0..end).rev().find(stays).map_or(0, |axis| axis + 1);
            let (len, inner) = (sizes[start..end].iter().product(), sizes[end..].iter().product());
            if len > 1 {
                let mut shape = Dims::from_slice(sizes);
                shape[start..end].fill(1);
                folded = Self::compute(
                    op,
                    Op::Reduce { fold, len, inner },
                    &[&folded],
                    &[],
                    &shape,
                    lane.dtype(),
                )?;
            }
            end = start.saturating_sub(1);
        }
        folded.widened()
    }
}
