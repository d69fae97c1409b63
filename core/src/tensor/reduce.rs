//! Reductions. They take a list of dimensions, where `()` means all, and whether to keep those
//! dimensions with size 1. Sums of floats accumulate in f32.

use super::{Ints, Tensor, dims::collect};
use crate::{
    DType, Result,
    error::require,
    graph::{Dims, Fold, Op},
};

impl Tensor {
    /// The sum. That of `bool` or `u8` is `i32`.
    pub fn sum(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        let sum = self.fold("sum", Fold::Sum, &dims, keepdim)?;
        if self.dtype().is_float() { sum.to_dtype(self.dtype()) } else { Ok(sum) }
    }

    /// The mean.
    pub fn mean(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.require_float("mean")?;
        let count: usize =
            self.reduced_axes("mean", &dims)?.iter().map(|&axis| self.shape()[axis]).product();
        self.fold("mean", Fold::Sum, &dims, keepdim)?.div(count as f64)?.to_dtype(self.dtype())
    }

    /// The largest element, or NaN if any is.
    pub fn amax(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.fold("amax", Fold::Max, &dims, keepdim)?.to_dtype(self.dtype())
    }

    /// The smallest element, or NaN if any is.
    pub fn amin(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.fold("amin", Fold::Min, &dims, keepdim)?.to_dtype(self.dtype())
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
            return Self::zeros((), DType::I32, &self.device);
        };
        let is_extreme = self.eq(self.fold(op, fold, &dim, true)?)?.logical_or(&self.isnan()?)?;
        let positions = Self::positions(self.shape(), axis, &self.device)?;
        is_extreme.where_cond(positions, i32::MAX)?.fold(op, Fold::Min, &dim, keepdim)
    }

    fn reduced_axes(&self, op: &'static str, dims: &dyn Ints) -> Result<Dims> {
        if collect(dims).is_empty() { Ok((0..self.ndim()).collect()) } else { self.axes(op, dims) }
    }

    /// The result has the 32-bit dtype of the elements' lane.
    fn fold(&self, op: &'static str, fold: Fold, dims: &dyn Ints, keepdim: bool) -> Result<Self> {
        let axes = self.reduced_axes(op, dims)?;
        let (lane, sizes) = (self.dtype().lane(), self.shape().iter().enumerate());
        let shape: Dims = sizes
            .filter_map(
                |(axis, &size)| {
                    if axes.contains(&axis) { keepdim.then_some(1) } else { Some(size) }
                },
            )
            .collect();
        if self.numel() == 0 {
            let has_answer = fold == Fold::Sum || axes.iter().all(|&axis| self.shape()[axis] > 0);
            require!(
                has_answer,
                op,
                "shape {:?} has no elements along a reduced dimension",
                self.shape()
            );
            return Ok(Self::constant(fold.identity(lane), &shape, lane.dtype(), &self.device));
        }

        // Each run of neighbouring dimensions is one node, innermost first. So the operand keeps
        // its order, and the work that makes it can be fused.
        let mut folded = self.clone();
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
        folded.to_dtype(lane.dtype())?.reshaped(&shape)
    }
}
