//! The passes that put rows in order. Each method takes dense 32-bit rows along the last dimension, and gives positions in them.

use super::Tensor;
#[cfg(any(feature = "models", not(target_arch = "wasm32")))]
use crate::ir::items::{Select, ShortSort};
#[cfg(not(target_arch = "wasm32"))]
use crate::ir::{
    graph::Fold,
    items::{DigitCounts, RadixPass},
};
use crate::{
    DType, Result,
    ir::{
        graph::Routine,
        items::{ItemKernel, Sort},
    },
};

#[coracle_derive::ops]
impl Tensor {
    fn row_len(&self) -> usize {
        self.shape()[self.ndim() - 1]
    }

    /// An item is a row of the first operand.
    fn by_rows(kernel: impl Into<ItemKernel>, operands: &[&Self]) -> Result<Self> {
        let (kernel, first) = (kernel.into(), operands[0]);
        let (description, last) = (kernel.describe(), first.ndim() - 1);
        let (shape, dtype) =
            (first.shape_with(last, description.results.0), description.results.1.dtype());
        Self::routine(
            description.name,
            Routine::Items { kernel, sharing: 1 },
            operands,
            &shape,
            dtype,
        )
    }

    /// If the elements are integers from 0 to `most`, fewer passes may do.
    #[cfg_attr(
        target_arch = "wasm32",
        expect(unused_variables, reason = "a browser has no radix sort")
    )]
    pub(super) fn order_of_rows(&self, descending: bool, most: u32) -> Result<Self> {
        let (len, target) = (self.row_len(), self.device().target());
        if len <= 1 || self.numel() == 0 {
            return Self::zeros(self.shape(), DType::I32, self.device());
        }
        if target.has_strong_threads {
            return Self::by_rows(Sort { len, run: len, descending }, &[self]);
        }
        #[cfg(any(feature = "models", not(target_arch = "wasm32")))]
        if target.has_fast_workgroups && len <= ShortSort::MAX_COUNT {
            return Self::by_rows(ShortSort { len, count: len, descending }, &[self]);
        }
        #[cfg(not(target_arch = "wasm32"))]
        if target.has_fast_workgroups
            && DType::U32.bytes(2 * len) <= target.max_whole_bytes.min(u32::MAX.into())
        {
            let bytes = most.max(1).ilog(256) as usize + 1;
            return (0..bytes).try_fold(self.clone(), |entries, byte| {
                let pass = RadixPass { len, byte, is_last: byte + 1 == bytes, descending };
                let ends = Self::by_rows(DigitCounts(pass), &[&entries])?.scan(
                    Fold::Sum,
                    self.ndim() - 1,
                    None,
                )?;
                Self::by_rows(pass, &[&entries, &ends])
            });
        }
        let first = Self::by_rows(Sort { len, run: 1, descending }, &[self])?;
        let mut runs = (1..).map(|pass| 1usize << pass).take_while(|&run| run < len);
        runs.try_fold(first, |order, run| {
            Self::by_rows(Sort { len, run, descending }, &[self, &order])
        })
    }

    /// The first `k` in order. Unless that is much of a row, only those are sorted.
    pub(super) fn first_of_rows(&self, k: usize, descending: bool) -> Result<Self> {
        #[cfg(any(feature = "models", not(target_arch = "wasm32")))]
        if (1..=self.row_len() / 4).contains(&k) && self.row_len() > 256 && self.numel() > 0 {
            return self.selected(k, descending);
        }
        Ok(self.order_of_rows(descending, u32::MAX)?.sliced(self.ndim() - 1, 0, k, 1))
    }

    #[cfg(any(feature = "models", not(target_arch = "wasm32")))]
    fn selected(&self, k: usize, descending: bool) -> Result<Self> {
        /// A workgroup goes over so many elements about as quickly as it is launched.
        const MIN_BLOCK: usize = 4096;
        let (len, axis, target) = (self.row_len(), self.ndim() - 1, self.device().target());
        let block = if target.has_strong_threads { len } else { (4 * k).max(MIN_BLOCK) };
        if block / 64 > target.max_serial_steps && !target.has_strong_threads {
            return Ok(self.order_of_rows(descending, u32::MAX)?.sliced(axis, 0, k, 1));
        }
        let select = |count: usize| Select { len, count, block: block.min(count), k, descending };
        let mut chosen = Self::by_rows(select(len), &[self])?;
        loop {
            chosen = match chosen.row_len() {
                count if count > k => Self::by_rows(select(count), &[self, &chosen])?,
                count @ ..=ShortSort::MAX_COUNT if target.has_fast_workgroups => {
                    return Self::by_rows(ShortSort { len, count, descending }, &[self, &chosen]);
                }
                _ => {
                    return chosen.pick(
                        axis,
                        &self.pick(axis, &chosen)?.order_of_rows(descending, u32::MAX)?,
                    );
                }
            };
        }
    }

    /// True at the fewest elements of the last dimension whose sum reaches a `share` of the whole, as top-p sampling
    /// wants them: the largest, and of equal ones the first. None may be negative, and a row needs one above zero.
    #[cfg(feature = "models")]
    pub fn nucleus(&self, share: f64) -> Result<Self> {
        self.require_float("nucleus")?;
        crate::require!(
            (0.0..=1.0).contains(&share),
            "nucleus",
            "the share is {share}, and must be from 0 to 1"
        );
        let (axis, weights) = (self.axis("nucleus", -1)?, self.detach().widened()?);
        if self.numel() == 0 || share == 1.0 {
            return weights.gt(0);
        }
        // The sign of a zero would make it the largest, by its bits.
        let probabilities = weights.div(weights.sum(-1, true)?)?.abs()?;
        let shares = Self::full(&self.shape_with(axis, 1)[..], share, DType::F32, self.device())?;
        let found = Self::by_rows(
            crate::ir::items::Nucleus { len: self.row_len() },
            &[&probabilities, &shares],
        )?;
        let [least, ties] = [0, 1].map(|at| found.sliced(axis, at, 1, 1));
        let is_tie = probabilities.eq(&least)?;
        let is_early = is_tie.scan(crate::ir::graph::Fold::Sum, axis, None)?.le(ties)?;
        probabilities.gt(least)?.logical_or(&is_tie.logical_and(&is_early)?)
    }
}
