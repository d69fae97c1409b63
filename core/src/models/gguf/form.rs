//! How a family of models is stored in GGUF files.

use serde_json::Value;

use super::GgufModel;
use crate::{
    Result, Tensor,
    models::{multimodal, placement::block_of, store::is_weight_of},
};

/// A layer's name in GGUF, and in transformers' Llama.
const USUAL_NAMES: [(&str, &str); 19] = [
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
    ("ffn_gate_inp", "model.layers.#.mlp.gate"),
    ("ffn_gate_exps", "model.layers.#.mlp.experts.gate_proj"),
    ("ffn_up_exps", "model.layers.#.mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "model.layers.#.mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "model.layers.#.mlp.experts.down_proj"),
];

type ChangeValues = fn(&str) -> Option<fn(f32) -> f32>;
type EditTensor = fn(&GgufModel, String, Tensor) -> Result<Vec<(String, Tensor)>>;

/// How the GGUF files of an [`Architecture`](crate::models::Architecture) turn back into the config
/// and tensors of transformers. A file with a tensor that the model does not use is refused.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GgufForm {
    pub(super) architecture: &'static str,
    names: &'static [(&'static str, &'static str)],
    pub(super) edit_config: fn(&GgufModel, &mut Value) -> Result<()>,
    pub(super) change_values: ChangeValues,
    pub(super) edit_tensor: EditTensor,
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
            change_values: |_| None,
            edit_tensor: |_, name, tensor| Ok(vec![(name, tensor)]),
            honoured: &[],
            has_interleaved_heads: false,
            has_rope_factors: false,
            is_transposed: false,
        }
    }

    /// Layers that Llama lacks or names otherwise: each in GGUF, without `blk.N.`, and in
    /// transformers, with `#` for the number of its block. A pair may name one tensor in place of a layer.
    pub const fn names(self, names: &'static [(&'static str, &'static str)]) -> Self {
        Self { names, ..self }
    }

    /// Edits the config.json that was made with Llama's keys. A key that is `null` is left out.
    pub const fn config(self, edit_config: fn(&GgufModel, &mut Value) -> Result<()>) -> Self {
        Self { edit_config, ..self }
    }

    /// For a tensor, by its name in transformers, the function that turns the file's f32 values into those of transformers.
    pub const fn values(self, change_values: ChangeValues) -> Self {
        Self { change_values, ..self }
    }

    /// Makes the tensors that transformers has of each one of the file, after it has got its name there. They should stay where
    /// they lie, as views and [`Tensor::cat_stored`] do.
    pub const fn tensors(self, edit_tensor: EditTensor) -> Self {
        Self { edit_tensor, ..self }
    }

    /// Settings that [`config`](Self::config) takes care of, such as `logit_scale` or `expert_count`.
    /// A file that sets a scale, a cap or experts is refused otherwise. So is one that rotates a part of each head
    /// (`rope.dimension_count`), or has a size for each block (`feed_forward_length`, `attention.head_count_kv`).
    pub const fn honours(self, honoured: &'static [&'static str]) -> Self {
        Self { honoured, ..self }
    }

    /// In `attn_q` and `attn_k`, the two rows that RoPE turns together are neighbours.
    pub const fn interleaved_heads(self) -> Self {
        Self { has_interleaved_heads: true, ..self }
    }

    /// A tensor `rope_freqs.weight` may hold a divisor for each of RoPE's frequencies, or two such tensors those of LongRoPE.
    pub const fn rope_factors(self) -> Self {
        Self { has_rope_factors: true, ..self }
    }

    /// transformers has the matrices of its blocks as [inputs, outputs].
    pub const fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// The reverse of [`rename`](Self::rename), for a tensor of a layer.
    pub(super) fn name_in_file(&self, tensor: &str) -> Option<String> {
        let (layer, part) = tensor.rsplit_once('.')?;
        let layer = format!("{}.weight", layer.replacen(multimodal::BODY, "model.", 1));
        let block = block_of(&layer).map(|it| it.to_string());
        let mut names = self.names.iter().chain(&USUAL_NAMES).map(|it| it.0);
        let own = names.find(|it| {
            self.rename(it, block.as_deref()).is_some_and(|it| is_weight_of(&layer, &it))
        })?;
        Some(format!("{}{own}.{part}", block.map_or(String::new(), |it| format!("blk.{it}."))))
    }

    /// The name in transformers of a layer or a tensor, in a block or outside them.
    pub(super) fn rename(&self, layer: &str, block: Option<&str>) -> Option<String> {
        let (_, pattern) = self.names.iter().chain(&USUAL_NAMES).find(|it| it.0 == layer)?;
        let is_placed = pattern.contains('#') == block.is_some();
        is_placed.then(|| pattern.replace('#', block.unwrap_or_default()))
    }
}
