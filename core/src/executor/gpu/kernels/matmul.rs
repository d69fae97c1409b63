//! Chooses among the matrix product kernels, and launches one.

use coracle_shaders::{Kernel, MatrixLayout};

use super::{Shader, ShaderBuilder, Teams};
use crate::{
    KernelStyle, Result,
    dtype::Lane,
    executor::gpu::hooks::stride_word,
    program::{Epilogue, Matmul, Matrix},
};

/// With more rows on the left, it pays to read the right operand once for all of them.
const MAX_MATVEC_ROWS: usize = 3;
/// Large tiles are used once there are enough of them to fill a GPU.
const MIN_LARGE_TILES: usize = 64;

fn layout(matrix: &Matrix, depth: usize) -> MatrixLayout {
    let is_run_of_quads = |size: usize, stride: isize, other_size: usize, other_stride: isize| {
        matrix.start.view.is_all_aligned()
            && (stride == 1 && size.is_multiple_of(4))
            && (other_size == 1 || other_stride % 4 == 0)
    };
    if is_run_of_quads(depth, matrix.depth_stride, matrix.lines, matrix.line_stride) {
        MatrixLayout::AlongDepth
    } else if is_run_of_quads(matrix.lines, matrix.line_stride, depth, matrix.depth_stride) {
        MatrixLayout::AcrossLines
    } else {
        MatrixLayout::Strided
    }
}

fn declare_matrix(shader: &mut ShaderBuilder, name: &str, matrix: &Matrix, layout: MatrixLayout) {
    shader.param(format!("{name}_lines"), matrix.lines);
    shader.param(format!("{name}_line_stride"), stride_word(matrix.line_stride));
    shader.param(format!("{name}_depth_stride"), stride_word(matrix.depth_stride));
    shader.address_hook(&format!("{name}_address"), &matrix.start.view);
    match layout {
        MatrixLayout::Strided => shader.element_hook(&format!("load_{name}"), &matrix.start),
        _ => shader.quad_hook(&format!("load_{name}"), &matrix.start),
    }
    shader.define(name, layout.loader(name));
}

fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

pub(super) fn shader(matmul: &Matmul, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let Matmul { lhs, rhs, batches, depth, .. } = matmul;
    let rhs_layout = layout(rhs, *depth);
    let mut shader = ShaderBuilder::default();
    shader.param("batches", *batches);
    shader.param("depth", *depth);
    shader.param("first_column", matmul.first_column);
    shader.param("result_width", matmul.result_width);
    shader.store_hook(epilogue, Lane::F32, false);
    declare_matrix(&mut shader, "lhs", lhs, layout(lhs, *depth));
    declare_matrix(&mut shader, "rhs", rhs, rhs_layout);

    let tiles = |rows: usize, columns: usize| {
        batches * lhs.lines.div_ceil(rows) * rhs.lines.div_ceil(columns)
    };
    if lhs.lines <= MAX_MATVEC_ROWS {
        let (teams, blocks) = match style {
            KernelStyle::Software => (Teams::alone(knob("MV_WG", 8)), knob("MV_B", 2)),
            // Neighbouring threads go the way in which the weights are contiguous.
            KernelStyle::Hardware if rhs.line_stride == 1 => {
                (Teams { workgroup_size: 256, team_size: 32, interleaved: true }, 1)
            }
            KernelStyle::Hardware => {
                (Teams { workgroup_size: 64, team_size: 64, interleaved: false }, 1)
            }
        };
        teams.declare(&mut shader);
        shader.constant("BLOCKS", blocks);
        return shader.finish(Kernel::Matvec, tiles(1, teams.per_group() * blocks * 4));
    }
    match style {
        KernelStyle::Software => {
            let (threads, row_blocks, column_blocks) =
                (knob("MM_WG", 8), knob("MM_R", 4), knob("MM_C", 2));
            shader.constant("WORKGROUP_SIZE", threads);
            shader.constant("ROW_BLOCKS", row_blocks);
            shader.constant("COLUMN_BLOCKS", column_blocks);
            shader.finish(Kernel::MatmulThread, tiles(row_blocks * 4, threads * column_blocks * 4))
        }
        KernelStyle::Hardware => {
            let is_large = lhs.lines > 64 && tiles(128, 128) >= MIN_LARGE_TILES;
            let blocks = if is_large { 2 } else { 1 };
            shader.constant("BLOCKS", blocks);
            shader.constant("TILE_DEPTH", 32 / blocks);
            shader.finish(Kernel::MatmulWorkgroup, tiles(64 * blocks, 64 * blocks))
        }
    }
}
