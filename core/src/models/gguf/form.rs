//! How a family of models is stored in GGUF files.

use serde_json::Value;

use super::GgufModel;
use crate::Result;

/// A layer's name in GGUF, and in transformers' Llama.
const USUAL_NAMES: [(&str, &str); 14] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "model.layers.#.input_layernorm"),
    ("attn_q", "model.layers.#.self_attn.q_proj"),
    ("attn_k", "model.layers.#.self_attn.k_proj"),
    ("attn_v", "model.layers.#.self_attn.v_proj"),
    ("attn_q_norm", "model.layers.#.self_attn.q_norm"),
    ("attn_k_norm", "model.layers.#.self_attn.k_norm"),
    ("attn_output", "model.layers.#.self_attn.o_proj"),
    ("ffn_norm", "model.layers.#.post_attention_layernorm"),
    ("ffn_gate", "model.layers.#.mlp.gate_proj"),
    ("ffn_up", "model.layers.#.mlp.up_proj"),
    ("ffn_down", "model.layers.#.mlp.down_proj"),
];

/// How the GGUF files of an [`Architecture`](crate::models::Architecture) turn back into the config
/// and tensors of transformers. A file with a tensor that the model does not use is refused.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GgufForm {
    pub(super) architecture: &'static str,
    names: &'static [(&'static str, &'static str)],
    pub(super) edit_config: fn(&GgufModel, &mut Value) -> Result<()>,
    pub(super) honoured: &'static [&'static str],
    pub(super) has_interleaved_heads: bool,
    pub(super) has_rope_factors: bool,
    pub(super) is_transposed: bool,
}

impl GgufForm {
    /// For files with this `general.architecture`, which is also the model type. Their tensors and
    /// settings get the names that transformers' Llama has.
    pub const fn new(architecture: &'static str) -> Self {
        Self {
            architecture,
            names: &[],
            edit_config: |_, _| Ok(()),
            honoured: &[],
            has_interleaved_heads: false,
            has_rope_factors: false,
            is_transposed: false,
        }
    }

    /// Layers that Llama lacks or names otherwise: each in GGUF, without `blk.N.`, and in
    /// transformers, with `#` for the number of its block.
    pub const fn names(self, names: &'static [(&'static str, &'static str)]) -> Self {
        Self { names, ..self }
    }

    /// Edits the config.json that was made with Llama's keys. A key that is `null` is left out.
    pub const fn config(self, edit_config: fn(&GgufModel, &mut Value) -> Result<()>) -> Self {
        Self { edit_config, ..self }
    }

    /// Settings that [`config`](Self::config) takes care of, such as `logit_scale` or `expert_count`.
    /// A file that sets a scale, a cap or experts is refused otherwise.
    pub const fn honours(self, honoured: &'static [&'static str]) -> Self {
        Self { honoured, ..self }
    }

    /// In `attn_q` and `attn_k`, the two rows that RoPE turns together are neighbours.
    pub const fn interleaved_heads(self) -> Self {
        Self { has_interleaved_heads: true, ..self }
    }

    /// A tensor `rope_freqs.weight` may hold a divisor for each of RoPE's frequencies.
    pub const fn rope_factors(self) -> Self {
        Self { has_rope_factors: true, ..self }
    }

    /// transformers has the matrices of its blocks as [inputs, outputs].
    pub const fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// The name in transformers of a layer, in a block or outside them.
    pub(super) fn rename(&self, layer: &str, block: Option<&str>) -> Option<String> {
        let (_, pattern) = self.names.iter().chain(&USUAL_NAMES).find(|it| it.0 == layer)?;
        let is_placed = pattern.contains('#') == block.is_some();
        is_placed.then(|| pattern.replace('#', block.unwrap_or_default()))
    }
}
