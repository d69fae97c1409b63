//! Chooses among the matrix product kernels, and launches one.

use coracle_shaders::{Kernel, MatrixLayout};

use super::{Shader, ShaderBuilder, Teams};
use crate::{
    KernelStyle, Result,
    dtype::Lane,
    executor::gpu::hooks::stride_word,
    graph::Axis,
    program::{Epilogue, MAX_MATVEC_ROWS, Matmul, Matrix, Unfolding},
};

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
        MatrixLayout::Strided | MatrixLayout::Patches => {
            shader.element_hook(&format!("load_{name}"), &matrix.start)
        }
        _ => shader.quad_hook(&format!("load_{name}"), &matrix.start),
    }
    shader.define(name, layout.loader(name));
}

fn declare_patches(shader: &mut ShaderBuilder, images: &Matrix, unfolding: &Unfolding) {
    let (patches, axes) = (&unfolding.patches, &unfolding.patches.window.0);
    shader.window_hook(&patches.window);
    shader.constant("AXES", axes.iter().skip_while(|axis| **axis == Axis::NONE).count());
    shader.constant("TRANSPOSED", patches.transposed.into());
    let is_strided = patches.transposed && axes.iter().any(|axis| axis.stride > 1);
    shader.constant("IS_STRIDED", is_strided.into());
    shader.constant("SUMS_POSITIONS", patches.sums_positions.into());
    shader.param("image_stride", unfolding.image_stride);
    shader.param("first_step", unfolding.first_step);
    declare_matrix(shader, "rhs", images, MatrixLayout::Patches);
}

pub(super) fn shader(matmul: &Matmul, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let Matmul { lhs, rhs, batches, depth, .. } = matmul;
    let mut shader = ShaderBuilder::default();
    shader.param("batches", *batches);
    shader.param("depth", *depth);
    let is_matvec = lhs.lines <= MAX_MATVEC_ROWS;
    let right =
        if matmul.unfolding.is_some() { MatrixLayout::Patches } else { layout(rhs, *depth) };
    let is_across = is_matvec
        && (style, right) == (KernelStyle::Software, MatrixLayout::AcrossLines)
        && matmul.twin.is_none();
    match is_matvec && !is_across {
        true => shader.twin_store_hook(epilogue),
        false => shader.store_hook(epilogue, Lane::F32, false),
    }
    let left = if is_across { MatrixLayout::Strided } else { layout(lhs, *depth) };
    declare_matrix(&mut shader, "lhs", lhs, left);
    match &matmul.unfolding {
        Some(unfolding) => declare_patches(&mut shader, rhs, unfolding),
        None => declare_matrix(&mut shader, "rhs", rhs, right),
    }
    match style {
        _ if is_across => {
            shader.constant("WORKGROUP_SIZE", 8);
            shader.finish(Kernel::MatvecAcross, tiles(matmul, 1, 8 * 8))
        }
        _ if is_matvec => matvec(matmul, shader, style),
        KernelStyle::Software => in_registers(matmul, shader),
        KernelStyle::Hardware => in_workgroup_memory(matmul, shader),
    }
}

fn tiles(matmul: &Matmul, rows: usize, columns: usize) -> usize {
    matmul.batches * matmul.lhs.lines.div_ceil(rows) * matmul.rhs.lines.div_ceil(columns)
}

fn matvec(matmul: &Matmul, mut shader: ShaderBuilder, style: KernelStyle) -> Result<Shader> {
    let (rhs, layout) = (&matmul.rhs, layout(&matmul.rhs, matmul.depth));
    // With no twin, the kernel's code for one is switched off, but must still compile.
    let twin = Matrix { start: matmul.twin.as_ref().unwrap_or(&rhs.start).clone(), ..*rhs };
    declare_matrix(&mut shader, "twin", &twin, layout);
    shader.constant("HAS_TWIN", matmul.twin.is_some().into());
    let teams = match (
        style,
        matmul.unfolding.as_ref().map_or(rhs.line_stride == 1, |it| !it.patches.sums_positions),
    ) {
        (KernelStyle::Software, _) => Teams::alone(8),
        _ if matmul.depth <= 32 => Teams::alone(64),
        // Neighbouring threads go the way in which the weights are contiguous.
        (KernelStyle::Hardware, true) => {
            let team_size = if matmul.depth > 2 * rhs.lines { 128 } else { 32 };
            Teams { workgroup_size: 256, team_size, interleaved: true }
        }
        (KernelStyle::Hardware, false) => {
            let team_size = if matmul.depth > 1024 { 128 } else { 32 };
            Teams { workgroup_size: team_size.max(64), team_size, interleaved: false }
        }
    };
    teams.declare(&mut shader);
    shader.finish(Kernel::Matvec, tiles(matmul, 1, teams.per_group() * 4))
}

fn in_registers(matmul: &Matmul, mut shader: ShaderBuilder) -> Result<Shader> {
    const THREADS: usize = 8;
    let blocks = if matmul.lhs.lines >= 128 && matmul.rhs.lines >= 128 { 4 } else { 2 };
    shader.constant("WORKGROUP_SIZE", THREADS);
    shader.constant("ROW_BLOCKS", blocks);
    shader.constant("COLUMN_BLOCKS", blocks);
    shader.finish(Kernel::MatmulThread, tiles(matmul, blocks * 4, THREADS * blocks * 4))
}

/// Takes the largest tile of which there are enough to fill a large GPU.
fn in_workgroup_memory(matmul: &Matmul, mut shader: ShaderBuilder) -> Result<Shader> {
    let count = |tile: usize| tiles(matmul, tile, tile);
    let narrowest = matmul.lhs.lines.min(matmul.rhs.lines);
    let suits = |&(tile, fewest): &(usize, usize)| narrowest > tile / 2 && count(tile) >= fewest;
    let (tile, _) = [(128, 200), (64, 200), (32, 64)].into_iter().find(suits).unwrap_or((16, 0));
    let side = (tile / 4).min(16);
    let blocks = tile / 4 / side;
    shader.constant("SIDE", side);
    shader.constant("BLOCKS", blocks);
    shader.constant("SLICES", 256 / (side * side));
    shader.constant("SLICE_DEPTH", 2 * side / blocks);
    shader.finish(Kernel::MatmulWorkgroup, count(tile))
}
