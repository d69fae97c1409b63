//! Matrix products. With few rows the right operand is read once, as it is stored. Otherwise tiles
//! of the result go through a tuned matrix product.

use super::{
    Machine, Writer, for_ranges,
    panel::{Panel, matrix_of, right_sides},
    tiling::{Tiling, write_tile},
};
use crate::{
    executor::cpu::{
        blocks,
        products::{add_scaled, dot, multiply},
        simd::{Float, for_float, vectorised},
    },
    ir::program::{Epilogue, MAX_MATVEC_ROWS, Matmul},
};

pub(super) fn run(matmul: &Matmul, epilogue: &Epilogue, machine: &Machine<'_>) {
    let Matmul { lhs, rhs, batches, depth, .. } = matmul;
    let is_matvec = lhs.lines <= MAX_MATVEC_ROWS && (rhs.depth_stride == 1 || rhs.line_stride == 1);
    let (tiling, sides) = (Tiling::new(*batches, [lhs.lines, rhs.lines]), right_sides(matmul));
    for_ranges(tiling.count(), tiling.cost(*depth), &|tiles| {
        let mut writer = Writer::new(machine, epilogue);
        let [mut left_scratch, mut right_scratch, mut results] = [const { Vec::new() }; 3];
        for (batch, rows, columns) in tiles.map(|it| tiling.tile(it)) {
            let left = Panel::new(machine, lhs, batch, rows.clone(), *depth);
            let size = left.lines * columns.len();
            results.resize(sides.len() * size, 0.0);
            for (side, results) in sides.iter().zip(results.chunks_mut(size)) {
                let Some(matrix) = matrix_of(matmul, batch, machine) else {
                    results.fill(0.0);
                    continue;
                };
                let right = Panel::new(machine, side, matrix, columns.clone(), *depth);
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
            let first_row = batch * lhs.lines + rows.start;
            write_tile(&mut writer, &results, size, first_row, columns, rhs.lines);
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
