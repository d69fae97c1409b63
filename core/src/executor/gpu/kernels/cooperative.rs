//! Launches `matmul_cooperative.wgsl`, which no browser can run.

use coracle_shaders::{Kernel, Unit, cells};

use super::{Abilities, Candidate, Shader, ShaderBuilder};
use crate::{
    DType, MatmulPrecision, Result,
    base::quantised::RUN,
    executor::gpu::shader::Bound,
    ir::program::{Matmul, Matrix, WORD},
};

/// How a workgroup's tile is shared out. The pairs are for rows and for columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::executor::gpu) struct Tiling {
    subgroups: [usize; 2],
    /// Those of each subgroup.
    fragments: [usize; 2],
    depth: usize,
    stages: usize,
    is_half: bool,
}

const fn tiling(
    subgroups: [usize; 2],
    fragments: [usize; 2],
    depth: usize,
    stages: usize,
) -> Tiling {
    Tiling { subgroups, fragments, depth, stages, is_half: true }
}

/// The largest first, each with the fewest tiles for which it is the default. Those with 16 fragments suit
/// NVIDIA, but are left to the tuner, since AMD's compiler runs out of registers for them.
const TILINGS: [(Tiling, usize); 6] = [
    (tiling([4, 2], [4, 4], 32, 1), usize::MAX),
    (tiling([2, 4], [4, 2], 64, 1), 100),
    (tiling([2, 4], [4, 2], 32, 2), 100),
    (tiling([2, 2], [4, 4], 32, 1), usize::MAX),
    (tiling([2, 2], [2, 2], 64, 1), 0),
    (tiling([1, 4], [1, 1], 64, 1), 0),
];

/// Declares the arrays that matrices are loaded from and stored to, each with its element.
pub(super) fn declare_cells(
    shader: &mut ShaderBuilder,
    arrays: &[(&str, &str)],
    abilities: &Abilities,
) {
    shader.constant("CELLS", if abilities.is_metal { 4 } else { 1 });
    for (name, element) in arrays {
        shader.define(name, cells(name, element, abilities.is_metal));
    }
}

/// Its matrices' types, and the directives that they need.
pub(super) fn declare_matrices(shader: &mut ShaderBuilder, side: usize, factor: &str) {
    // All threads do take the same branches, but naga's analysis is too coarse to see that.
    shader.enable("enable f16;\n");
    shader.enable("enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n");
    shader.constant("SIDE", side);
    let matrix = format!("coop_mat{side}x{side}");
    let types = format!(
        "alias Factor = {factor};
alias Left = {matrix}<{factor}, A>;
alias Right = {matrix}<{factor}, B>;
alias Sums = {matrix}<f32, C>;"
    );
    shader.define("types", types);
}

impl Tiling {
    fn side(self, abilities: &Abilities) -> usize {
        let side = if self.is_half { abilities.half_matrices } else { abilities.float_matrices };
        side.expect("it is listed for a device that has them")
    }

    /// The rows and columns of a tile.
    fn tile(self, abilities: &Abilities) -> [usize; 2] {
        [0, 1].map(|axis| self.subgroups[axis] * self.fragments[axis] * self.side(abilities))
    }

    fn threads(self, abilities: &Abilities) -> usize {
        self.subgroups[0] * self.subgroups[1] * abilities.lanes()
    }

    /// Whether the device has the threads and the memory for the arrays of the kernel.
    fn fits(self, abilities: &Abilities, unit: Unit) -> bool {
        let ([rows, columns], side) = (self.tile(abilities), self.side(abilities));
        let factors = self.stages * (rows + columns) * (self.depth + 8);
        let results = self.subgroups[0] * self.subgroups[1] * side * side;
        let magnitudes = columns * self.depth / if unit == Unit::Block { 4 } else { WORD };
        let words = results.max(magnitudes) + columns + 4;
        factors * if self.is_half { 2 } else { 4 } + 4 * words <= abilities.workgroup_bytes
            && self.threads(abilities) <= abilities.workgroup_threads
    }
}

fn unit_of(matrix: &Matrix, depth: usize) -> Unit {
    let is_in = |unit| matrix.has_lines_in(unit) && depth.is_multiple_of(unit);
    match matrix.start.dtype {
        DType::F16 | DType::BF16 if is_in(WORD) => Unit::Word,
        DType::Quantised(_) if is_in(RUN) => Unit::Run,
        _ => Unit::Block,
    }
}

