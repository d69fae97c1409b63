//! What the pager and the executors ask of a dispatch: its name, its cost, and how much of a buffer it reads.

use std::ops::Range;

use super::{BufferId, Dispatch, Expr, Kernel};
#[cfg(feature = "geometric")]
use crate::ir::graph::Geometric;
use crate::{
    base::IS_NATIVE,
    ir::graph::{AttentionPass, Routine, Scaling},
};

/// A GPU does about so much arithmetic while it reads or writes one element.
const ACCESS: usize = 40;

fn effort_of(expr: &Expr) -> usize {
    ACCESS * expr.loads().count() + 8 * expr.instructions.len()
}

/// Matrix units are at least so much faster.
fn speedup(uses_matrix_units: bool) -> usize {
    if uses_matrix_units { 4 } else { 1 }
}

impl Dispatch {
    pub fn name(&self) -> &'static str {
        match &self.kernel {
            Kernel::Elementwise { .. } | Kernel::Many(_) => "elementwise",
            Kernel::Reduce(_) => "reduce",
            Kernel::Norm(it) if it.scaling == Scaling::Softmax => "softmax",
            Kernel::Norm(_) => "norm",
            Kernel::Narrow(_) => "narrowing",
            Kernel::Gather(_) => "gather",
            Kernel::Custom(_) => "a custom op",
            Kernel::Matmul(it) if it.unfolding.is_some() => "convolution",
            Kernel::Matmul(_) | Kernel::Joint(_) => "matmul",
            Kernel::Attention(_) | Kernel::AttentionMerge(_) | Kernel::AttentionBackward(_) => {
                "attention"
            }
            Kernel::Routine { routine, .. } => match routine {
                Routine::Scan { .. } => "scan",
                Routine::Items { kernel, .. } => kernel.describe().name,
                Routine::Pool { .. } | Routine::Unpool(_) => "pooling",
                #[cfg(feature = "geometric")]
                Routine::Geometric(it) => match it {
                    Geometric::Neighbours(_) => "a search for neighbours",
                    Geometric::Farthest(_) => "fps",
                    Geometric::Aggregate(_) | Geometric::EdgeDots { .. } => "message passing",
                },
            },
        }
    }

    /// A generous guess at how long it takes, as the FLOP that a large matmul does in that time.
    pub fn effort(&self) -> u64 {
        let product = |factors: &[usize]| factors.iter().map(|&it| it as u64).product::<u64>();
        let ending = effort_of(&self.epilogue.expr) + ACCESS * self.epilogue.stores.len();
        match &self.kernel {
            Kernel::Elementwise { count } => product(&[*count, ending]),
            Kernel::Reduce(it) => product(&[it.outer, it.len, it.inner, effort_of(&it.input)]),
            Kernel::Norm(it) => product(&[it.rows, it.len, 2 * effort_of(&it.input) + ending]),
            Kernel::Narrow(it) => product(&[it.lines, it.len, 2 * effort_of(&it.input)]),
            Kernel::Gather(it) => product(&[it.count, 4 * ACCESS + ending]),
            Kernel::Matmul(it) => {
                let step = if it.twin.is_some() || it.unfolding.is_some() { 4 } else { 2 };
                // With few rows, reading the right operand is what takes the time.
                let rows = it.lhs.lines.max(16);
                let steps = step * it.depth / speedup(it.narrowed.is_some());
                product(&[it.batches, rows, it.rhs.lines, steps + ending])
            }
            Kernel::Attention(it) => {
                product(&[it.queries(), it.keys, it.head_size, 8 / speedup(it.narrowed.is_some())])
            }
            Kernel::Many(_) | Kernel::AttentionBackward(_) if !IS_NATIVE => 0,
            Kernel::AttentionBackward(it) => {
                let AttentionPass { queries, keys, head_size, is_narrowed, .. } = it.pass;
                product(&[it.heads, queries, keys, head_size, 16 / speedup(is_narrowed)])
            }
            Kernel::Joint(all) => all.iter().map(|it| Self::of_product(it).effort()).sum(),
            Kernel::Many(all) => all.iter().map(|it| Self::of_part(it).effort()).sum(),
            Kernel::AttentionMerge(it) => product(&[it.count, it.parts, 2 * ACCESS]),
            Kernel::Routine { routine, count, .. } => match routine {
                Routine::Scan { .. } => product(&[*count, 4 * ACCESS]),
                Routine::Items { kernel, .. } => {
                    product(&[*count, kernel.describe().reads, ACCESS])
                }
                Routine::Pool { window, .. } | Routine::Unpool(window) => {
                    product(&[*count, window.taps(), ACCESS])
                }
                #[cfg(feature = "geometric")]
                Routine::Geometric(it) => match it {
                    // A tree prunes nothing in many dimensions, or among equal points.
                    Geometric::Neighbours(it) => product(&[count / it.k, it.points, it.dims, 4]),
                    Geometric::Farthest(it) => {
                        product(&[it.points, it.points / it.examples, ACCESS])
                    }
                    Geometric::Aggregate(it) => product(&[count + it.edges * it.width, 4 * ACCESS]),
                    Geometric::EdgeDots { width, .. } => product(&[*count, *width, 4 * ACCESS]),
                },
            },
            Kernel::Custom(it) => {
                let read: usize = (0..it.starts.len()).map(|at| it.call.input_len(at)).sum();
                product(&[it.items, read.div_ceil(8) + it.call.result_len(), 16 * ACCESS])
            }
        }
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
