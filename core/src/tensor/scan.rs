//! Running sums and products.

use super::{Tensor, promote::Yields};
use crate::{
    Result,
    base::IS_NATIVE,
    ir::graph::{Fold, Routine, SCAN_BY_THREADS},
};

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
        let saved = x.widened()?;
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

    /// The running sum of a vector of small integers or bools, which is known to fit in `i32`.
    pub(crate) fn running_count(&self) -> Result<Self> {
        self.scan(Fold::Sum, 0, None)
    }

    fn like_input(&self, result: Self) -> Result<Self> {
        let dtype = if self.dtype().is_float() { self.dtype().computed() } else { result.dtype() };
        result.to_dtype(dtype)?.reshaped(self.shape())
    }

    /// Running folds in the elements' lane, with no gradient. They start afresh wherever `keys` changes, which
    /// has this shape and is sorted along the axis.
    pub(super) fn scan(&self, fold: Fold, axis: usize, keys: Option<&Self>) -> Result<Self> {
        let (len, inner) = (self.shape()[axis], self.shape()[axis + 1..].iter().product());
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