/// Adds those that are precise enough to the other candidates. They come first if the precision allows
/// f16, and the product is large enough.
pub(super) fn among(
    others: Vec<Candidate>,
    matmul: &Matmul,
    abilities: &Abilities,
) -> Vec<Candidate> {
    let allows_half =
        matmul.precision != MatmulPrecision::Highest || matmul.rhs.start.dtype == DType::F16;
    let is_half = abilities.half_matrices.is_some() && allows_half && matmul.has_left_in_words();
    if !is_half && abilities.float_matrices.is_none() {
        return others;
    }
    let unit = unit_of(&matmul.rhs, matmul.depth);
    let mut all: Vec<_> =
        TILINGS.into_iter().map(|(it, fewest)| (Tiling { is_half, ..it }, fewest)).collect();
    // Blocks are held as f32, so the registers take those of a shallow tile alone.
    let is_too_large = |it: &Tiling| unit == Unit::Block && it.depth * it.tile(abilities)[1] > 4096;
    all.retain(|it| it.0.fits(abilities, unit) && !is_too_large(&it.0));
    let suits = |&(tiling, fewest): &(Tiling, usize)| {
        let [rows, columns] = tiling.tile(abilities);
        matmul.lhs.lines > rows / 2
            && matmul.rhs.lines > columns / 2
            && matmul.tiles(rows, columns) >= fewest
    };
    let best = all.iter().find(|it| suits(it)).or(all.last());
    let own = best.into_iter().chain(&all).map(|it| Candidate::Cooperative(it.0));
    match is_half && (matmul.narrowed.is_some() || matmul.suits_matrix_units()) {
        true => own.chain(others).collect(),
        false => others.into_iter().chain(own.take(1)).collect(),
    }
}

pub(super) fn shader(
    matmul: &Matmul,
    mut shader: ShaderBuilder,
    tiling: Tiling,
    abilities: &Abilities,
) -> Result<Shader> {
    let Tiling { subgroups: [down, across], fragments, depth, stages, is_half } = tiling;
    let (side, threads) = (tiling.side(abilities), tiling.threads(abilities));
    declare_matrices(&mut shader, side, if is_half { "f16" } else { "f32" });
    declare_cells(&mut shader, &[("tiles", "Factor")], abilities);
    shader.constant("WORKGROUP_SIZE", threads);
    shader.constant("DOWN", down);
    shader.constant("ACROSS", across);
    shader.constant("ROW_FRAGMENTS", fragments[0]);
    shader.constant("COLUMN_FRAGMENTS", fragments[1]);
    shader.constant("FRAGMENTS", fragments[0] * fragments[1]);
    shader.constant("TILE_DEPTH", depth);
    // The steps along the depth that are written out. With small fragments that would be very many.
    shader.constant("STEPS", if side >= 16 { depth / side } else { 1 });
    shader.constant("STAGES", stages);
    shader.constant("HAS_TAIL", (!matmul.depth.is_multiple_of(depth)).into());
    shader.constant("IS_SCALED", (is_half && matmul.rhs.start.dtype != DType::F16).into());

    let [rows, columns] = tiling.tile(abilities);
    let left = if is_half { Unit::Word } else { unit_of(&matmul.lhs, matmul.depth) };
    let right = unit_of(&matmul.rhs, matmul.depth);
    for (name, matrix, unit, lines) in
        [("lhs", &matmul.lhs, left, rows), ("rhs", &matmul.rhs, right, columns)]
    {
        let (access, mut constants) = (&matrix.start, vec![("TILE", lines)]);
        let (buffer, [unit_lines, steps]) = match (unit, access.dtype.blocks()) {
            (Unit::Word, _) => {
                shader.matrix_place(name, matrix);
                constants.push(("IS_F16", (access.dtype == DType::F16).into()));
                (shader.bind(Bound::Buffer(access.buffer), "vec4<u32>", false), [1, WORD])
            }
            (Unit::Run, Some(format)) => {
                shader.matrix_place(name, matrix);
                // Half a run takes more than half the work, but is better than an idle thread.
                let halves = if lines * depth / RUN >= threads { 2 } else { 1 };
                constants.extend([("HALVES", halves), ("TOP_CODE", format.top_code())]);
                (shader.block_hooks(access), [1, halves * RUN / 2])
            }
            _ => {
                if name == "lhs" {
                    shader.left_hooks(matmul)
                } else {
                    shader.right_hooks(name, matmul, matrix)
                }
                (String::new(), [4, 4])
            }
        };
        let fetches = (lines / unit_lines * depth / steps).div_ceil(threads);
        constants.extend([("UNIT_LINES", unit_lines), ("UNIT_STEPS", steps), ("FETCHES", fetches)]);
        constants
            .into_iter()
            .for_each(|(key, value)| shader.constant(format!("{name}_{key}"), value));
        shader.define(&format!("{name}_units"), unit.fetcher(name, &buffer));
    }
    shader.left_power_hook(matmul);
    shader.finish(Kernel::MATMUL_COOPERATIVE, matmul.tiles(rows, columns))
}
