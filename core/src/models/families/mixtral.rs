//! Mixtral: Mistral, with a mixture of experts in each block.

use serde_json::Value;

use super::parts::{Config, Heads, Mixer, Recipe, mixture};
use crate::{
    Result,
    models::{GgufForm, Weights},
    nn::Gating,
};

pub(super) struct Mixtral;

const DEFAULTS: &str = r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "num_local_experts": 8, "num_experts_per_tok": 2}"#;

impl Recipe for Mixtral {
    const MODEL_TYPES: &[&str] = &["mixtral"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    /// Its files are Llama's.
    const GGUF: &[GgufForm] = &[];

    fn complete(config: &mut Value) {
        Config::alias(config, "num_experts", "num_local_experts");
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, _: usize) -> Result<Mixer> {
        let heads = Heads {
            window: config.window_if(true)?,
            ..Heads::new(config, Some(config.usual_rope()?))
        };
        let attention = heads.projected(config, weights, false)?;
        let (mlp, inner) =
            (weights.at_either("mlp", "block_sparse_moe"), config.size("intermediate_size")?);
        let experts = mixture(
            config,
            [&mlp, &mlp.at("gate")],
            inner,
            Gating::Plain(config.activation),
            true,
        )?;
        Ok(attention.pre_norm(config.block_norms(weights)?, experts))
    }
}
