//! Gemma 3. Five blocks with a sliding window come before each that sees all tokens, and the two kinds have their own RoPE. Each
//! step has a norm before it and after it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::parts::{Config, Ends, FULL, Heads, Mixer, Recipe, SLIDING, gated, step};
use crate::{
    Error, Result,
    models::{GgufForm, GgufModel, Rope, RopeConfig, Weights},
    nn::{Layer, RmsNorm},
};

pub(super) struct Gemma3;

/// The configs of its multimodal checkpoints leave out most sizes.
const DEFAULTS: &str = r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}"#;

impl Recipe for Gemma3 {
    const MODEL_TYPES: &[&str] = &["gemma3_text"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const GGUF: &[GgufForm] = &[GgufForm::new("gemma3")
        .names(&GGUF_NAMES)
        .honours(&["final_logit_softcapping"])
        .config(from_gguf)
        .values(|name| name.ends_with("norm.weight").then_some(|it| it - 1.0))];

    fn complete(config: &mut Value) {
        Config::fill(config, DEFAULTS);
        Config::alias(config, "hidden_activation", "hidden_act");
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let slides =
            config.has_type(layer, SLIDING, config.is_within(layer, "sliding_window_pattern")?)?;
        let heads = Heads {
            norms: Some(config.head_norms(&weights.at("self_attn"))?.map(RmsNorm::around_one)),
            scale: Some(config.get::<f32>("query_pre_attn_scalar")?.sqrt().recip()),
            window: config.window_if(slides)?,
            ..Heads::new(
                config,
                Some(Rope::new(
                    &rope_config(&config.json, slides)?,
                    config.head_size,
                    config.context,
                )?),
            )
        };
        let attention = heads.projected(config, weights, config.flag("attention_bias")?)?;
        let feed_forward =
            gated(config, &weights.at("mlp"), config.size("intermediate_size")?, false)?;

        let norm = |name| config.norm(weights, name).map(RmsNorm::around_one);
        let [before_attention, after_attention] =
            config.block_norms(weights)?.map(RmsNorm::around_one);
        let (before, after) =
            (norm("pre_feedforward_layernorm")?, norm("post_feedforward_layernorm")?);
        Ok(attention.within(|attention| {
            step(move |x, pass| {
                let x = x.add(
                    after_attention.forward(&attention(&before_attention.forward(x)?, pass)?)?,
                )?;
                x.add(after.forward(&feed_forward(&before.forward(&x)?, pass)?)?)
            })
        }))
    }

    fn ends(config: &Config, weights: &Weights<'_>) -> Result<Ends> {
        ends(config, weights, config.norm(&weights.body("model"), "norm")?.around_one())
    }
}

pub(super) fn ends(config: &Config, weights: &Weights<'_>, norm: RmsNorm) -> Result<Ends> {
    let ends = Ends::load(config, weights, norm)?.scaled((config.width as f64).sqrt());
    Ok(Ends { cap: config.get("final_logit_softcapping")?, ..ends })
}

/// That of one type of layer. An older config has two bases, and a scaling for the layers that see all.
pub fn rope_config(config: &Value, slides: bool) -> Result<RopeConfig> {
    let (kind, base) =
        if slides { (SLIDING, "rope_local_base_freq") } else { (FULL, "rope_theta") };
    let mut parameters = config["rope_parameters"][kind].as_object().cloned().unwrap_or_default();
    parameters.extend(
        config["rope_scaling"].as_object().filter(|_| !slides).cloned().unwrap_or_default(),
    );
    let own = json!({ "rope_theta": config[base], "rope_parameters": parameters });
    RopeConfig::deserialize(&own)
        .map_err(|error| Error::invalid("config.json", format!("the RoPE of {kind}: {error}")))
}

const GGUF_NAMES: [(&str, &str); 3] = [
    ("post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("ffn_norm", "model.layers.#.pre_feedforward_layernorm"),
    ("post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
];

/// The files do not have the scale of attention. llama.cpp knows the one model with another by this number of blocks.
const BLOCKS_OF_27B: usize = 62;

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["model_type"] = json!("gemma3_text");
    config["query_pre_attn_scalar"] = match file.size("block_count")? {
        BLOCKS_OF_27B => json!(file.size("embedding_length")? / file.size("attention.head_count")?),
        _ => config["head_dim"].clone(),
    };
    shared_from_gguf(file, config)
}

pub(super) fn shared_from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    config["sliding_window"] = json!(file.size("attention.sliding_window").ok());
    config["layer_types"] =
        file.layer_types(if config["sliding_window"].is_null() { 1 } else { 6 })?;
    config["rope_local_base_freq"] = file.setting("rope.freq_base_swa").clone();
    config["final_logit_softcapping"] =
        json!(file.setting("final_logit_softcapping").as_f64().filter(|&it| it != 0.0));
    Ok(())
}
