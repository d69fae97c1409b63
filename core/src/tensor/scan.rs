//! Running sums and products.

use super::{Tensor, promote::Yields};
use crate::{
    Result,
    base::IS_NATIVE,
    ir::graph::{Fold, Routine, SCAN_BY_THREADS},
};

#[coracle_derive::ops]
impl Tensor {
    /// The running sum along a dimension. That of integers or bools is `i64`.
    pub fn cumsum(&self, dim: isize) -> Result<Self> {
        let (x, axis) = self.as_terms()?.with_axis("cumsum", dim)?;
        let sums = x.scan(Fold::Sum, axis, None)?;
        self.like_input(
            sums.record_stateless(&[&x], move |grad, _| grad.flip(axis)?.cumsum(dim)?.flip(axis)),
        )
    }

    /// The running product along a dimension. That of integers or bools is `i64`.
    pub fn cumprod(&self, dim: isize) -> Result<Self> {
        let (x, axis) = self.as_terms()?.with_axis("cumprod", dim)?;
        let saved = x.widened()?.conj()?;
        self.like_input(x.scan(Fold::Product, axis, None)?.record(&[&x], move |grad, _| {
            // tail[i] = grad[i] + x[i + 1] * tail[i + 1], solved by doubling the reach. It divides
            // by nothing, so zeros need no care.
            let (mut tail, mut factor, mut reach) = (grad.clone(), saved.shifted(axis, -1, 0)?, 1);
            while reach < saved.shape()[axis] as isize {
                tail = tail.add(factor.mul(tail.shifted(axis, -reach, 0)?)?)?;
                factor = factor.mul(factor.shifted(axis, -reach, 0)?)?;
                reach *= 2;
            }
            tail.mul(saved.shifted(axis, 1, 1)?.cumprod(dim)?)
        }))
    }

    /// The largest element so far along a dimension, and where it last occurred. NaN counts as largest.
    pub fn cummax(&self, dim: isize) -> Result<(Self, Self)> {
        self.running_extremes("cummax", Fold::Max, dim)
    }

    /// The smallest element so far along a dimension, and where it last occurred. NaN counts as smallest.
    pub fn cummin(&self, dim: isize) -> Result<(Self, Self)> {
        self.running_extremes("cummin", Fold::Min, dim)
    }

    fn running_extremes(&self, op: &'static str, fold: Fold, dim: isize) -> Result<(Self, Self)> {
        let (x, axis) = self.with_axis(op, dim)?;
        let is_record = x.eq(x.scan(fold, axis, None)?)?.logical_or(&x.isnan()?)?;
        let records = is_record.where_cond(Self::positions(x.shape(), axis, x.device())?, 0)?;
        let places = records.scan(Fold::Max, axis, None)?;
        Ok((x.pick(axis, &places)?.reshaped(self.shape())?, places.reshaped(self.shape())?))
    }

    /// The logarithm of the running sum of exponentials, with no overflow.
    pub fn logcumsumexp(&self, dim: isize) -> Result<Self> {
        self.in_full_width("logcumsumexp", |x| {
            let (mut sums, axis) = x.with_axis("logcumsumexp", dim)?;
            let len = sums.shape()[axis];
            // Each round doubles the number of terms in a sum.
            for reach in (0..).map(|round| 1usize << round).take_while(|&reach| reach < len) {
                let [earlier, later] =
                    [0, reach].map(|start| sums.sliced(axis, start, len - reach, 1));
                // Two terms of minus infinity would give their gradients a NaN.
                let is_empty = earlier.eq(f64::NEG_INFINITY)?;
                let joined = is_empty
                    .where_cond(&later, is_empty.where_cond(0, earlier)?.logaddexp(&later)?)?;
                sums = Self::cat(&[sums.sliced(axis, 0, reach, 1), joined], dim)?;
            }
            sums.reshaped(self.shape())
        })
    }

    /// The running sum of a vector of small integers or bools, which is known to fit in `i32`.
    pub(crate) fn running_count(&self) -> Result<Self> {
        self.scan(Fold::Sum, 0, None)
    }

    fn like_input(&self, result: Self) -> Result<Self> {
        let dtype =
            if self.dtype().is_inexact() { self.dtype().computed() } else { result.dtype() };
        result.to_dtype(dtype)?.reshaped(self.shape())
    }

    /// Running folds in the elements' lane, with no gradient. They start afresh wherever `keys` changes, which
    /// has this shape and is sorted along the axis.
    pub(super) fn scan(&self, fold: Fold, axis: usize, keys: Option<&Self>) -> Result<Self> {
        let (len, inner) = (self.shape()[axis], self.shape()[axis + 1..].iter().product());
        self.require_foldable("scan", fold)?;
        let target = self.0.device.target();
        let part_size =
            match IS_NATIVE && target.has_fast_workgroups && inner == 1 && len > SCAN_BY_THREADS {
                true => 2048,
                false if target.has_strong_threads => 1024,
                false => SCAN_BY_THREADS,
            };
        let operands: Vec<_> = [self].into_iter().chain(keys).collect();
        let routine = Routine::Scan { fold, len, inner, part_size };
        let within =
            Self::routine("scan", routine, &operands, self.shape(), self.dtype().lane().dtype())?;
        if len <= part_size || self.numel() == 0 {
            return Ok(within);
        }

        // Each part takes in the scan of the last elements of the parts before it.
        let ends =
            |all: &Self| all.sliced(axis, part_size - 1, (len - 1) / part_size, part_size as isize);
        let end_keys = keys.map(ends);
        let totals = ends(&within).scan(fold, axis, end_keys.as_ref())?;
        // Each use has positions of its own, so that they are never stored.
        let positions = || Self::positions(self.shape(), axis, &self.0.device);
        let before = || positions()?.div_trunc(part_size as i64)?.sub(1)?.relu();
        let mut continues = positions()?.ge(part_size as i64)?;
        if let Some((keys, end_keys)) = keys.zip(end_keys) {
            continues = continues.logical_and(&end_keys.pick(axis, &before()?)?.eq(keys)?)?;
        }
        let carried = [totals.pick(axis, &before()?)?.into(), (&within).into()];
        continues.where_cond(Self::map("scan", fold.function(), Yields::Same, &carried)?, &within)
    }
}
