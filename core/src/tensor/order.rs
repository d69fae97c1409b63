//! Sorting and searching. NaN counts as larger than any number, and every sort is stable.

use super::{Tensor, promote::promote};
use crate::{
    DType, Result,
    base::require,
    ir::{graph::Routine, items::Search},
};

#[coracle_derive::ops]
impl Tensor {
    /// The positions that put a dimension in order.
    pub fn argsort(&self, dim: isize, descending: bool) -> Result<Self> {
        let (x, axis) = self.with_axis("argsort", dim)?;
        if let Some(x) = x.wide_sort_keys("argsort")? {
            // By the low words, and then by the high ones, which keeps the order of ties.
            let by_low = x.to_dtype(DType::U32)?.argsort(dim, descending)?;
            let high = x.bitwise_right_shift(32)?.to_dtype(DType::I32)?.pick(axis, &by_low)?;
            return by_low.pick(axis, &high.argsort(dim, descending)?)?.reshaped(self.shape());
        }
        x.along_rows(axis, |rows| rows.order_of_rows(descending, u32::MAX))?.reshaped(self.shape())
    }

    /// Has `work` see an axis as the last one of dense 32-bit elements.
    pub(super) fn along_rows(
        &self,
        axis: usize,
        work: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        work(&self.detach().transpose(axis as isize, -1)?.widened()?.contiguous()?)?
            .transpose(axis as isize, -1)
    }

    /// The elements in order along a dimension, and where they were.
    pub fn sort(&self, dim: isize, descending: bool) -> Result<(Self, Self)> {
        let (x, axis) = self.with_axis("sort", dim)?;
        let order = x.argsort(dim, descending)?;
        Ok((x.pick(axis, &order)?.reshaped(self.shape())?, order.reshaped(self.shape())?))
    }

    /// The `k` largest or smallest elements along a dimension, most extreme first, and where they were.
    pub fn topk(&self, k: usize, dim: isize, largest: bool) -> Result<(Self, Self)> {
        let (x, axis) = self.with_axis("topk", dim)?;
        require!(
            k <= x.shape()[axis],
            "topk",
            "dimension {dim} of shape {:?} has fewer than {k}",
            self.shape()
        );
        if self.ndim() == 0 {
            return self.sort(dim, largest);
        }
        let order = match x.wide_sort_keys("topk")? {
            Some(keys) => keys.argsort(dim, largest)?.sliced(axis, 0, k, 1),
            None => x.along_rows(axis, |rows| rows.first_of_rows(k, largest))?,
        };
        Ok((x.pick(axis, &order)?, order))
    }

    /// Where each of `values` would go in this tensor, which is sorted along its last dimension:
    /// before equal elements, or with `right` after them. Unless this tensor is 1-d, its other
    /// dimensions must be those of `values`.
    pub fn searchsorted(&self, values: &Self, right: bool) -> Result<Self> {
        let rows = self.ndim().wrapping_sub(1);
        require!(
            self.ndim() == 1
                || (self.ndim() > 1
                    && self.ndim() == values.ndim()
                    && self.shape()[..rows] == values.shape()[..rows]),
            "searchsorted",
            "the sequence {:?} must be 1-d, or differ from the values {:?} only in its last size",
            self.shape(),
            values.shape()
        );
        if self.numel() == 0 {
            return Self::zeros(values.shape(), DType::I32, &self.0.device);
        }
        let (len, dtype) = (self.shape()[rows], promote(self.dtype(), values.dtype()));
        let keys = |it: &Self| it.to_dtype(dtype)?.wide_sort_keys("searchsorted");
        if let Some((sorted, values)) = keys(self)?.zip(keys(values)?) {
            return sorted.bisect(&values, right);
        }
        let sharing = values.numel() / (self.numel() / len);
        let routine = Routine::Items { kernel: Search { len, right }.into(), sharing };
        let operands = [&self.to_dtype(dtype)?, &values.to_dtype(dtype)?];
        Self::routine("searchsorted", routine, &operands, values.shape(), DType::I32)
    }

    /// The search in simpler ops, since its kernels compare single words.
    fn bisect(&self, values: &Self, right: bool) -> Result<Self> {
        let (axis, len) = (self.ndim() - 1, self.shape()[self.ndim() - 1] as i64);
        let sought = if axis == 0 { values.flatten(0, -1)? } else { values.clone() };
        let mut below = Self::zeros(sought.shape(), DType::I32, &self.0.device)?;
        for bit in (0..=len.ilog2()).rev() {
            let further = below.add(1 << bit)?.minimum(len)?;
            let last = self.pick(axis, &further.sub(1)?)?;
            below = if right { last.le(&sought) } else { last.lt(&sought) }?
                .where_cond(further, below)?;
        }
        below.reshaped(values.shape())
    }

    /// The bucket of each element, between sorted 1-d `boundaries`.
    pub fn bucketize(&self, boundaries: &Self, right: bool) -> Result<Self> {
        let shape = boundaries.shape();
        require!(
            shape.len() == 1,
            "bucketize",
            "the boundaries have shape {shape:?}, and must be 1-d"
        );
        boundaries.searchsorted(self, right)
    }
}
