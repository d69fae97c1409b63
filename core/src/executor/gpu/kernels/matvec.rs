//! Launches the kernels for products with few rows.

use std::fmt::Write;

use coracle_shaders::{COLUMNS_NORM, Dots, Kernel, MatrixLayout};

use super::{Abilities, Candidate, Shader, ShaderBuilder, teams::Teams};
use crate::{
    KernelStyle, MatmulPrecision, Result,
    base::{Lane, SERVES_MODELS, quantised::RUN},
    ir::program::{Epilogue, Matmul, Matrix},
};

/// At least so many pairs of runs of activations are rounded at a time. They fit in WebGPU's default workgroup memory.
const MIN_ROUNDED_PAIRS: usize = 64;

/// The rows that a team multiplies by each weight that it has read. Their sums must fit in registers.
fn rows_at_once(matmul: &Matmul, abilities: &Abilities) -> usize {
    let most = match abilities.style {
        KernelStyle::Software => 1,
        _ if matmul.twin.is_some() || abilities.workgroup_bytes < 32 << 10 => 8,
        _ => 16,
    };
    matmul.lhs.lines.next_power_of_two().min(most)
}

/// The pairs of each row that are rounded at a time: one for each member of a team, or more.
fn chunk_pairs(rows: usize, team: usize) -> usize {
    team.max(MIN_ROUNDED_PAIRS / rows)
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
    let rows = rows_at_once(matmul, abilities);
    let usual = match matmul.has_right_in(RUN) {
        // The sums of each row are joined apart, so a team of many costs more.
        _ if rows > 4 => Teams(16),
        true => Teams(if depth > 1024 { 32 } else { 16 }),
        false => Teams(if depth > 1024 { 128 } else { 32 }),
    };
    let is_packed = abilities.has_packed_dot && matmul.precision == MatmulPrecision::Medium;
    if is_packed && matmul.has_right_in(2 * RUN) {
        // On an H200 it is best if a member has two pairs of runs or more, and a team is no wider than a warp.
        let mut sizes = [[16, 64], [16, 128], [32, 256], [64, 256]];
        sizes.swap(0, [1024, 2048].partition_point(|&it| it < depth));
        if rows > 4 {
            // More teams share the rounding, and fewer leave enough workgroups for a narrow product.
            sizes = [[16, 128], [16, 256], [8, 128], [8, 256]];
            sizes.swap(0, usize::from(matmul.rhs.lines >= 8192));
        }
        let fits = |&[team, threads]: &[usize; 2]| {
            96 * rows * chunk_pairs(rows, team) + 38 * threads <= abilities.workgroup_bytes
        };
        let packed =
            sizes.into_iter().filter(fits).map(|[team, threads]| PackedDot { team, threads });
        return packed.chain([usual]).collect();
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
    abilities: &Abilities,
) -> Result<Shader> {
    let (first, style) = (products[0].0, abilities.style);
    let rows = rows_at_once(first, abilities);
    shader.constant("ROWS", rows);
    let teams = match candidate {
        Candidate::Teams(size) if is_interleaved(first) => Teams::new(256, size, true),
        Candidate::Teams(size) => Teams::new(size.max(64), size, false),
        Candidate::PackedDot { team, threads } => Teams::new(threads, team, false),
        Candidate::Subgroups(size) => Teams::by_subgroups(size),
        _ => Teams::alone(if style == KernelStyle::Software { 8 } else { 64 }),
    };
    teams.declare(&mut shader, "return mat2x4(subgroupAdd(value[0]), subgroupAdd(value[1]));");
    let (kernel, dots) = match candidate {
        Candidate::PackedDot { team, .. } if cfg!(feature = "quantised") => {
            shader.constant("CHUNK_PAIRS", chunk_pairs(rows, team));
            (Kernel::MATVEC_BYTES, Dots::Bytes)
        }
        _ if rows == 1 && first.has_right_in(RUN) => (Kernel::MATVEC, Dots::Runs),
        _ => (Kernel::MATVEC, Dots::Quads),
    };
    for (number, (matmul, epilogue)) in products.iter().enumerate() {
        shader.twin_store_hook(&format!("store_quad{number}"), epilogue, matmul.has_whole_quads());
    }
    shader.left_hooks(first);
    declare_norm(&mut shader, first);
    shader.define("load_left", dots.left().into());
    let tiles = declare_products(products, &mut shader, dots, teams.per_group() * 4);
    shader.finish(kernel, first.batches * first.lhs.lines.div_ceil(rows) * tiles)
}

/// Defines the functions of `parts/columns_norm.wgsl`.
fn declare_norm(shader: &mut ShaderBuilder, matmul: &Matmul) {
    let Some(norm) = matmul.norm.as_ref().filter(|_| SERVES_MODELS) else {
        let text = "fn weighted(quad: vec4<f32>, k: u32) -> vec4<f32> { return quad; }
fn measure_rows(thread: u32, place: Place) {}
fn scale_of(row: u32) -> f32 { return 1.0; }";
        return shader.define("norm", text.into());
    };
    shader.param("epsilon", norm.epsilon);
    shader.param("weight_start", norm.weight.view.offset);
    shader.quad_hook("load_weight", &norm.weight);
    shader.define("norm", COLUMNS_NORM.into());
}

/// Defines `<name>_add`, for the sums of a product (`side` 0) or of its twin.
fn declare_right(
    shader: &mut ShaderBuilder,
    (name, side): (&str, usize),
    matmul: &Matmul,
    matrix: &Matrix,
    dots: Dots,
) {
    let mut buffer = String::new();
    if let (Some(format), Dots::Runs | Dots::Bytes) = (matrix.start.dtype.blocks(), dots) {
        shader.matrix_place(name, matrix);
        shader.constant(format!("{name}_TOP_CODE"), format.top_code());
        shader.constant(format!("{name}_SCALES"), 1 + usize::from(format.has_halves()));
        buffer = shader.block_hooks(&matrix.start);
    } else {
        shader.right_hooks(name, matmul, matrix);
    }
    shader.constant(format!("{name}_SIDE"), side);
    shader.define(&format!("{name}_add"), dots.right(name, &buffer));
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
        // In branches of their own, a product and its twin do not hold each other's activations in registers.
        let is_apart = dots == Dots::Bytes && matmul.twin.is_some() && matmul.lhs.lines > 2;
        let add = |name: &str, side: usize| {
            let guard =
                if is_apart { format!("if column < params.{name}_lines ") } else { String::new() };
            format!("{guard}{{ {name}_add(starts[{side}], column, k, left); }}")
        };
        declare_right(shader, (&rhs, 0), matmul, &matmul.rhs, dots);
        let [twin_start, twin_dots] = match matmul.twin.clone() {
            Some(start) => {
                declare_right(shader, (&twin, 1), matmul, &Matrix { start, ..matmul.rhs }, dots);
                [format!("{twin}_starts(batch, column)"), add(&twin, 1)]
            }
            None => ["vec4(0u)".into(), String::new()],
        };
        let first_tile = shader.unnamed_param(tiles);
        tiles += matmul.rhs.lines.div_ceil(width);
        let own = [
            format!("product = {number}u; return tile - {first_tile};"),
            format!("return params.{rhs}_lines;"),
            format!("return array({rhs}_starts(batch, column), {twin_start});"),
            format!("{} {twin_dots} return;", add(&rhs, 0)),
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
fn add_dots(starts: array<vec4<u32>, 2>, column: u32, k: u32, left: Left) {{\n{dots}}}
fn store_columns(first: u32, count: u32, totals: Partial) {{\n{store}}}"
    );
    shader.define("products", text);
    shader.param("tiles", tiles);
    tiles
}
