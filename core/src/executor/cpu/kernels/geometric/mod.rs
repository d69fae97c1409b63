//! The kernels for graphs and point clouds.

mod edges;
mod farthest;
mod neighbours;

use super::Task;
use crate::ir::graph::Geometric;

pub(super) fn run(kernel: Geometric, task: &Task<'_>, operands: &[&[u32]]) {
    match kernel {
        Geometric::Neighbours(it) if it.dims == 3 => neighbours::run::<3>(it, task, operands),
        Geometric::Neighbours(it) => neighbours::run::<0>(it, task, operands),
        Geometric::Farthest(it) => farthest::run(it, task, operands),
        Geometric::Aggregate(it) => edges::aggregate(it, task, operands),
        Geometric::EdgeDots { width, held } => edges::dots(width, held, task, operands),
    }
}

/// The bits of a squared distance, which order like the number and put NaN above infinity.
#[inline(always)]
fn ordered(square: f32) -> i32 {
    square.abs().to_bits().cast_signed()
}
