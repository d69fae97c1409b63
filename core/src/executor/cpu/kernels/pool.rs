//! Pooling and its adjoint, a plane at a time.

use bytemuck::cast_slice;

use super::Task;
use crate::graph::Window;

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
    fn fold<T>(&self, position: usize, mut state: T, mut visit: impl FnMut(T, usize) -> T) -> T {
        if let Some(corner) = self.corners[position] {
            return self.offsets.iter().map(|offset| corner as usize + offset).fold(state, visit);
        }
        let [z, y, x] = self.window.0;
        let places = |axis: crate::graph::Axis, position: usize| {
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

pub(super) fn pool(task: &Task<'_>, window: &Window, finds_largest: bool) {
    let (taps, size) = (Taps::of(window), window.inputs());
    task.for_runs(window.outputs(), window.taps(), |plane, results: &mut [u32]| {
        let values: &[f32] = cast_slice(&task.first[plane * size..][..size]);
        for (position, result) in results.iter_mut().enumerate() {
            *result = if finds_largest {
                let keep_larger = |best: (f32, u32), place: usize| {
                    let value = values[place];
                    // Which is larger is a coin toss, so a branch would be slow.
                    let wins = (best.1 == u32::MAX) | (value > best.0) | value.is_nan();
                    std::hint::select_unpredictable(wins, (value, place as u32), best)
                };
                taps.fold(position, (0.0, u32::MAX), keep_larger).1
            } else {
                taps.fold(position, 0f32, |sum, place| sum + values[place]).to_bits()
            };
        }
    });
}

pub(super) fn unpool(task: &Task<'_>, window: &Window) {
    let (taps, size) = (Taps::of(window), window.outputs());
    task.for_runs(window.inputs(), 2, |plane, sums: &mut [f32]| {
        let values: &[f32] = cast_slice(&task.first[plane * size..][..size]);
        for (position, &value) in values.iter().enumerate() {
            match task.second {
                Some(places) => sums[places[plane * size + position] as usize] += value,
                None => taps.fold(position, (), |(), place| sums[place] += value),
            }
        }
    });
}
