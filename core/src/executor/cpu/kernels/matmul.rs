//! Matrix products. With few rows the right operand is read once, as it is stored. Otherwise tiles
//! of the result go through a tuned matrix product.

use std::ops::Range;

use bytemuck::cast_slice;
use smallvec::SmallVec;

use super::{BLOCK, Machine, Writer, for_ranges, patches::unfold, pieces};
use crate::{
    BlockFormat, DType,
    executor::cpu::{
        access::{Run, read_run},
        blocks,
        parallel::threads,
        products::{add_scaled, dot, multiply},
        region::Region,
        simd::{Float, Floats, for_float, vectorised},
    },
    ir::program::{Epilogue, MAX_MATVEC_ROWS, Matmul, Matrix, Unfolding},
};

/// A tile of results stays in the second-level cache until its epilogue has run.
const TILE_ROWS: usize = 256;
const TILE_COLUMNS: usize = 256;

/// Some lines of one batch of an operand.
#[derive(Clone, Copy)]
struct Panel<'a> {
    region: Region<'a>,
    dtype: DType,
    /// Steps through the lines.
    starts: Run,
    lines: usize,
    depth: usize,
    depth_stride: isize,
}

impl<'a> Panel<'a> {
    fn new(
        machine: &Machine<'a>,
        matrix: &Matrix,
        batch: usize,
        lines: Range<usize>,
        depth: usize,
    ) -> Self {
        let all =
            Run { address: machine.address(&matrix.start.view, batch), stride: matrix.line_stride };
        Self {
            region: machine.region(matrix.start.buffer),
            dtype: matrix.start.dtype,
            starts: Run { address: all.at(lines.start), ..all },
            lines: lines.len(),
            depth,
            depth_stride: matrix.depth_stride,
        }
    }

    /// Its format, if each line is a row of whole blocks.
    fn whole_blocks(self) -> Option<BlockFormat> {
        let sizes = self.starts.address | self.starts.stride.unsigned_abs() | self.depth;
        self.dtype
            .blocks()
            .filter(|it| self.depth_stride == 1 && sizes.is_multiple_of(it.block_len()))
    }

    fn transposed(self) -> Self {
        let starts = Run { stride: self.depth_stride, ..self.starts };
        Self {
            starts,
            lines: self.depth,
            depth: self.lines,
            depth_stride: self.starts.stride,
            ..self
        }
    }

    /// Decodes it as dense [lines, depth].
    fn decode(self, out: &mut Vec<f32>) {
        out.resize(self.lines * self.depth, 0.0);
        vectorised(
            #[inline(always)]
            || {
                for (line, out) in bytemuck::cast_slice_mut(out).chunks_mut(self.depth).enumerate()
                {
                    let run = Run { address: self.starts.at(line), stride: self.depth_stride };
                    read_run(self.region, self.dtype, run, out);
                }
            },
        );
    }

    /// Some lines of the patches of the images that it points to.
    fn patches<'b>(
        self,
        unfolding: &Unfolding,
        lines: Range<usize>,
        scratch: &'b mut Vec<f32>,
    ) -> Floats<'b> {
        let steps = unfolding.first_step..unfolding.first_step + self.depth;
        let (sides, line_stride, depth_stride) = match unfolding.patches.sums_positions {
            true => ([lines, steps], self.depth as isize, 1),
            false => ([steps, lines], 1, self.lines as isize),
        };
        unfold(unfolding, (self.region, self.starts.address), sides, scratch);
        Floats { values: scratch, line_stride, depth_stride }
    }

    fn floats<'b>(self, scratch: &'b mut Vec<f32>) -> Floats<'b>
    where
        'a: 'b,
    {
        let (line_stride, depth_stride) = (self.starts.stride, self.depth_stride);
        if self.dtype == DType::F32 && line_stride >= 0 && depth_stride >= 0 {
            let span =
                (self.lines - 1) * line_stride as usize + (self.depth - 1) * depth_stride as usize;
            let values = self.region.slice(self.starts.address, span + 1);
            return Floats { values, line_stride, depth_stride };
        }
        if line_stride == 1 {
            self.transposed().decode(scratch);
            return Floats { values: scratch, line_stride: 1, depth_stride: self.lines as isize };
        }
        self.decode(scratch);
        Floats { values: scratch, line_stride: self.depth as isize, depth_stride: 1 }
    }
}

