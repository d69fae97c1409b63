//! Launches the kernels for the gradient of attention, which no browser has.

use coracle_shaders::Kernel;

use super::{
    Abilities, Candidate, Shader, ShaderBuilder,
    cooperative::{declare_cells, declare_matrices},
};
use crate::{
    Result,
    executor::gpu::shader::Bound,
    ir::program::{AttentionBackward, Epilogue},
};

/// The other rows that either kernel takes at a time.
const TILE: usize = 32;
/// The fragments of rows that a workgroup owns on the matrix units.
const ROW_FRAGMENTS: usize = 4;

pub(super) fn candidates(backward: &AttentionBackward, abilities: &Abilities) -> Vec<Candidate> {
    // With two fragments of rows a subgroup loads half as much, if it has the registers for their sums.
    let subgroups: &[usize] = match backward.pass.head_size {
        _ if !backward.pass.is_narrowed || abilities.half_matrices.is_none() => &[],
        ..=64 => &[2, 4],
        65..=128 => &[4, 2],
        _ => &[4],
    };
    let flash = subgroups.iter().map(|&subgroups| Candidate::Flash { subgroups, keys: TILE });
    flash.chain([Candidate::Tiles(TILE)]).collect()
}

pub(super) fn shader(
    backward: &AttentionBackward,
    epilogue: &Epilogue,
    candidate: Candidate,
    abilities: &Abilities,
) -> Result<Shader> {
    let (AttentionBackward { pass, heads, operands, .. }, mut shader) =
        (backward, ShaderBuilder::default());
    shader.constant("PASS", pass.number);
    shader.constant("HEAD_QUADS", pass.head_size / 4);
    shader.param("heads", *heads);
    shader.param("head_size", pass.head_size);
    shader.param("queries", pass.queries);
    shader.param("query_rows", pass.padded(pass.queries));
    shader.param("tokens", pass.tokens);
    shader.param("keys", pass.keys);
    shader.param("key_rows", pass.padded(pass.keys));
    shader.param("position", pass.position);
    shader.param("window", pass.window);
    // Pass 0 adds nothing up, but the code for that must still compile.
    let [queries, keys, notes, columns] =
        [0, 1, 2, 3].map(|at| operands.get(at).unwrap_or(&operands[0]));
    for (name, operand) in
        [("queries", queries), ("keys", keys), ("notes", notes), ("columns", columns)]
    {
        shader.param(format!("{name}_start"), operand.view.offset);
    }
    shader.quad_store_hook(epilogue, pass.number > 0);
    shader.quad_hook("load_notes", notes);
    shader.extra_hooks(&backward.extras, backward.adjustments, true);
    let [own_rows, _] = pass.result();

    let Candidate::Flash { subgroups, .. } = candidate else {
        shader.constant("OWN_QUADS", pass.head_size.div_ceil(32));
        shader.quad_hook("load_queries", queries);
        shader.quad_hook("load_keys", keys);
        return shader.finish(Kernel::ATTENTION_BACKWARD_TILES, heads * own_rows.div_ceil(TILE));
    };
    let side = abilities.half_matrices.expect("it is listed for a device that has them");
    let own_fragments = ROW_FRAGMENTS / subgroups;
    declare_matrices(&mut shader, side, "f16");
    declare_cells(
        &mut shader,
        &[("scores", "f32"), ("pulls", "f32"), ("shares", "f16")],
        abilities,
    );
    shader.constant("WORKGROUP_SIZE", subgroups * abilities.lanes());
    shader.constant("SUBGROUPS", subgroups);
    shader.constant("OWN_FRAGMENTS", own_fragments);
    shader.constant("TILE_FRAGMENTS", TILE / side);
    shader.constant("PRODUCT_FRAGMENTS", own_fragments * TILE / side);
    shader.constant("HEAD_FRAGMENTS", pass.head_size / side);
    shader.constant("SUM_FRAGMENTS", own_fragments * pass.head_size / side);
    let [own, others] = if pass.number < 2 { [queries, keys] } else { [keys, queries] };
    for (name, operand, matrix, load) in [
        ("own", own, "Left", "coopLoadT"),
        ("other", others, "Right", "coopLoad"),
        ("column", columns, "Right", "coopLoad"),
    ] {
        let cells = shader.bind(
            Bound::Buffer(operand.buffer),
            if abilities.is_metal { "f16" } else { "vec4<f16>" },
            false,
        );
        let text = format!(
            "fn {name}_fragment(address: u32, stride: u32) -> {matrix} {{
    return {load}<{matrix}>(&{cells}[address / (4u / CELLS)], stride / (4u / CELLS));
}}"
        );
        shader.define(name, text);
    }
    shader.finish(
        Kernel::ATTENTION_BACKWARD_COOPERATIVE,
        heads * own_rows.div_ceil(ROW_FRAGMENTS * side),
    )
}
