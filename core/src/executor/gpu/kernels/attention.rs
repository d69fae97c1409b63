//! Launches the attention kernels.

use coracle_shaders::Kernel;

use super::{Abilities, Candidate, Shader, ShaderBuilder, teams::Teams, workgroup_size};
use crate::{
    KernelStyle, Result,
    executor::gpu::hooks::stride_word,
    ir::program::{Attention, AttentionMerge, Epilogue},
};

pub(super) fn candidates(attention: &Attention, abilities: &Abilities) -> Vec<Candidate> {
    if abilities.style == KernelStyle::Software {
        // As many as leave no thread idle, in a shader that still compiles quickly.
        let most = (512 / attention.head_size).min(attention.tokens * attention.heads_per_key / 16);
        let queries = [8, 4].into_iter().find(|&it| it <= most).unwrap_or(1);
        return vec![Candidate::Registers(queries), Candidate::Registers(1)];
    }
    let mut all = vec![Candidate::Teams(256)];
    // A tile holds 32 queries, and over 5 KiB of weights and maxima.
    let fits = 32 * 4 * attention.head_size + 5888 <= abilities.workgroup_bytes;
    if fits && attention.head_size <= 128 && attention.tokens * attention.heads_per_key > 8 {
        let fills = attention.queries() * attention.parts() >= 32 * 128;
        all.insert(usize::from(!fills), Candidate::Tiles(32));
    }
    #[cfg(not(target_arch = "wasm32"))]
    all.splice(..0, super::attention_cooperative::candidates(attention, abilities));
    all
}

pub(super) fn shader(
    attention: &Attention,
    epilogue: &Epilogue,
    candidate: Candidate,
    abilities: &Abilities,
) -> Result<Shader> {
    let mut shader = ShaderBuilder::default();
    shader.constant("HEAD_QUADS", attention.head_size / 4);
    shader.constant("IN_PARTS", attention.is_in_parts().into());
    shader.param("batches", attention.batches);
    shader.param("tokens", attention.tokens);
    shader.param("keys", attention.keys);
    shader.param("key_heads", attention.key_heads);
    shader.param("heads_per_key", attention.heads_per_key);
    shader.param("parts", attention.parts());
    shader.param("part_size", attention.part_size);
    shader.param("scale", attention.scale);
    shader.param("position", attention.position);
    shader.param("window", attention.window);
    shader.quad_hooks("load_query", &attention.query, epilogue, !attention.is_in_parts());
    shader.power_hook("query_power", attention.narrowed.zip(attention.query.loads().next()));
    for (name, heads) in [("key", &attention.key), ("value", &attention.value)] {
        shader.param(format!("{name}_stride"), stride_word(heads.stride));
        shader.address_hook(&format!("{name}_address"), &heads.start.view);
        shader.quad_hook(&format!("load_{name}"), &heads.start);
    }

    shader.page_hooks(&attention.extras, attention.page_len);
    shader.extra_hooks(&attention.extras, attention.adjustments, false);

    let (kernel, queries_per_group) = match candidate {
        Candidate::Tiles(queries) => {
            shader.constant("OWN_QUADS", attention.head_size.div_ceil(32));
            shader.param("head_quads", attention.head_size / 4);
            (Kernel::ATTENTION_TILES, queries)
        }
        Candidate::Registers(queries) => {
            shader.constant("WORKGROUP_SIZE", 8);
            shader.constant("QUERIES", queries);
            (Kernel::ATTENTION_THREAD, 8 * queries)
        }
        #[cfg(not(target_arch = "wasm32"))]
        Candidate::Flash { subgroups, keys } => super::attention_cooperative::declare(
            attention,
            &mut shader,
            [subgroups, keys],
            abilities,
        ),
        _ => {
            shader.constant("QUARTER_QUADS", attention.head_size.div_ceil(16));
            shader.constant("SHIFTS", (1024 / attention.head_size).min(16));
            // All the heads that share a key head, as far as registers and workgroup memory allow.
            let room = (abilities.workgroup_bytes - 8576) / (16 * attention.head_size + 2176);
            let sets = attention.heads_per_key.div_ceil(4).min(4).min(room);
            shader.constant("SETS", sets);
            shader.constant("AHEAD", 8 / sets);
            (Kernel::ATTENTION_WORKGROUP, 4 * sets)
        }
    };
    let tiles = (attention.tokens * attention.heads_per_key).div_ceil(queries_per_group);
    shader.finish(kernel, attention.batches * attention.key_heads * attention.parts() * tiles)
}

pub(super) fn merge(
    merge: &AttentionMerge,
    epilogue: &Epilogue,
    style: KernelStyle,
) -> Result<Shader> {
    let size = workgroup_size(style);
    // Few results take as long as one thread's loads, so a team shares those.
    let is_shared = style == KernelStyle::Hardware && merge.parts > 2 && merge.count <= 1 << 15;
    let teams = if is_shared { Teams::new(size, 8, true) } else { Teams::alone(size) };
    let mut shader = ShaderBuilder::default();
    teams.declare(&mut shader, "");
    shader.param("count", merge.count);
    shader.param("parts", merge.parts);
    shader.param("head_size", merge.head_size);
    shader.quad_store_hook(epilogue, true);
    shader.quad_load_hook("load_input", &merge.input, false);
    shader.finish(Kernel::ATTENTION_MERGE, merge.count.div_ceil(4 * teams.per_group()))
}
