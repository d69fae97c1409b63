//! Products with quantised weights whose precision allows [bytes](crate::executor::cpu::bytes).

use std::sync::Mutex;

use super::{
    Machine, Writer, for_ranges,
    panel::{Panel, matrix_of, right_sides},
    pieces,
    tiling::{Tiling, write_tile},
};
use crate::{
    MatmulPrecision,
    base::{lock, quantised::RUN},
    executor::cpu::{
        bytes::{self, Lines, Product, Rounded},
        simd::vectorised,
    },
    ir::program::{Epilogue, Matmul},
};

/// The rows that are rounded at a time, which bounds the memory for them.
const STRIPE_ROWS: usize = 1024;
/// A thread rounds so many at once.
const PIECE_ROWS: usize = 8;

pub(super) fn suits(matmul: &Matmul, machine: &Machine<'_>) -> bool {
    let has_whole_blocks = |matrix| {
        right_sides(matmul).iter().all(|side| {
            let panel = Panel::new(machine, side, matrix, 0..side.lines, matmul.depth);
            panel.whole_blocks().is_some() && side.line_stride >= 0
        })
    };
    (matmul.precision == MatmulPrecision::Medium && matmul.unfolding.is_none())
        && (bytes::multiplier().is_some()
            && (0..matmul.batches)
                .filter_map(|it| matrix_of(matmul, it, machine))
                .all(has_whole_blocks))
}

pub(super) fn run(matmul: &Matmul, epilogue: &Epilogue, machine: &Machine<'_>) {
    let &Matmul { ref lhs, ref rhs, batches, depth, .. } = matmul;
    let multiply = bytes::multiplier().expect("it suits the processor");
    let (sides, runs) = (right_sides(matmul), depth / RUN);
    for batch in 0..batches {
        let matrix = matrix_of(matmul, batch, machine);
        for stripe in pieces(0..lhs.lines, STRIPE_ROWS) {
            let rounded = rounded(Panel::new(machine, lhs, batch, stripe.clone(), depth));
            let tiling = Tiling::new(1, [stripe.len(), rhs.lines]);
            for_ranges(tiling.count(), tiling.cost(depth), &|tiles| {
                let mut writer = Writer::new(machine, epilogue);
                let (mut scratch, mut results) = (Vec::new(), Vec::new());
                for (_, rows, columns) in tiles.map(|it| tiling.tile(it)) {
                    let (left, size) =
                        (&rounded[rows.start * runs..rows.end * runs], rows.len() * columns.len());
                    results.resize(sides.len() * size, 0.0);
                    for (side, results) in sides.iter().zip(results.chunks_mut(size)) {
                        let Some(matrix) = matrix else {
                            results.fill(0.0);
                            continue;
                        };
                        let right =
                            lines_of(Panel::new(machine, side, matrix, columns.clone(), depth));
                        multiply(Product { left, right, results, scratch: &mut scratch });
                    }
                    let first_row = batch * lhs.lines + stripe.start + rows.start;
                    write_tile(&mut writer, &results, size, first_row, columns, rhs.lines);
                }
            });
        }
    }
}

fn rounded(left: Panel<'_>) -> Vec<Rounded> {
    let runs = left.depth / RUN;
    let mut all = vec![Rounded::default(); left.lines * runs];
    let parts: Vec<_> = all.chunks_mut(PIECE_ROWS * runs).map(Mutex::new).collect();
    for_ranges(parts.len(), PIECE_ROWS * left.depth, &|numbers| {
        let mut values = Vec::new();
        for number in numbers {
            let part = &mut *lock(&parts[number]);
            left.some_lines(number * PIECE_ROWS, part.len() / runs).decode(&mut values);
            vectorised(
                #[inline(always)]
                || {
                    for (rounded, values) in part.iter_mut().zip(values.as_chunks().0) {
                        *rounded = Rounded::new(values);
                    }
                },
            );
        }
    });
    drop(parts);
    all
}

fn lines_of(right: Panel<'_>) -> Lines<'_> {
    let format = right.whole_blocks().expect("it suits bytes");
    let bytes_of = |elements: usize| elements / format.block_len() * format.block_bytes();
    let pitch = bytes_of(right.starts.stride.unsigned_abs());
    let span = (right.lines - 1) * pitch + bytes_of(right.depth);
    let bytes = right.region.slice(bytes_of(right.starts.address), span);
    Lines { format, bytes, pitch, count: right.lines, runs: right.depth / RUN }
}