pub(super) fn run(matmul: &Matmul, epilogue: &Epilogue, machine: &Machine<'_>) {
    let Matmul { lhs, rhs, batches, depth, .. } = matmul;
    let is_matvec = lhs.lines <= MAX_MATVEC_ROWS && (rhs.depth_stride == 1 || rhs.line_stride == 1);
    let row_tiles = lhs.lines.div_ceil(TILE_ROWS);
    let tile_rows = lhs.lines.div_ceil(row_tiles);
    // Tiles of equal size, as many as the threads share evenly.
    let others = batches * row_tiles;
    let column_tiles = match others >= 2 * threads() {
        true => rhs.lines.div_ceil(TILE_COLUMNS),
        false => rhs.lines.div_ceil(TILE_COLUMNS).next_multiple_of(threads()),
    };
    let tile_columns = rhs.lines.div_ceil(column_tiles).next_multiple_of(16);
    let column_tiles = rhs.lines.div_ceil(tile_columns);

    let twin = matmul.twin.clone().map(|start| Matrix { start, ..*rhs });
    let sides: SmallVec<[&Matrix; 2]> = [rhs].into_iter().chain(&twin).collect();

    let cost = (tile_rows * tile_columns).saturating_mul(*depth) / 2;
    for_ranges(others * column_tiles, cost, &|tiles| {
        let mut writer = Writer::new(machine, epilogue);
        let [mut left_scratch, mut right_scratch, mut results] = [const { Vec::new() }; 3];
        for tile in tiles {
            let (batch, row) =
                (tile / column_tiles / row_tiles, tile / column_tiles % row_tiles * tile_rows);
            let column = tile % column_tiles * tile_columns;
            let columns = column..rhs.lines.min(column + tile_columns);
            let left = Panel::new(machine, lhs, batch, row..lhs.lines.min(row + tile_rows), *depth);
            let size = left.lines * columns.len();
            results.resize(sides.len() * size, 0.0);
            for (side, results) in sides.iter().zip(results.chunks_mut(size)) {
                let right = Panel::new(machine, side, batch, columns.clone(), *depth);
                let shape = [left.lines, *depth, right.lines];
                if let Some(unfolding) = &matmul.unfolding {
                    let right = right.patches(unfolding, columns.clone(), &mut right_scratch);
                    multiply(&left.floats(&mut left_scratch), &right, shape, results);
                } else if let Some(format) = right.whole_blocks().filter(|_| is_matvec) {
                    left.decode(&mut left_scratch);
                    for (row, results) in
                        left_scratch.chunks(*depth).zip(results.chunks_mut(right.lines))
                    {
                        blocks::dots(row, (right.region, format), right.starts, results);
                    }
                } else if is_matvec && right.dtype.blocks().is_none() {
                    left.decode(&mut left_scratch);
                    for_float!(right.dtype, matvec(&left_scratch, right, results));
                } else {
                    let left = left.floats(&mut left_scratch);
                    multiply(&left, &right.floats(&mut right_scratch), shape, results);
                }
            }

            let start = (batch * lhs.lines + row) * rhs.lines + column;
            let run = if columns.len() == rhs.lines { size } else { columns.len() };
            for block in pieces(0..size, run).flat_map(|run| pieces(run, BLOCK)) {
                let first = start + block.start / run * rhs.lines + block.start % run;
                let sides = results.chunks(size).map(|side| cast_slice(&side[block.clone()]));
                writer.block(first..first + block.len(), &sides.collect::<SmallVec<[_; 2]>>());
            }
        }
    });
}

/// `left` is dense [rows, depth], and one of the strides of `right` is 1.
fn matvec<T: Float>(left: &[f32], right: Panel<'_>, results: &mut [f32]) {
    vectorised(
        #[inline(always)]
        || {
            if right.depth_stride == 1 {
                for line in 0..right.lines {
                    let weights = right.region.slice::<T>(right.starts.at(line), right.depth);
                    for (row, left) in left.chunks(right.depth).enumerate() {
                        results[row * right.lines + line] = dot(left, weights);
                    }
                }
            } else {
                results.fill(0.0);
                for k in 0..right.depth {
                    let weights =
                        right.region.slice::<T>(right.transposed().starts.at(k), right.lines);
                    for (row, results) in results.chunks_mut(right.lines).enumerate() {
                        add_scaled(results, left[row * right.depth + k], weights);
                    }
                }
            }
        },
    );
}
