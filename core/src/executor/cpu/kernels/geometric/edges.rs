//! Work along the edges of a graph.

use bytemuck::cast_slice;

use super::Task;
use crate::{
    executor::cpu::{kernels::totals::maximum, simd::vectorised},
    ir::graph::{Aggregate, Fold, Held},
};

/// So many columns are folded at a time, in f64.
const COLUMNS: usize = 64;

pub(super) fn aggregate(kernel: Aggregate, task: &Task<'_>, operands: &[&[u32]]) {
    match kernel.fold {
        Fold::Sum => fold_ranges(kernel, task, operands, 0.0, |a, b| a + b),
        Fold::Max => fold_ranges(kernel, task, operands, f64::NEG_INFINITY, maximum),
        other => unreachable!("no op aggregates by {other:?}"),
    }
}

fn fold_ranges(
    Aggregate { width, held, edges, has_weights, block, .. }: Aggregate,
    task: &Task<'_>,
    operands: &[&[u32]],
    identity: f64,
    combine: impl Fn(f64, f64) -> f64 + Sync,
) {
    let floats = |at: usize| cast_slice::<u32, f32>(operands[at]);
    let (table, ranges, rows) = (floats(0), operands[1], operands[2]);
    let (weights, blocks) = (has_weights.then(|| floats(3)), floats(operands.len() - 1));
    task.for_runs(width, 1 + edges / (task.count / width), |range, results: &mut [f32]| {
        for (first, results) in (0..).step_by(COLUMNS).zip(results.chunks_mut(COLUMNS)) {
            let (mut edge, end) = (ranges[2 * range] as usize, ranges[2 * range + 1] as usize);
            let folded = &mut [identity; COLUMNS][..results.len()];
            vectorised(
                #[inline(always)]
                || {
                    while edge < end {
                        let whole = block.filter(|&it| edge + it <= end && edge % it == 0);
                        let (source, row, weight) = match whole {
                            Some(block) => (blocks, (held.first == 0).then_some(edge / block), 1.0),
                            None => {
                                (table, held.place(rows[edge]), weights.map_or(1.0, |it| it[edge]))
                            }
                        };
                        let values = row.map_or(&[][..], |row| &source[row * width + first..]);
                        for (folded, value) in folded.iter_mut().zip(values) {
                            *folded = combine(*folded, (value * weight).into());
                        }
                        edge += whole.unwrap_or(1);
                    }
                },
            );
            results.iter_mut().zip(folded).for_each(|(result, folded)| *result = *folded as f32);
        }
    });
}

pub(super) fn dots(width: usize, held: [Held; 2], task: &Task<'_>, operands: &[&[u32]]) {
    task.for_runs(1, width, |edge, dot: &mut [f32]| {
        let row = |side: usize| {
            let place = held[side].place(operands[2][2 * edge + side])?;
            Some(cast_slice::<u32, f32>(&operands[side][place * width..][..width]))
        };
        if let (Some(left), Some(right)) = (row(0), row(1)) {
            dot[0] = left.iter().zip(right).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32;
        }
    });
}
