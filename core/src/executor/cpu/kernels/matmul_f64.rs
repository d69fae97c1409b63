//! Matrix products of f64, a tile of the result at a time.

use super::{Machine, Writer, for_ranges, panel::Panel, tiling::Tiling};
use crate::{
    base::Lane,
    executor::cpu::access::{Run, read_run},
    ir::program::{Epilogue, Matmul},
};

/// Its elements, and the strides of its lines and of its depth. It is copied if it runs backwards.
fn doubles<'a>(panel: Panel<'a>, scratch: &'a mut Vec<f64>) -> (&'a [f64], [isize; 2]) {
    let Panel { region, starts, lines, depth, depth_stride, dtype } = panel;
    if starts.stride >= 0 && depth_stride >= 0 {
        let span = (lines - 1) * starts.stride as usize + (depth - 1) * depth_stride as usize;
        return (region.slice(starts.address, span + 1), [starts.stride, depth_stride]);
    }
    scratch.resize(lines * depth, 0.0);
    for (line, out) in scratch.chunks_mut(depth).enumerate() {
        let run = Run { address: starts.at(line), stride: depth_stride };
        read_run(region, dtype, run, bytemuck::cast_slice_mut(out));
    }
    (scratch, [depth as isize, 1])
}

pub(super) fn run(matmul: &Matmul, epilogue: &Epilogue, machine: &Machine<'_>) {
    let &Matmul { ref lhs, ref rhs, batches, depth, .. } = matmul;
    let tiling = Tiling::new(batches, [lhs.lines, rhs.lines]);
    for_ranges(tiling.count(), tiling.cost(depth), &|tiles| {
        let mut writer = Writer::new(machine, epilogue);
        let [mut left_scratch, mut right_scratch, mut results] = [const { Vec::new() }; 3];
        for (batch, rows, columns) in tiles.map(|it| tiling.tile(it)) {
            let left = Panel::new(machine, lhs, batch, rows.clone(), depth);
            let right = Panel::new(machine, rhs, batch, columns.clone(), depth);
            let (left, [left_line, left_step]) = doubles(left, &mut left_scratch);
            let (right, [right_line, right_step]) = doubles(right, &mut right_scratch);
            results.resize(rows.len() * columns.len(), 0.0);
            // It wants its results in column-major order, so it gets the transposed product.
            // SAFETY: each slice spans its panel at these strides, and `results` is a dense tile of its own.
            unsafe {
                gemm_f64::gemm::f64::get_gemm_fn()(
                    columns.len(),
                    rows.len(),
                    depth,
                    results.as_mut_ptr(),
                    columns.len() as isize,
                    1,
                    false,
                    right.as_ptr(),
                    right_step,
                    right_line,
                    left.as_ptr(),
                    left_line,
                    left_step,
                    0.0,
                    1.0,
                    false,
                    false,
                    false,
                    gemm_common::Parallelism::None,
                );
            }
            for (row, results) in rows.zip(results.chunks(columns.len())) {
                let first = (batch * lhs.lines + row) * rhs.lines + columns.start;
                writer.write_words(first, bytemuck::cast_slice(results), Lane::F64);
            }
        }
    });
}
