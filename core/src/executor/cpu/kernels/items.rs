//! Runs a kernel of `ir::items`.

use smallvec::SmallVec;

use super::Task;
use crate::ir::items::{Description, ItemKernel};

pub(super) fn run(task: &Task<'_>, kernel: ItemKernel, sharing: usize, operands: &[&[u32]]) {
    let Description { operands: runs, results: (len, _), reads, .. } = kernel.describe();
    task.for_runs_with(len, reads, |own: &mut SmallVec<[&[u32]; 4]>, item, results| {
        own.clear();
        for (words, run) in operands.iter().zip(&runs) {
            let number = if run.is_shared { item / sharing } else { item };
            own.push(&words[number * run.len..][..run.len]);
        }
        kernel.compute(task.lane, own, results);
    });
}
