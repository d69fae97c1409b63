//! SmolLM3: Llama, in which every fourth block has no RoPE.

use serde_json::Value;

use super::parts::{Config, Heads, Mixer, Recipe, SLIDING, gated};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Weights, config::is_set},
    require,
};

pub(super) struct SmolLm3;

const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
    "no_rope_layer_interval": 4, "tie_word_embeddings": true}"#;

impl Recipe for SmolLm3 {
    const MODEL_TYPES: &[&str] = &["smollm3"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const GGUF: &[GgufForm] = &[GgufForm::new("smollm3").interleaved_heads().config(from_gguf)];

    fn complete(config: &mut Value) {
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        // Despite its name, this list is true where a layer has RoPE.
        let listed = &config.json["no_rope_layers"];
        require!(
            listed.is_null() || !listed[layer].is_null(),
            "config.json",
            "no_rope_layers must have an entry for each layer"
        );
        let has_rope = if listed.is_null() {
            config.is_within(layer, "no_rope_layer_interval")?
        } else {
            is_set(&listed[layer])
        };
        let slides =
            config.has_type(layer, SLIDING, config.flag("use_sliding_window")? && !has_rope)?;
        let heads = Heads {
            window: config.window_if(slides)?,
            ..Heads::new(config, Some(config.usual_rope()?).filter(|_| has_rope))
        };
        let attention = heads.projected(config, weights, config.flag("attention_bias")?)?;
        let feed_forward = gated(
            config,
            &weights.at("mlp"),
            config.size("intermediate_size")?,
            config.flag("mlp_bias")?,
        )?;
        Ok(attention.pre_norm(config.block_norms(weights)?, feed_forward))
    }
}

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["no_rope_layers"] = file.setting("attention.rope_pattern").clone();
    Ok(())
}
