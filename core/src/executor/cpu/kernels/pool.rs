//! Pooling and its adjoint, a plane at a time.

use bytemuck::cast_slice;

use super::Task;
use crate::{
    base::{Lane, function::sort_key},
    executor::cpu::simd::vectorised,
    ir::graph::{Axis, Window},
};

/// The places of each window's taps in a plane, which are the same for every plane.
struct Taps {
    /// From the window's first tap to each of them.
    offsets: Vec<usize>,
    /// For each position, the place of the first tap, unless the window reaches into the padding.
    corners: Vec<Option<u32>>,
    window: Window,
}

impl Taps {
    fn of(window: &Window) -> Self {
        let (mut offsets, mut corners) = (vec![0], vec![Some(0)]);
        for axis in window.0 {
            let taps = |outer: usize| {
                (0..axis.kernel).map(move |tap| outer * axis.input + tap * axis.dilation)
            };
            offsets = offsets.into_iter().flat_map(taps).collect();
            let starts = |outer: Option<u32>| {
                (0..axis.output).map(move |position| {
                    let start = usize::try_from(axis.place(position, 0)).ok()?;
                    (start + axis.span() <= axis.input)
                        .then_some(outer? * axis.input as u32 + start as u32)
                })
            };
            corners = corners.into_iter().flat_map(starts).collect();
        }
        Self { offsets, corners, window: *window }
    }

    /// Folds the places of the taps that lie on the input, in order.
    #[inline(always)]
    fn fold<T>(&self, position: usize, state: T, mut visit: impl FnMut(T, usize) -> T) -> T {
        let Some(corner) = self.corners[position] else {
            return self.fold_at_edge(position, state, visit);
        };
        let step = |state, &offset: &usize| visit(state, corner as usize + offset);
        // With the usual count known, the loop is unrolled.
        match self.offsets.as_array::<4>() {
            Some(offsets) => offsets.iter().fold(state, step),
            None => self.offsets.iter().fold(state, step),
        }
    }

    #[inline(never)]
    fn fold_at_edge<T>(
        &self,
        position: usize,
        mut state: T,
        mut visit: impl FnMut(T, usize) -> T,
    ) -> T {
        let [z, y, x] = self.window.0;
        let places = |axis: Axis, position: usize| {
            axis.taps_inside(position).map(move |tap| axis.place(position, tap) as usize)
        };
        for slab in places(z, position / x.output / y.output) {
            for row in places(y, position / x.output % y.output) {
                for column in places(x, position % x.output) {
                    state = visit(state, (slab * y.input + row) * x.input + column);
                }
            }
        }
        state
    }
}

pub(super) fn sum(task: &Task<'_>, window: &Window) {
    let (taps, size) = (Taps::of(window), window.inputs());
    task.for_runs(window.outputs(), window.taps(), |plane, sums: &mut [f32]| {
        let values: &[f32] = cast_slice(&task.first[plane * size..][..size]);
        for (position, sum) in sums.iter_mut().enumerate() {
            *sum = taps.fold(position, 0.0, |sum, place| sum + f64::from(values[place])) as f32;
        }
    });
}

/// It compares integers, since which element is larger is a coin toss, and floats would branch.
pub(super) fn find_largest(task: &Task<'_>, window: &Window) {
    let (taps, size) = (Taps::of(window), window.inputs());
    // The first of equal numbers wins, but the last NaN.
    let flip = |key: u32| if key == u32::MAX { 0 } else { u32::MAX };
    task.for_runs_with(window.outputs(), window.taps(), |ranks: &mut Vec<u64>, plane, places| {
        ranks.resize(size, 0);
        vectorised(
            #[inline(always)]
            || {
                for (place, (rank, &bits)) in
                    ranks.iter_mut().zip(&task.first[plane * size..]).enumerate()
                {
                    let key = sort_key(Lane::F32, bits);
                    *rank = u64::from(key) << 32 | u64::from(place as u32 ^ flip(key));
                }
            },
        );
        for (position, place) in places.iter_mut().enumerate() {
            let best = taps.fold(position, 0, |best: u64, place| best.max(ranks[place]));
            *place = best as u32 ^ flip((best >> 32) as u32);
        }
    });
}

pub(super) fn unpool(task: &Task<'_>, window: &Window) {
    let (taps, size) = (Taps::of(window), window.outputs());
    task.for_runs(window.inputs(), 2, |plane, sums: &mut [f32]| {
        let values: &[f32] = cast_slice(&task.first[plane * size..][..size]);
        for (position, &value) in values.iter().enumerate() {
            match task.second {
                // In a tile of the plane, the place may lie in a neighbour.
                Some(places) => {
                    let sum = sums.get_mut(places[plane * size + position] as usize);
                    sum.into_iter().for_each(|sum| *sum += value);
                }
                None => taps.fold(position, (), |(), place| sums[place] += value),
            }
        }
    });
}
