//! Lists the kernels for a matrix product, and launches those that work in tiles.

use coracle_shaders::Kernel;

use super::{Abilities, Candidate, Shader, ShaderBuilder, convolution, matvec};
use crate::{
    KernelStyle, Result,
    base::Lane,
    executor::gpu::hooks::stride_word,
    ir::program::{Epilogue, Matmul},
};

pub(super) fn candidates(matmul: &Matmul, abilities: &Abilities) -> Vec<Candidate> {
    if matmul.lhs.start.dtype.is_computed_f64() {
        return vec![Candidate::Plain];
    }
    let (rows, columns) = (matmul.lhs.lines, matmul.rhs.lines);
    let general = match abilities.style {
        _ if matmul.is_matvec => matvec::candidates(matmul, abilities),
        KernelStyle::Software => {
            // Lavapipe can take seconds to compile the larger side, which little work never repays.
            let is_worth_compiling = cfg!(target_arch = "wasm32")
                || matmul.batches * rows * columns * matmul.depth >= 1 << 25;
            let is_filled = rows.min(columns) >= 16 && rows.max(columns) >= 128;
            let side = if is_filled && is_worth_compiling { 16 } else { 8 };
            [side, 8, 16].map(Candidate::Registers).into()
        }
        KernelStyle::Hardware => {
            // The largest tile of which there are enough to fill a large GPU.
            let suits = |&(tile, fewest): &(usize, usize)| {
                rows.min(columns) > tile / 2 && matmul.tiles(tile, tile) >= fewest
            };
            let (tile, _) =
                [(128, 200), (64, 200), (32, 64)].into_iter().find(suits).unwrap_or((16, 0));
            let tiled = [tile, 16, 32, 64, 128].map(Candidate::Tiles).into();
            #[cfg(not(target_arch = "wasm32"))]
            let tiled = super::cooperative::among(tiled, matmul, abilities);
            tiled
        }
    };
    convolution::among(general, matmul, abilities.style)
}

fn with_sizes(matmul: &Matmul) -> ShaderBuilder {
    let mut shader = ShaderBuilder::default();
    shader.param("batches", matmul.batches);
    shader.param("depth", matmul.depth);
    shader.gathering_hooks(matmul);
    shader
}

pub(super) fn joint(
    products: &[(Matmul, Epilogue)],
    candidate: Candidate,
    abilities: &Abilities,
) -> Result<Shader> {
    let products: Vec<_> = products.iter().map(|it| (&it.0, &it.1)).collect();
    matvec::by_teams(&products, with_sizes(products[0].0), candidate, abilities)
}

pub(super) fn shader(
    matmul: &Matmul,
    epilogue: &Epilogue,
    candidate: Candidate,
    abilities: &Abilities,
) -> Result<Shader> {
    let mut shader = with_sizes(matmul);
    let has_whole_quads = matmul.has_whole_quads();
    match candidate {
        _ if matmul.lhs.start.dtype.is_computed_f64() => of_doubles(matmul, epilogue, shader),
        Candidate::Registers(side) => {
            shader.store_hook(epilogue, Lane::F32, false);
            in_registers(matmul, shader, side)
        }
        Candidate::Tiles(tile) => {
            shader.quad_store_hook(epilogue, has_whole_quads);
            in_workgroup_memory(matmul, shader, tile)
        }
        #[cfg(not(target_arch = "wasm32"))]
        Candidate::Cooperative(tiling) => {
            shader.quad_store_hook(epilogue, has_whole_quads);
            super::cooperative::shader(matmul, shader, tiling, abilities)
        }
        Candidate::Direct { rows, quads } => {
            convolution::direct(matmul, epilogue, shader, [rows, quads], abilities.style)
        }
        Candidate::Across => matvec::across(matmul, epilogue, shader),
        _ => matvec::by_teams(&[(matmul, epilogue)], shader, candidate, abilities),
    }
}

fn in_registers(matmul: &Matmul, mut shader: ShaderBuilder, side: usize) -> Result<Shader> {
    const THREADS: usize = 8;
    shader.left_hooks(matmul);
    shader.right_hooks("rhs", matmul, &matmul.rhs);
    shader.constant("WORKGROUP_SIZE", THREADS);
    shader.constant("ROW_BLOCKS", side / 4);
    shader.constant("COLUMN_BLOCKS", side / 4);
    shader.finish(Kernel::MATMUL_THREAD, matmul.tiles(side, THREADS * side))
}

fn in_workgroup_memory(matmul: &Matmul, mut shader: ShaderBuilder, tile: usize) -> Result<Shader> {
    let side = (tile / 4).min(16);
    let blocks = tile / 4 / side;
    shader.left_hooks(matmul);
    shader.right_hooks("rhs", matmul, &matmul.rhs);
    shader.left_power_hook(matmul);
    shader.constant("SIDE", side);
    shader.constant("BLOCKS", blocks);
    shader.constant("SLICES", 256 / (side * side));
    shader.constant("SLICE_DEPTH", 2 * side / blocks);
    shader.finish(Kernel::MATMUL_WORKGROUP, matmul.tiles(tile, tile))
}

fn of_doubles(matmul: &Matmul, epilogue: &Epilogue, mut shader: ShaderBuilder) -> Result<Shader> {
    const TILE: usize = 64;
    shader.store_hook(epilogue, Lane::F64, false);
    shader.define_doubles();
    for (side, lines, matrix) in [("left", "rows", &matmul.lhs), ("right", "columns", &matmul.rhs)]
    {
        shader.param(lines, matrix.lines);
        shader.param(format!("{side}_line"), stride_word(matrix.line_stride));
        shader.param(format!("{side}_step"), stride_word(matrix.depth_stride));
        shader.address_hook(&format!("{side}_start"), &matrix.start.view);
        shader.element_hook(&format!("load_{side}"), &matrix.start);
    }
    shader.finish(Kernel::MATMUL_F64, matmul.tiles(TILE, TILE))
}
