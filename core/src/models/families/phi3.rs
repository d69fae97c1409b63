//! Phi-3 and Phi-4: Llama with joined projections, and LongRoPE.

use serde_json::{Value, json};

use super::parts::{Config, Heads, Mixer, Recipe, step};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Rope, Weights},
    nn::{Gated, Layer},
};

pub(super) struct Phi3;

const DEFAULTS: &str = r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}"#;

impl Recipe for Phi3 {
    const MODEL_TYPES: &[&str] = &["phi3"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const GGUF: &[GgufForm] = &[GgufForm::new("phi3")
        .names(&GGUF_NAMES)
        .rope_factors()
        .honours(&["rope.dimension_count"])
        .config(from_gguf)];

    fn complete(config: &mut Value) {
        Config::fill(config, DEFAULTS);
        for path in ["/rope_scaling/type", "/rope_scaling/rope_type", "/rope_parameters/rope_type"]
        {
            // Its first releases had other names for LongRoPE.
            if let Some(kind) = config.pointer_mut(path).filter(|it| **it == "su" || **it == "yarn")
            {
                *kind = json!("longrope");
            }
        }
    }

    fn block(config: &Config, weights: &Weights<'_>, _: usize) -> Result<Mixer> {
        let rope = Rope::extended(&config.rope, config.head_size, config.context)?;
        let heads = Heads { window: config.window_if(true)?, ..Heads::new(config, Some(rope)) };
        let counts = [heads.count, heads.key_count, heads.key_count];
        let joined = weights.at("self_attn.qkv_proj").linear(
            config.width,
            counts.iter().sum::<usize>() * heads.size,
            false,
        )?;
        let output = heads.output(config, &weights.at("self_attn.o_proj"), false)?;
        let attention = heads.mixer(move |heads, x, pass| {
            let parts = heads.apart(&joined.forward(x)?)?.split_with_sizes(&counts, 2)?;
            output.forward(&heads.attend([0, 1, 2].map(|at| parts[at].clone()), pass)?)
        });

        let inner = config.size("intermediate_size")?;
        let feed_forward = Gated {
            gate: weights.at("mlp.gate_up_proj").linear(config.width, 2 * inner, false)?,
            up: None,
            down: weights.at("mlp.down_proj").linear(inner, config.width, false)?,
            activation: config.activation,
        };
        Ok(attention
            .pre_norm(config.block_norms(weights)?, step(move |x, _| feed_forward.forward(x))))
    }
}

const GGUF_NAMES: [(&str, &str); 2] = [
    ("attn_qkv", "model.layers.#.self_attn.qkv_proj"),
    ("ffn_up", "model.layers.#.mlp.gate_up_proj"),
];

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["sliding_window"] = json!(file.size("attention.sliding_window").ok());
    config["original_max_position_embeddings"] =
        json!(file.size("rope.scaling.original_context_length").ok());
    Ok(())
}
