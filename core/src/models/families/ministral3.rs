//! Ministral 3: Mistral with YaRN, and queries that grow far into a sequence.

use serde_json::{Value, json};

use super::parts::{Config, Heads, Mixer, Recipe, gated};
use crate::{
    Error, Result,
    models::{GgufForm, GgufModel, Weights},
};

pub(super) struct Ministral3;

const DEFAULTS: &str = r#"{"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
    "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}}"#;

impl Recipe for Ministral3 {
    const MODEL_TYPES: &[&str] = &["ministral3"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const GGUF: &[GgufForm] =
        &[GgufForm::new("mistral3").interleaved_heads().honours(&GGUF_SETTINGS).config(from_gguf)];

    fn complete(config: &mut Value) {
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, _: usize) -> Result<Mixer> {
        let lacking = || {
            Error::invalid(
                "config.json",
                "its rope_parameters need llama_4_scaling_beta and original_max_position_embeddings",
            )
        };
        let heads = Heads {
            growth: Some(config.rope.query_growth().ok_or_else(lacking)?),
            window: config.window_if(true)?,
            ..Heads::new(config, Some(config.usual_rope()?))
        };
        let attention = heads.projected(config, weights, false)?;
        let feed_forward =
            gated(config, &weights.at("mlp"), config.size("intermediate_size")?, false)?;
        Ok(attention.pre_norm(config.block_norms(weights)?, feed_forward))
    }
}

const GGUF_SETTINGS: [&str; 3] = [
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_log_multiplier",
];

/// Mistral Small 3 is stored alike, and computes as Llama does.
fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    let growth = file.setting("attention.temperature_scale").as_f64().filter(|&it| it != 0.0);
    config["model_type"] = json!(if growth.is_some() { "ministral3" } else { "llama" });
    if let Some(growth) = growth {
        config["rope_scaling"]["llama_4_scaling_beta"] = json!(growth);
    }
    Ok(())
}
