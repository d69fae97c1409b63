//! Launches `attention_cooperative.wgsl`, which no browser can run.

use coracle_shaders::Kernel;

use super::{
    Abilities, Candidate, ShaderBuilder,
    cooperative::{declare_cells, declare_matrices},
};
use crate::{DType, executor::gpu::shader::Bound, ir::program::Attention};

/// The subgroups of a workgroup and the keys of a tile, the best first.
const TILINGS: [[usize; 2]; 4] = [[4, 32], [8, 32], [4, 64], [4, 16]];
/// The most elements in a tile of keys. The threads hold the next one in registers.
const MAX_TILE: usize = 4096;

/// What the kernel's arrays take, with the queries in registers and with them in workgroup memory.
fn workgroup_bytes(
    head_size: usize,
    [subgroups, keys]: [usize; 2],
    abilities: &Abilities,
) -> [usize; 2] {
    let rows = subgroups * abilities.half_matrices.unwrap_or_default();
    let (tiles, queries) =
        (2 * (keys * (head_size + 8) + head_size * (keys + 8)), 2 * rows * (head_size + 8));
    let rest = rows * (4 * (keys + 4) + 2 * (keys + 8)) + 8 * subgroups * abilities.lanes() + 16;
    [tiles.max(queries) + rest, tiles + queries + rest]
}

/// Those that the device has the threads and the memory for.
pub(super) fn candidates(attention: &Attention, abilities: &Abilities) -> Vec<Candidate> {
    let (Some(side), Some(_)) = (abilities.half_matrices, attention.narrowed) else {
        return Vec::new();
    };
    let size = attention.head_size;
    let fits = |&tiling @ [subgroups, keys]: &[usize; 2]| {
        workgroup_bytes(size, tiling, abilities)[0] <= abilities.workgroup_bytes
            && (subgroups * abilities.lanes() <= abilities.workgroup_threads)
            && ((1..=keys / 4).contains(&(abilities.lanes() / side)) && keys * size <= MAX_TILE)
    };
    TILINGS
        .into_iter()
        .filter(fits)
        .map(|[subgroups, keys]| Candidate::Flash { subgroups, keys })
        .collect()
}

/// Returns the kernel, and how many queries a workgroup owns.
pub(super) fn declare(
    attention: &Attention,
    shader: &mut ShaderBuilder,
    [subgroups, keys]: [usize; 2],
    abilities: &Abilities,
) -> (Kernel, usize) {
    let side = abilities.half_matrices.expect("it is listed for a device that has them");
    let (threads, quads) = (subgroups * abilities.lanes(), attention.head_size / 4);
    let dtype = attention.key.start.dtype;
    declare_matrices(shader, side, "f16");
    declare_cells(shader, &[("tiles", "f16"), ("scores", "f32"), ("weights", "f16")], abilities);
    shader.constant("WORKGROUP_SIZE", threads);
    shader.constant("SUBGROUPS", subgroups);
    shader.constant("HEAD_FRAGMENTS", attention.head_size / side);
    shader.constant("KEY_FRAGMENTS", keys / side);
    shader.constant("KEY_FETCHES", (keys * quads).div_ceil(threads));
    shader.constant("VALUE_FETCHES", (keys / 4 * quads).div_ceil(threads));
    shader.constant("QUERY_FETCHES", (subgroups * side * quads).div_ceil(threads));
    shader.constant("OWN_QUADS", keys / 4 / (abilities.lanes() / side));
    // AMD's compiler gives each element of a held f16 fragment a register, and has no room for large heads.
    let [_, with_queries] = workgroup_bytes(attention.head_size, [subgroups, keys], abilities);
    let holds_queries = attention.head_size <= 64 || with_queries > abilities.workgroup_bytes;
    shader.constant("HOLDS_QUERIES", holds_queries.into());
    shader.constant(
        "IS_ADJUSTED",
        (attention.extras.mask.is_some() || attention.adjustments.cap.is_some()).into(),
    );
    shader.constant("IS_SCALED", (dtype != DType::F16).into());

    let stored = if dtype == DType::F32 { "vec4<u32>" } else { "vec2<u32>" };
    let [keys, values] = [&attention.key, &attention.value]
        .map(|it| shader.bind(Bound::Buffer(it.start.buffer), stored, false));
    let factors =
        if dtype == DType::F16 { "bitcast<vec4<f16>>(quad)" } else { "vec4<f16>(scaled)" };
    let text = format!(
        "alias StoredQuad = {stored};
fn fetch_key(address: u32) -> StoredQuad {{ return {keys}[address >> 2u]; }}
fn fetch_value(address: u32) -> StoredQuad {{ return {values}[address >> 2u]; }}
fn decode_stored(quad: StoredQuad) -> vec4<f32> {{ return decode_quad_{dtype}(quad); }}
fn as_factors(quad: StoredQuad, scaled: vec4<f32>) -> vec4<f16> {{ return {factors}; }}"
    );
    shader.define("stored", text);
    (Kernel::ATTENTION_COOPERATIVE, subgroups * side)
}
