//! The CPU's kernels. Each splits its results between threads, and hands them to a [`Writer`].

mod attention;
mod attention_extras;
mod custom;
mod gather;
#[cfg(feature = "geometric")]
mod geometric;
mod items;
mod matmul;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod matmul_bytes;
#[cfg(feature = "f64")]
mod matmul_f64;
mod norm;
mod panel;
mod patches;
mod pool;
mod reduce;
mod scan;
mod tiling;
mod totals;

use std::ops::Range;

use super::{
    hooks::{BLOCK, Machine, Writer},
    parallel::for_ranges,
};
use crate::{
    Result,
    base::Lane,
    ir::{
        graph::Routine,
        program::{Access, Dispatch, Epilogue, Kernel},
    },
};

pub(super) fn multiplies_bytes() -> bool {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    return super::bytes::multiplier().is_some();
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    false
}

pub(super) fn run(dispatch: &Dispatch, machine: &Machine<'_>) -> Result<()> {
    let epilogue = &dispatch.epilogue;
    match &dispatch.kernel {
        Kernel::Elementwise { count } => elementwise(*count, epilogue, machine),
        Kernel::Reduce(reduce) => reduce::run(reduce, epilogue, machine),
        Kernel::Norm(norm) => norm::run(norm, epilogue, machine),
        Kernel::Routine { routine, operands, count } => {
            run_routine(routine, operands, *count, epilogue, machine)
        }
        Kernel::Narrow(_) | Kernel::Joint(_) | Kernel::Many(_) | Kernel::AttentionBackward(_) => {
            unreachable!("these are for hardware GPUs")
        }
        Kernel::Gather(gather) => gather::run(gather, epilogue, machine)?,
        Kernel::Custom(custom) => custom::run(custom, epilogue, machine)?,
        #[cfg(feature = "f64")]
        Kernel::Matmul(it) if it.lhs.start.dtype == crate::DType::F64 => {
            matmul_f64::run(it, epilogue, machine)
        }
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        Kernel::Matmul(it) if matmul_bytes::suits(it, machine) => {
            matmul_bytes::run(it, epilogue, machine)
        }
        Kernel::Matmul(matmul) => matmul::run(matmul, epilogue, machine),
        Kernel::Attention(attention) => attention::run(attention, epilogue, machine),
        Kernel::AttentionMerge(merge) => attention::merge(merge, epilogue, machine),
    }
    Ok(())
}

fn run_routine(
    routine: &Routine,
    operands: &[Access],
    count: usize,
    epilogue: &Epilogue,
    machine: &Machine<'_>,
) {
    let words = |access: &Access| -> &[u32] {
        let len: usize = access.view.runs.iter().map(|(size, _)| size).product();
        let (start, each) =
            (machine.word(access.view.offset) as usize, access.dtype.lane().words());
        machine.region(access.buffer).slice(start * each, len * each)
    };
    let (first, second, lane) =
        (words(&operands[0]), operands.get(1).map(words), operands[0].dtype.lane());
    let task = Task { first, second, lane, count, epilogue, machine };
    let all = || operands.iter().map(words).collect::<Vec<_>>();
    match *routine {
        Routine::Scan { fold, len, inner, part_size } => {
            scan::run(&task, fold, [len, inner, part_size]);
        }
        Routine::Items { kernel, sharing } => items::run(&task, kernel, sharing, &all()),
        Routine::Pool { window, finds_largest: true } => pool::find_largest(&task, &window),
        Routine::Pool { window, .. } => pool::sum(&task, &window),
        Routine::Unpool(window) => pool::unpool(&task, &window),
        #[cfg(feature = "geometric")]
        Routine::Geometric(kernel) => geometric::run(kernel, &task, &all()),
    }
}

/// A routine's operands, and where its results go.
struct Task<'a> {
    first: &'a [u32],
    second: Option<&'a [u32]>,
    /// That of the first operand.
    lane: Lane,
    count: usize,
    epilogue: &'a Epilogue,
    machine: &'a Machine<'a>,
}

impl Task<'_> {
    /// Has `fill` make each run of `len` results, given the run's number and zeros.
    fn for_runs<T: bytemuck::Pod>(
        &self,
        len: usize,
        cost: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.for_runs_with(len, cost, |(): &mut (), run, results| fill(run, results));
    }

    /// The same, with scratch space that a thread keeps from run to run.
    fn for_runs_with<S: Default, T: bytemuck::Pod>(
        &self,
        len: usize,
        cost: usize,
        fill: impl Fn(&mut S, usize, &mut [T]) + Sync,
    ) {
        for_ranges(self.count / len, cost.saturating_mul(len), &|runs| {
            let mut scratch = S::default();
            let (mut writer, mut results) = (Writer::new(self.machine, self.epilogue), Vec::new());
            for runs in pieces(runs, BLOCK.div_ceil(len)) {
                results.clear();
                results.resize(runs.len() * len, T::zeroed());
                for (run, out) in runs.clone().zip(results.chunks_mut(len)) {
                    fill(&mut scratch, run, out);
                }
                writer.write(runs.start * len, &results);
            }
        });
    }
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
