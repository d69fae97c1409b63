//! Llama, and its closest relatives: Mistral adds a sliding window, Qwen2 biases, and Qwen3 a norm on each
//! head's queries and keys.

use serde_json::{Value, json};

use super::parts::{Config, Heads, Mixer, Recipe, SLIDING, gated};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Weights},
};

pub(super) struct Llama;

impl Recipe for Llama {
    const MODEL_TYPES: &[&str] = &["llama", "mistral", "ministral", "qwen2", "qwen3"];
    const WINDOWED_TYPES: &[&str] = &["mistral", "ministral", "qwen2", "qwen3"];
    const GGUF: &[GgufForm] = &[
        GgufForm::new("llama")
            .interleaved_heads()
            .rope_factors()
            .honours(&["expert_count"])
            .config(from_gguf),
        GgufForm::new("qwen2"),
        GgufForm::new("qwen3"),
    ];

    fn complete(config: &mut Value) {
        let defaults = match config["model_type"].as_str() {
            Some("mistral" | "ministral") => {
                r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}"#
            }
            Some("qwen2" | "qwen3") => {
                r#"{"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}"#
            }
            _ => "{}",
        };
        Config::fill(config, defaults);
        if config["model_type"] == "qwen3" && config["head_dim"].is_null() {
            config["head_dim"] = json!(128);
        }
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let (is_llama, is_qwen2, is_qwen3) =
            (config.is("llama"), config.is("qwen2"), config.is("qwen3"));
        let first_sliding = if is_qwen2 || is_qwen3 {
            config.get::<Option<usize>>("max_window_layers")?.unwrap_or(28)
        } else {
            0
        };
        let may_slide =
            if is_qwen2 || is_qwen3 { config.flag("use_sliding_window")? } else { !is_llama };
        let attention = weights.at("self_attn");
        let heads = Heads {
            norms: is_qwen3.then(|| config.head_norms(&attention)).transpose()?,
            window: config
                .window_if(config.has_type(layer, SLIDING, layer >= first_sliding)? && may_slide)?,
            ..Heads::new(config, Some(config.usual_rope()?))
        };
        let has_bias = config.flag("attention_bias")? && (is_llama || is_qwen3);
        let inputs = heads.inputs(config, &attention, has_bias || is_qwen2)?;
        let output = heads.output(config, &attention.at("o_proj"), has_bias)?;

        let has_bias = config.flag("mlp_bias")? && is_llama;
        let feed_forward =
            gated(config, &weights.at("mlp"), config.size("intermediate_size")?, has_bias)?;
        Ok(heads.between(inputs, output).pre_norm(config.block_norms(weights)?, feed_forward))
    }
}

/// Mixtral is stored as a Llama with experts.
fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["sliding_window"] = json!(file.size("attention.sliding_window").ok());
    if file.size("expert_count").is_ok() {
        config["model_type"] = json!("mixtral");
    }
    Ok(())
}
