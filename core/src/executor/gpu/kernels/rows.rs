//! Launches `reduce.wgsl` and `norm.wgsl`, which give each row to a team.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, Teams, workgroup_size};
use crate::{
    KernelStyle, Result,
    dtype::Lane,
    program::{Epilogue, Norm, Reduce},
};

/// `interleaved` says that neighbours in memory belong to different rows.
fn teams(style: KernelStyle, len: usize, interleaved: bool) -> Teams {
    let team_size = match (style, len, interleaved) {
        (KernelStyle::Software, ..) | (_, ..16, _) => return Teams::alone(workgroup_size(style)),
        (.., true) => 8,
        (_, ..512, _) => 32,
        _ => 256,
    };
    Teams { workgroup_size: 256, team_size, interleaved }
}

pub(super) fn reduce(reduce: &Reduce, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let lane = reduce.input.dtype().lane();
    let teams = teams(style, reduce.len.min(reduce.part_size), reduce.inner >= 8);
    let mut shader = ShaderBuilder::default();
    teams.declare(&mut shader);
    shader.param("count", reduce.results());
    shader.param("length", reduce.len);
    shader.param("inner", reduce.inner);
    shader.param("parts", reduce.parts());
    shader.param("part_size", reduce.part_size);
    shader.param("identity", reduce.fold.identity(lane) as usize);
    shader.store_hook(epilogue, lane, false);
    shader.load_hook("load_input", &reduce.input);
    shader.combine_hook(reduce.fold, lane);
    shader.finish(Kernel::Reduce, reduce.results().div_ceil(teams.per_group()))
}

pub(super) fn norm(norm: &Norm, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let teams = match style {
        // One SIMD register of rows to a workgroup.
        KernelStyle::Software => Teams::alone(8),
        KernelStyle::Hardware => teams(style, norm.len, false),
    };
    let mut shader = ShaderBuilder::default();
    teams.declare(&mut shader);
    shader.constant("CENTERED", norm.centered.into());
    shader.param("rows", norm.rows);
    shader.param("length", norm.len);
    shader.param("epsilon", norm.epsilon);
    shader.store_hook(epilogue, Lane::F32, false);
    shader.load_hook("load_input", &norm.input);
    shader.finish(Kernel::Norm, norm.rows.div_ceil(teams.per_group()))
}
