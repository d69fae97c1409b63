//! What the pager asks of a dispatch: its name, its cost, and how much of a buffer it reads.

use std::ops::Range;

use super::{BufferId, Dispatch, Kernel};
use crate::graph::{Routine, Scaling};

impl Dispatch {
    pub fn name(&self) -> &'static str {
        match &self.kernel {
            Kernel::Elementwise { .. } => "elementwise",
            Kernel::Reduce(_) => "reduce",
            Kernel::Norm(it) if it.scaling == Scaling::Softmax => "softmax",
            Kernel::Norm(_) => "norm",
            Kernel::Gather(_) => "gather",
            Kernel::Matmul(it) if it.unfolding.is_some() => "convolution",
            Kernel::Matmul(_) => "matmul",
            Kernel::Attention(_) | Kernel::AttentionMerge(_) => "attention",
            Kernel::Routine { routine, .. } => match routine {
                Routine::Scan { .. } => "scan",
                Routine::Sort { .. } => "sort",
                Routine::Search { .. } => "searchsorted",
                Routine::Pool { .. } | Routine::Unpool(_) => "pooling",
                Routine::AttentionBackward(_) => "attention",
            },
        }
    }

    /// About how much arithmetic it does, if it is of a kind that may be worth running twice.
    pub fn work(&self) -> Option<u64> {
        let (results, each) = match &self.kernel {
            Kernel::Elementwise { count } => (*count, 0),
            Kernel::Norm(it) => (it.rows * it.len, 4),
            Kernel::Matmul(it) => (it.batches * it.lhs.lines * it.rhs.lines, 2 * it.depth),
            _ => return None,
        };
        Some(results as u64 * (each + self.epilogue.expr.instructions.len()) as u64)
    }

    /// The bytes of a buffer that it reads, if it is known not to read all. That is worked out only
    /// for a copy, which is how a tile collects its slices of many shards.
    pub fn part_read(&self, buffer: BufferId) -> Option<Range<u64>> {
        let mut loads = self.epilogue.expr.loads().filter(|it| it.buffer == buffer);
        let (Kernel::Elementwise { .. }, Some(load), None) =
            (&self.kernel, loads.next(), loads.next())
        else {
            return None;
        };
        let (view, mut span) = (&load.view, 1);
        for &(size, stride) in &view.runs {
            span += (size - 1) * usize::try_from(stride).ok()?;
        }
        let start = view.offset.argument.is_none().then_some(view.offset.fixed as usize)?;
        let first = load.dtype.bytes(start - start % load.dtype.block_len());
        Some(first / 4 * 4..load.dtype.bytes(start + span).next_multiple_of(4))
    }
}
