//! Qwen3 with a mixture of many small experts in some or all of its blocks.

use serde_json::{Value, json};

use super::parts::{Config, Heads, Mixer, Recipe, gated, mixture};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Weights},
    nn::Gating,
};

pub(super) struct Qwen3Moe;

const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096,
    "num_local_experts": 128, "num_experts_per_tok": 8, "decoder_sparse_step": 1}"#;

impl Recipe for Qwen3Moe {
    const MODEL_TYPES: &[&str] = &["qwen3_moe"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const GGUF: &[GgufForm] =
        &[GgufForm::new("qwen3moe").honours(&["expert_count"]).config(from_gguf)];

    fn complete(config: &mut Value) {
        Config::alias(config, "num_experts", "num_local_experts");
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let heads = Heads {
            norms: Some(config.head_norms(&weights.at("self_attn"))?),
            window: config.window_if(config.flag("use_sliding_window")?)?,
            ..Heads::new(config, Some(config.usual_rope()?))
        };
        let attention = heads.projected(config, weights, config.flag("attention_bias")?)?;

        let (mlp, dense_layers) =
            (weights.at("mlp"), config.get::<Option<Vec<usize>>>("mlp_only_layers")?);
        let is_dense = dense_layers.is_some_and(|it| it.contains(&layer))
            || config.json["num_local_experts"] == 0
            || config.is_within(layer, "decoder_sparse_step")?;
        let feed_forward = if is_dense {
            gated(config, &mlp, config.size("intermediate_size")?, false)?
        } else {
            let (inner, is_normalised) =
                (config.size("moe_intermediate_size")?, config.flag("norm_topk_prob")?);
            mixture(
                config,
                [&mlp, &mlp.at("gate")],
                inner,
                Gating::Plain(config.activation),
                is_normalised,
            )?
        };
        Ok(attention.pre_norm(config.block_norms(weights)?, feed_forward))
    }
}

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["model_type"] = json!("qwen3_moe");
    config["norm_topk_prob"] = json!(file.setting("expert_weights_norm") != false);
    Ok(())
}
