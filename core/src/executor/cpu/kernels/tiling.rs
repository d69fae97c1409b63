//! Cuts the results of a matrix product into tiles of equal size, as many as the threads share evenly.

use std::ops::Range;

use bytemuck::cast_slice;
use smallvec::SmallVec;

use super::{BLOCK, Writer, pieces};
use crate::executor::cpu::parallel::threads;

/// A tile of results stays in the second-level cache until its epilogue has run.
const MAX_SIDE: usize = 256;
/// The widest kernel makes so many columns at once.
const COLUMN_STEP: usize = 32;

pub(super) struct Tiling {
    batches: usize,
    /// These three are for the rows and the columns.
    whole: [usize; 2],
    tile: [usize; 2],
    counts: [usize; 2],
}

impl Tiling {
    pub fn new(batches: usize, [rows, columns]: [usize; 2]) -> Self {
        let down = rows.div_ceil(MAX_SIDE);
        // Halves of few columns would each read all of the left operand, and with a slower kernel.
        let tiles_for_each = if columns <= 2 * COLUMN_STEP { 1 } else { 2 };
        let across = match batches * down >= tiles_for_each * threads() {
            true => columns.div_ceil(MAX_SIDE),
            false => columns.div_ceil(MAX_SIDE).next_multiple_of(threads()),
        };
        let tile = [rows.div_ceil(down), columns.div_ceil(across).next_multiple_of(COLUMN_STEP)];
        Self { batches, whole: [rows, columns], tile, counts: [down, columns.div_ceil(tile[1])] }
    }

    pub fn count(&self) -> usize {
        self.batches * self.counts[0] * self.counts[1]
    }

    /// That of one tile.
    pub fn cost(&self, depth: usize) -> usize {
        (self.tile[0] * self.tile[1]).saturating_mul(depth) / 2
    }

    /// The batch, the rows and the columns of a tile.
    pub fn tile(&self, number: usize) -> (usize, Range<usize>, Range<usize>) {
        let [down, across] = self.counts;
        let range = |side: usize, at: usize| {
            at * self.tile[side]..self.whole[side].min((at + 1) * self.tile[side])
        };
        (number / across / down, range(0, number / across % down), range(1, number % across))
    }
}

/// `results` has `size` for the product, and as many for any twin. A whole row has `width` columns.
pub(super) fn write_tile(
    writer: &mut Writer<'_>,
    results: &[f32],
    size: usize,
    first_row: usize,
    columns: Range<usize>,
    width: usize,
) {
    let run = if columns.len() == width { size } else { columns.len() };
    for block in pieces(0..size, run).flat_map(|run| pieces(run, BLOCK)) {
        let first = (first_row + block.start / run) * width + columns.start + block.start % run;
        let sides = results.chunks(size).map(|side| cast_slice(&side[block.clone()]));
        writer.block(first..first + block.len(), &sides.collect::<SmallVec<[_; 2]>>());
    }
}
