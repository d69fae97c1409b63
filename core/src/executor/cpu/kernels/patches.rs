//! Writes out one tile of a convolution's matrix of patches, for a matrix product to read.

use std::ops::Range;

use crate::{
    executor::cpu::region::Region,
    ir::{
        graph::{Axis, Patches},
        program::Unfolding,
    },
};

/// Positions that differ only along the innermost axis.
struct Row {
    image: usize,
    slab: usize,
    row: usize,
    columns: Range<usize>,
}

/// Along one axis, a tap links each of `count` positions with one place of the image. Both advance
/// by steps of their own.
#[derive(Clone, Copy)]
struct Links {
    position: usize,
    position_step: usize,
    place: usize,
    place_step: usize,
    count: usize,
}

impl Links {
    fn of(axis: Axis, tap: usize, transposed: bool) -> Self {
        let inside = axis.positions_inside(tap);
        let (output, input, count) =
            (inside.start, axis.place(inside.start, tap) as usize, inside.len());
        match transposed {
            false => Self {
                position: output,
                position_step: 1,
                place: input,
                place_step: axis.stride,
                count,
            },
            true => Self {
                position: input,
                position_step: axis.stride,
                place: output,
                place_step: 1,
                count,
            },
        }
    }

    /// How many of them come before a position.
    #[inline(always)]
    fn before(self, position: usize) -> usize {
        let distance = position.saturating_sub(self.position);
        let steps =
            if self.position_step == 1 { distance } else { distance.div_ceil(self.position_step) };
        steps.min(self.count)
    }

    #[inline(always)]
    fn place_of(self, position: usize) -> Option<usize> {
        let link = self.before(position);
        let is_linked = link < self.count && self.position + link * self.position_step == position;
        is_linked.then(|| self.place + link * self.place_step)
    }
}

/// Rows are short, and a call to `memcpy` would cost more than the copy.
#[inline(always)]
fn copy(values: &[f32], out: &mut [f32]) {
    /// The two ends may overlap.
    #[inline(always)]
    fn both_ends<const N: usize>(values: &[f32], out: &mut [f32]) {
        let last = values.len() - N;
        out[..N].copy_from_slice(&values[..N]);
        out[last..][..N].copy_from_slice(&values[last..][..N]);
    }
    match values.len() {
        4..8 => both_ends::<4>(values, out),
        8..16 => both_ends::<8>(values, out),
        16..=32 => both_ends::<16>(values, out),
        _ => out.copy_from_slice(values),
    }
}

/// Fills `out` as dense [taps, positions], where taps count through the channels too.
pub(super) fn unfold(
    unfolding: &Unfolding,
    (images, start): (Region<'_>, usize),
    [taps, positions]: [Range<usize>; 2],
    out: &mut Vec<f32>,
) {
    let Patches { window, transposed, .. } = unfolding.patches;
    let sizes =
        window.0.map(|it| if transposed { (it.input, it.output) } else { (it.output, it.input) });
    let [(slabs, image_slabs), (height, image_height), (width, image_width)] = sizes;
    let rows: Vec<Row> = (positions.start / width..positions.end.div_ceil(width))
        .map(|row| Row {
            image: start + row / height / slabs * unfolding.image_stride,
            slab: row / height % slabs,
            row: row % height,
            columns: positions.start.saturating_sub(row * width)
                ..width.min(positions.end - row * width),
        })
        .collect();
    let (count, plane) = (window.taps(), image_slabs * image_height * image_width);
    out.clear();
    out.resize(taps.len() * positions.len(), 0.0);

    // The runs that a tap copies are the same in every channel.
    let mut runs = Vec::new();
    for first_tap in taps.clone().take(count) {
        let ([z, y, x], tap) = (window.0, first_tap % count);
        let [z, y, x] =
            [(z, tap / x.kernel / y.kernel), (y, tap / x.kernel % y.kernel), (x, tap % x.kernel)]
                .map(|(axis, tap)| Links::of(axis, tap, transposed));
        let mut row_start = 0;
        runs.clear();
        for Row { image, slab, row, columns } in &rows {
            let links = x.before(columns.start)..x.before(columns.end);
            if let (Some(slab), Some(row), false) =
                (z.place_of(*slab), y.place_of(*row), links.is_empty())
            {
                let from = image
                    + (slab * image_height + row) * image_width
                    + x.place
                    + links.start * x.place_step;
                let to = row_start + x.position + links.start * x.position_step - columns.start;
                runs.push((from, to, links.len()));
            }
            row_start += columns.len();
        }
        for tap in (first_tap..taps.end).step_by(count) {
            let out = &mut out[(tap - taps.start) * positions.len()..][..positions.len()];
            let channel = tap / count * plane;
            if x.place_step == 1 && x.position_step == 1 {
                for &(from, to, len) in &runs {
                    copy(images.slice(channel + from, len), &mut out[to..to + len]);
                }
                continue;
            }
            for &(from, to, len) in &runs {
                let values = images.slice::<f32>(channel + from, (len - 1) * x.place_step + 1);
                let pairs = out[to..]
                    .iter_mut()
                    .step_by(x.position_step)
                    .zip(values.iter().step_by(x.place_step));
                pairs.for_each(|(out, &value)| *out = value);
            }
        }
    }
}
