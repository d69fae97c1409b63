//! Launches `matmul_cooperative.wgsl`, which no browser can run.

use coracle_shaders::Kernel;

use super::{Abilities, Candidate, Shader, ShaderBuilder};
use crate::{DType, MatmulPrecision, Result, ir::program::Matmul};

/// The fragments along each side of a workgroup's tile.
const FRAGMENTS: usize = 8;

/// Adds it to the other candidates, if the matrix units are precise enough. They are the default
/// only for those who asked for less precision, and where their tiles fill a GPU.
pub(super) fn among(
    mut all: Vec<Candidate>,
    matmul: &Matmul,
    abilities: &Abilities,
) -> Vec<Candidate> {
    let allows_half = matmul.precision != MatmulPrecision::Highest
        || [&matmul.lhs, &matmul.rhs].iter().all(|it| it.start.dtype == DType::F16);
    let in_half = abilities.half_matrices.filter(|_| allows_half).map(|side| (side, true));
    if let Some((side, is_half)) = in_half.or(abilities.float_matrices.map(|side| (side, false))) {
        let tile = FRAGMENTS * side;
        let fills =
            matmul.lhs.lines.min(matmul.rhs.lines) > tile / 2 && matmul.tiles(tile, tile) >= 64;
        let is_default = fills && is_half && matmul.precision != MatmulPrecision::Highest;
        all.insert(
            if is_default { 0 } else { all.len() },
            Candidate::Cooperative { side, is_half },
        );
    }
    all
}

pub(super) fn shader(
    matmul: &Matmul,
    mut shader: ShaderBuilder,
    (side, is_half): (usize, bool),
    abilities: &Abilities,
) -> Result<Shader> {
    let threads = 4 * abilities.subgroups.expect("matrices come with subgroups");
    let tile = FRAGMENTS * side;
    // All threads do take the same branches, but naga's analysis is too coarse to see that.
    shader.directives =
        "enable f16;\nenable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
    shader.constant("WORKGROUP_SIZE", threads);
    shader.constant("SIDE", side);
    shader.constant("IS_HALF", is_half.into());
    shader.constant("FETCHES", (tile * 2 * side / 16).div_ceil(threads));
    let (factor, matrix) = (if is_half { "f16" } else { "f32" }, format!("coop_mat{side}x{side}"));
    let types = format!(
        "alias Factor = {factor};
alias Left = {matrix}<{factor}, A>;
alias Right = {matrix}<{factor}, B>;
alias Sums = {matrix}<f32, C>;"
    );
    shader.define("types", types);
    shader.finish(Kernel::MATMUL_COOPERATIVE, matmul.tiles(tile, tile))
}
