//! gpt-oss. Every other block has a short window, each head has a sink that takes some of its attention, and the experts have
//! biases and a clamped gate.

use serde_json::{Value, json};

use super::parts::{Config, Heads, Mixer, Recipe, SLIDING, mixture};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Weights},
    nn::Gating,
};

pub(super) struct GptOss;

const DEFAULTS: &str = r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
    "sliding_window": 128, "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}}"#;

impl Recipe for GptOss {
    const MODEL_TYPES: &[&str] = &["gpt_oss"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const GGUF: &[GgufForm] =
        &[GgufForm::new("gpt-oss").names(&GGUF_NAMES).honours(&GGUF_SETTINGS).config(from_gguf)];

    fn complete(config: &mut Value) {
        Config::alias(config, "num_experts", "num_local_experts");
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let heads = Heads {
            sinks: Some(weights.parameter("self_attn.sinks", &[config.heads])?),
            window: config.window_if(config.has_type(
                layer,
                SLIDING,
                layer.is_multiple_of(2),
            )?)?,
            ..Heads::new(config, Some(config.usual_rope()?))
        };
        let attention = heads.projected(config, weights, config.flag("attention_bias")?)?;
        let (mlp, inner) = (weights.at("mlp"), config.size("intermediate_size")?);
        let experts = mixture(config, [&mlp, &mlp.at("router")], inner, Gating::Clamped, true)?;
        Ok(attention.pre_norm(config.block_norms(weights)?, experts))
    }
}

const GGUF_NAMES: [(&str, &str); 3] = [
    ("attn_sinks.weight", "model.layers.#.self_attn.sinks"),
    ("post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("ffn_gate_inp", "model.layers.#.mlp.router"),
];

const GGUF_SETTINGS: [&str; 3] =
    ["expert_count", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"];

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["model_type"] = json!("gpt_oss");
    config["intermediate_size"] = json!(file.size("expert_feed_forward_length")?);
    config["sliding_window"] = json!(file.size("attention.sliding_window")?);
    config["layer_types"] = file.layer_types(2)?;
    // It was trained so, and older files do not say. This also keeps a file without YaRN from getting the default.
    config["rope_scaling"]["truncate"] = json!(file.setting("rope.scaling.yarn_truncate") == true);
    Ok(())
}
