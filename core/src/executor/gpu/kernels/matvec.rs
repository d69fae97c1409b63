//! Launches the kernels for products with few rows.

use std::fmt::Write;

use coracle_shaders::{Dots, Kernel, MatrixLayout};

use super::{Abilities, Candidate, Shader, ShaderBuilder, teams::Teams};
use crate::{
    BlockFormat, KernelStyle, MatmulPrecision, Result,
    base::{Lane, quantised::RUN},
    ir::program::{Epilogue, Matmul, Matrix},
};

/// So many pairs of runs of activations are rounded at a time. They fit in WebGPU's default workgroup memory.
const CHUNK_PAIRS: usize = 64;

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
    let usual = match matmul.has_right_in(RUN) {
        true => Teams(if depth > 1024 { 32 } else { 16 }),
        false => Teams(if depth > 1024 { 128 } else { 32 }),
    };
    let is_packed = abilities.has_packed_dot && matmul.precision == MatmulPrecision::Medium;
    if is_packed && matmul.has_right_in(2 * RUN) {
        // On an H200 it is best if a member has two pairs of runs or more, and a team is no wider than a warp.
        let mut sizes = [[16, 64], [16, 128], [32, 256], [64, 256]];
        sizes.swap(0, [1024, 2048].partition_point(|&it| it < depth));
        let packed = sizes.map(|[team, threads]| PackedDot { team, threads });
        return [&packed[..], &[usual]].concat();
    }
    let by_subgroups = abilities.subgroups.iter().flat_map(|_| [Subgroups(32), Subgroups(128)]);
    [usual, Teams(32), Teams(128)].into_iter().chain(by_subgroups).collect()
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

/// The products differ only in their right operands and their epilogues.
pub(super) fn by_teams(
    products: &[(&Matmul, &Epilogue)],
    mut shader: ShaderBuilder,
    candidate: Candidate,
    style: KernelStyle,
) -> Result<Shader> {
    let first = products[0].0;
    let teams = match candidate {
        Candidate::Teams(size) if is_interleaved(first) => Teams::new(256, size, true),
        Candidate::Teams(size) => Teams::new(size.max(64), size, false),
        Candidate::PackedDot { team, threads } => Teams::new(threads, team, false),
        Candidate::Subgroups(size) => Teams::by_subgroups(size),
        _ => Teams::alone(if style == KernelStyle::Software { 8 } else { 64 }),
    };
    teams.declare(&mut shader, "return mat2x4(subgroupAdd(value[0]), subgroupAdd(value[1]));");
    let (kernel, dots) = match candidate {
        Candidate::PackedDot { .. } if cfg!(feature = "quantised") => {
            shader.constant("CHUNK_PAIRS", CHUNK_PAIRS);
            (Kernel::MATVEC_BYTES, Dots::Bytes)
        }
        _ if first.has_right_in(RUN) => (Kernel::MATVEC, Dots::Runs),
        _ => (Kernel::MATVEC, Dots::Quads),
    };
    for (number, (matmul, epilogue)) in products.iter().enumerate() {
        let has_whole_quads = matmul.rhs.lines.is_multiple_of(4);
        shader.twin_store_hook(&format!("store_quad{number}"), epilogue, has_whole_quads);
    }
    shader.left_hooks(first);
    shader.define("load_left", dots.left().into());
    let tiles = declare_products(products, &mut shader, dots, teams.per_group() * 4);
    shader.finish(kernel, first.batches * first.lhs.lines * tiles)
}

/// Defines `<name>_dots`.
fn declare_right(
    shader: &mut ShaderBuilder,
    name: &str,
    matmul: &Matmul,
    matrix: &Matrix,
    dots: Dots,
) {
    let mut buffer = String::new();
    if let (Some(format), Dots::Runs | Dots::Bytes) = (matrix.start.dtype.blocks(), dots) {
        shader.matrix_place(name, matrix);
        shader.constant(format!("{name}_TOP_CODE"), format.top_code());
        shader.constant(format!("{name}_SCALES"), if format == BlockFormat::Q6K { 2 } else { 1 });
        buffer = shader.block_hooks(&matrix.start);
    } else {
        shader.right_hooks(name, matmul, matrix);
    }
    shader.define(&format!("{name}_dots"), dots.right(name, &buffer));
}

/// Defines the hooks of `parts/columns.wgsl`. Returns how many tiles of `width` columns the products have in all.
fn declare_products(
    products: &[(&Matmul, &Epilogue)],
    shader: &mut ShaderBuilder,
    dots: Dots,
    width: usize,
) -> usize {
    let (mut bodies, mut tiles) = ([const { String::new() }; 5], 0);
    for (number, (matmul, _)) in products.iter().enumerate() {
        let (rhs, twin) = (format!("rhs{number}"), format!("twin{number}"));
        declare_right(shader, &rhs, matmul, &matmul.rhs, dots);
        let [twin_start, twin_dots] = match matmul.twin.clone() {
            Some(start) => {
                declare_right(shader, &twin, matmul, &Matrix { start, ..matmul.rhs }, dots);
                [
                    format!("{twin}_starts(batch, column)"),
                    format!("{twin}_dots(starts[1], column, k, left)"),
                ]
            }
            None => ["vec4(0u)".into(), "vec4(0.0)".into()],
        };
        let first_tile = shader.unnamed_param(tiles);
        tiles += matmul.rhs.lines.div_ceil(width);
        let own = [
            format!("product = {number}u; return tile - {first_tile};"),
            format!("return params.{rhs}_lines;"),
            format!("return array({rhs}_starts(batch, column), {twin_start});"),
            format!("return Partial({rhs}_dots(starts[0], column, k, left), {twin_dots});"),
            format!("store_quad{number}(first, count, totals[0], totals[1]); return;"),
        ];
        let is_chosen = format!("tile < {}", shader.unnamed_param(tiles));
        let is_current = format!("product == {number}u");
        for (hook, (body, own)) in bodies.iter_mut().zip(own).enumerate() {
            let condition = if hook == 0 { &is_chosen } else { &is_current };
            let _ = match number + 1 == products.len() {
                true => writeln!(body, "    {own}"),
                false => writeln!(body, "    if {condition} {{ {own} }}"),
            };
        }
    }
    let [choose, columns, starts, dots, store] = bodies;
    let text = format!(
        "var<private> product: u32;
fn choose_product(tile: u32) -> u32 {{\n{choose}}}
fn columns() -> u32 {{\n{columns}}}
fn right_starts(batch: u32, column: u32) -> array<vec4<u32>, 2> {{\n{starts}}}
fn dots(starts: array<vec4<u32>, 2>, column: u32, k: u32, left: Left) -> Partial {{\n{dots}}}
fn store_columns(first: u32, count: u32, totals: Partial) {{\n{store}}}"
    );
    shader.define("products", text);
    shader.param("tiles", tiles);
    tiles
}
