//! The CPU's kernels. Each splits its results between threads, and hands them to a [`Writer`].

mod attention;
mod gather;
mod matmul;
mod norm;
mod reduce;

use std::ops::Range;

use super::{
    hooks::{BLOCK, Machine, Writer},
    parallel::for_ranges,
};
use crate::{
    Result,
    program::{Dispatch, Epilogue, Kernel},
};

pub(super) fn run(dispatch: &Dispatch, machine: &Machine<'_>) -> Result<()> {
    let epilogue = &dispatch.epilogue;
    match &dispatch.kernel {
        Kernel::Elementwise { count } => elementwise(*count, epilogue, machine),
        Kernel::Reduce(reduce) => reduce::run(reduce, epilogue, machine),
        Kernel::Norm(norm) => norm::run(norm, epilogue, machine),
        Kernel::Gather(gather) => gather::run(gather, epilogue, machine)?,
        Kernel::Matmul(matmul) => matmul::run(matmul, epilogue, machine),
        Kernel::Attention(attention) => attention::run(attention, epilogue, machine),
        Kernel::AttentionMerge(merge) => attention::merge(merge, epilogue, machine),
    }
    Ok(())
}

/// Cuts a range into pieces of at most `size`.
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

fn elementwise(count: usize, epilogue: &Epilogue, machine: &Machine<'_>) {
    for_ranges(count, 1, &|range| {
        let mut writer = Writer::new(machine, epilogue);
        pieces(range, BLOCK).for_each(|block| writer.block(block, &[]));
    });
}
