//! Farthest point sampling, in one stage. A task is one example.

use bytemuck::cast_slice;

use super::{Task, ordered};
use crate::{
    executor::cpu::{hooks::Writer, parallel::for_ranges, simd::vectorised},
    ir::graph::Farthest,
};

pub(super) fn run(kernel: Farthest, task: &Task<'_>, operands: &[&[u32]]) {
    let (Farthest { dims, points, examples, .. }, all) =
        (kernel, cast_slice::<_, f32>(operands[0]));
    for_ranges(examples, (points / examples).saturating_pow(2), &|range| {
        let mut writer = Writer::new(task.machine, task.epilogue);
        for plan in range.map(|example| &operands[1][example * Farthest::PLAN..]) {
            let [first, len, place, count, start] = [0, 1, 2, 3, 4].map(|at| plan[at] as usize);
            if count > 0 {
                let own = &all[first * dims..][..len * dims];
                let picks = vectorised(
                    #[inline(always)]
                    || sample(own, dims, start - first, count),
                );
                let picks: Vec<_> = picks.into_iter().map(|it| (first + it) as u32).collect();
                writer.write(points + place, &picks);
            }
        }
    });
}

#[inline(always)]
fn sample(points: &[f32], dims: usize, start: usize, count: usize) -> Vec<usize> {
    let len = points.len() / dims;
    let by_axis: Vec<f32> =
        (0..points.len()).map(|at| points[at % len * dims + at / len]).collect();
    let (mut distances, mut squares) = (vec![ordered(f32::INFINITY); len], vec![0f32; len]);
    let mut picks = vec![start];
    for turn in 1..count {
        let picked = picks[turn - 1];
        squares.fill(0.0);
        for axis in by_axis.chunks(len) {
            let origin = axis[picked];
            for (square, coordinate) in squares.iter_mut().zip(axis) {
                *square += (coordinate - origin) * (coordinate - origin);
            }
        }
        distances[picked] = -1;
        let mut farthest = -1;
        for (distance, &square) in distances.iter_mut().zip(&squares) {
            *distance = ordered(square).min(*distance);
            farthest = farthest.max(*distance);
        }
        picks.push(distances.iter().position(|&it| it == farthest).unwrap_or(picked));
    }
    picks
}
