//! Launches the kernels for products with few rows.

use coracle_shaders::{DOTS_PACKED, DOTS_QUADS, DOTS_RUNS, Kernel, MatrixLayout, run_multiplier};

use super::{Abilities, Candidate, Shader, ShaderBuilder, teams::Teams};
use crate::{
    KernelStyle, MatmulPrecision, Result,
    base::{Lane, quantised::RUN},
    ir::program::{Access, Epilogue, Matmul, Matrix},
};

/// Whether every line on the right is known to be a row of whole quantised runs.
fn is_in_runs(matmul: &Matmul) -> bool {
    let Matrix { start, line_stride, depth_stride, .. } = &matmul.rhs;
    let starts_a_run = |Access { view, .. }: &Access| {
        let strides = view.runs.iter().map(|run| run.1.unsigned_abs());
        view.offset.argument.is_none()
            && strides.chain([view.offset.fixed as usize]).all(|it| it.is_multiple_of(RUN))
    };
    start.dtype.blocks().is_some()
        && (*depth_stride == 1 && (line_stride.unsigned_abs() | matmul.depth).is_multiple_of(RUN))
        && [start].into_iter().chain(&matmul.twin).all(starts_a_run)
}

/// Whether neighbours in memory belong to different columns. Neighbouring threads then do too.
fn is_interleaved(matmul: &Matmul) -> bool {
    matmul.unfolding.as_ref().map_or(matmul.rhs.line_stride == 1, |it| !it.patches.sums_positions)
}

pub(super) fn candidates(matmul: &Matmul, abilities: &Abilities) -> Vec<Candidate> {
    use Candidate::{Across, PackedDot, Plain, Subgroups, Teams};
    let depth = matmul.depth;
    if abilities.style == KernelStyle::Software {
        let is_across = matmul.right_layout() == MatrixLayout::AcrossLines && matmul.twin.is_none();
        return if is_across { vec![Across, Plain] } else { vec![Plain] };
    }
    if depth <= 32 {
        return vec![Plain];
    }
    if is_interleaved(matmul) {
        return vec![
            Teams(if depth > 2 * matmul.rhs.lines { 128 } else { 32 }),
            Teams(32),
            Teams(128),
        ];
    }
    let mut all = match is_in_runs(matmul) {
        true => vec![Teams(if depth > 1024 { 32 } else { 16 }), Teams(32), Teams(128)],
        false => vec![Teams(if depth > 1024 { 128 } else { 32 }), Teams(32), Teams(128)],
    };
    all.extend(abilities.subgroups.iter().flat_map(|_| [Subgroups(32), Subgroups(128)]));
    if abilities.has_packed_dot && matmul.precision == MatmulPrecision::Medium && is_in_runs(matmul)
    {
        all.insert(0, PackedDot(32));
    }
    all
}

pub(super) fn across(
    matmul: &Matmul,
    epilogue: &Epilogue,
    mut shader: ShaderBuilder,
) -> Result<Shader> {
    shader.store_hook(epilogue, Lane::F32, false);
    shader.matrix_hooks("lhs", &matmul.lhs, MatrixLayout::Strided);
    shader.matrix_hooks("rhs", &matmul.rhs, MatrixLayout::AcrossLines);
    shader.constant("WORKGROUP_SIZE", 8);
    shader.finish(Kernel::MATVEC_ACROSS, matmul.tiles(1, 8 * 8))
}

pub(super) fn by_teams(
    matmul: &Matmul,
    epilogue: &Epilogue,
    mut shader: ShaderBuilder,
    candidate: Candidate,
    style: KernelStyle,
) -> Result<Shader> {
    let rhs = &matmul.rhs;
    shader.twin_store_hook(epilogue);
    shader.constant("HAS_TWIN", matmul.twin.is_some().into());
    // With no twin, the kernel's code for one is switched off, but must still compile.
    let twin = Matrix { start: matmul.twin.as_ref().unwrap_or(&rhs.start).clone(), ..*rhs };
    if is_in_runs(matmul) {
        shader.matrix_hooks("lhs", &matmul.lhs, matmul.left_layout());
        for (name, matrix) in [("rhs", rhs), ("twin", &twin)] {
            shader.matrix_place(name, matrix);
            let buffer = shader.block_hooks(&matrix.start);
            shader.define(name, run_multiplier(name, &buffer));
        }
        let is_packed = matches!(candidate, Candidate::PackedDot(_));
        shader.define("dots", if is_packed { DOTS_PACKED } else { DOTS_RUNS }.into());
    } else {
        shader.operand_hooks(matmul);
        let layout =
            if matmul.unfolding.is_some() { MatrixLayout::Strided } else { matmul.right_layout() };
        shader.matrix_hooks("twin", &twin, layout);
        shader.define("dots", DOTS_QUADS.into());
    }
    let teams = match candidate {
        Candidate::Teams(size) if is_interleaved(matmul) => Teams::new(256, size, true),
        Candidate::Teams(size) | Candidate::PackedDot(size) => {
            Teams::new(size.max(64), size, false)
        }
        Candidate::Subgroups(size) => Teams::by_subgroups(size),
        _ => Teams::alone(if style == KernelStyle::Software { 8 } else { 64 }),
    };
    teams.declare(&mut shader, "return mat2x4(subgroupAdd(value[0]), subgroupAdd(value[1]));");
    shader.finish(Kernel::MATVEC, matmul.tiles(1, teams.per_group() * 4))
}
