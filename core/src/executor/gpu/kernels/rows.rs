//! Launches the kernels that give each row to a team: reductions, norms and softmax.

use coracle_shaders::{Kernel, ROWS_APART, ROWS_QUADS};

use super::{Abilities, Candidate, Shader, ShaderBuilder, teams::Teams, workgroup_size};
use crate::{
    KernelStyle, Result,
    base::{IS_NATIVE, Lane},
    ir::{
        graph::{Fold, Scaling},
        program::{Epilogue, Expr, Norm, Reduce},
    },
};

/// From so many rows side by side on, neighbouring threads take different rows.
const INTERLEAVED_FROM: usize = 8;

/// `inner` rows lie side by side in memory.
fn candidates(len: usize, inner: usize, abilities: &Abilities) -> Vec<Candidate> {
    use Candidate::{Plain, Subgroups, Teams};
    if abilities.style == KernelStyle::Software || len < 16 {
        return vec![Plain];
    }
    if inner >= INTERLEAVED_FROM {
        return vec![Teams(8), Teams(32), Plain];
    }
    let mut all = vec![Teams(if len < 512 { 32 } else { 256 }), Teams(32), Teams(256)];
    all.extend(abilities.subgroups.iter().flat_map(|_| [Subgroups(64), Subgroups(256)]));
    all
}

pub(super) fn reduce_candidates(reduce: &Reduce, abilities: &Abilities) -> Vec<Candidate> {
    let mut all = candidates(reduce.len.min(reduce.part_size), reduce.inner, abilities);
    // A subgroup combines single words.
    all.retain(|it| it.is_portable() || reduce.input.dtype().lane().words() == 1);
    all
}

pub(super) fn norm_candidates(norm: &Norm, abilities: &Abilities) -> Vec<Candidate> {
    let mut all = candidates(norm.len, 1, abilities);
    // A lone row would leave most lanes of a software adapter idle.
    if abilities.style == KernelStyle::Software && norm.rows < 4 && norm.len >= 256 {
        all.splice(..0, abilities.subgroups.map(|_| Candidate::Subgroups(8)));
    }
    all
}

fn teams(candidate: Candidate, inner: usize, lone_threads: usize) -> Teams {
    match candidate {
        Candidate::Teams(size) => Teams::new(256, size, inner >= INTERLEAVED_FROM),
        Candidate::Subgroups(size) => Teams::by_subgroups(size),
        _ => Teams::alone(lone_threads),
    }
}

fn over_subgroup(fold: Fold, lane: Lane) -> String {
    let plain = format!("subgroup{}(value)", ["Add", "Mul", "Max", "Min"][fold as usize]);
    match (fold, lane) {
        // These two may drop a NaN, which a sum keeps.
        (Fold::Max | Fold::Min, Lane::F32) => {
            format!("return {plain} + subgroupAdd(select(-0.0, value, is_nan(value)));")
        }
        _ => format!("return {plain};"),
    }
}

pub(super) fn reduce(
    reduce: &Reduce,
    epilogue: &Epilogue,
    candidate: Candidate,
    style: KernelStyle,
) -> Result<Shader> {
    let lane = reduce.input.dtype().lane();
    let teams = teams(candidate, reduce.inner, workgroup_size(style));
    let mut shader = ShaderBuilder::default();
    teams.declare(&mut shader, &over_subgroup(reduce.fold, lane));
    shader.param("count", reduce.results());
    shader.param("length", reduce.len);
    shader.param("inner", reduce.inner);
    shader.param("parts", reduce.parts());
    shader.param("part_size", reduce.part_size);
    shader.store_hook(epilogue, lane, false);
    shader.load_hook("load_input", &reduce.input);
    shader.combine_hook(reduce.fold, lane);
    shader.finish(Kernel::REDUCE, reduce.results().div_ceil(teams.per_group()))
}

pub(super) fn norm(
    norm: &Norm,
    epilogue: &Epilogue,
    candidate: Candidate,
    style: KernelStyle,
) -> Result<Shader> {
    // A software adapter gets one SIMD register of rows to a workgroup.
    let teams = teams(candidate, 1, if style == KernelStyle::Software { 8 } else { 256 });
    let mut shader = ShaderBuilder::default();
    shader.param("rows", norm.rows);
    shader.param("length", norm.len);
    // Its hook comes before the column is tracked, since it is read in a loop of its own.
    let saved = norm.saved.as_ref().filter(|_| IS_NATIVE);
    saved.into_iter().for_each(|it| shader.load_hook("load_saved", &Expr::load(it.clone())));
    let is_by_quads = IS_NATIVE && style == KernelStyle::Hardware && norm.len.is_multiple_of(4);
    shader.constant("IS_BY_QUADS", is_by_quads.into());
    if is_by_quads {
        shader.quad_hooks("load_input", &norm.input, epilogue, true);
        shader.define("rows", ROWS_QUADS.into());
    } else {
        shader.track_column(norm.len);
        shader.store_hook(epilogue, Lane::F32, false);
        shader.load_hook("load_input", &norm.input);
        shader.define("rows", ROWS_APART.into());
    }
    let (kernel, over_subgroup) = if saved.is_some() {
        shader.constant("CENTERED", (norm.scaling == Scaling::Standard).into());
        shader.constant("IS_SOFTMAX", (norm.scaling == Scaling::Softmax).into());
        shader.param("epsilon", norm.epsilon);
        (Kernel::NORM_BACKWARD, "return subgroupAdd(value);")
    } else if norm.scaling == Scaling::Softmax {
        let rescaled = "let highest = subgroupMax(value.x);
    return vec2(highest, subgroupAdd(value.y * exp(value.x - highest)));";
        (Kernel::SOFTMAX, rescaled)
    } else {
        shader.constant("CENTERED", (norm.scaling == Scaling::Standard).into());
        shader.param("epsilon", norm.epsilon);
        let pooled = "let count = subgroupAdd(value.x);
    let rough = subgroupAdd(value.x * value.y) / count;
    let mean = rough + subgroupAdd(value.x * (value.y - rough)) / count;
    return vec3(count, mean, subgroupAdd(value.z + value.x * (value.y - mean) * (value.y - mean)));";
        (Kernel::NORM, pooled)
    };
    teams.declare(&mut shader, over_subgroup);
    shader.finish(kernel, norm.rows.div_ceil(teams.per_group()))
}
