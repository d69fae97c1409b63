//! LFM2. Most of its blocks mix tokens by a short, gated convolution, and only the others attend.

use serde_json::{Value, json};

use super::parts::{Config, Ends, FULL, Heads, Mixer, Recipe, step};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Remembered, Weights, config::items},
    nn::{Activation, Gated, Layer, ShortConv},
};

pub(super) struct Lfm2;

const DEFAULTS: &str = r#"{"max_position_embeddings": 128000, "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6,
    "tie_word_embeddings": true, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256}"#;

impl Recipe for Lfm2 {
    const MODEL_TYPES: &[&str] = &["lfm2"];
    const GGUF: &[GgufForm] = &[GgufForm::new("lfm2")
        .names(&GGUF_NAMES)
        .honours(&["attention.head_count_kv"])
        .config(from_gguf)];

    fn complete(config: &mut Value) {
        Config::fill(config, DEFAULTS);
        Config::alias(config, "norm_eps", "rms_norm_eps");
        Config::alias(config, "tie_embedding", "tie_word_embeddings");
        Config::alias(config, "block_ff_dim", "intermediate_size");
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let attends = config
            .get::<Option<Vec<usize>>>("full_attn_idxs")?
            .is_none_or(|it| it.contains(&layer));
        let mixer = match config.has_type(layer, "conv", !attends)? {
            true => convolution(config, &weights.at("conv"))?,
            false => attention(config, &weights.at("self_attn"))?,
        };
        let (mlp, inner) = (weights.at("feed_forward"), inner_size(config)?);
        let feed_forward = Gated {
            gate: mlp.at("w1").linear(config.width, inner, false)?,
            up: Some(mlp.at("w3").linear(config.width, inner, false)?),
            down: mlp.at("w2").linear(inner, config.width, false)?,
            activation: Activation::Silu,
        };
        let norms = [config.norm(weights, "operator_norm")?, config.norm(weights, "ffn_norm")?];
        Ok(mixer.pre_norm(norms, step(move |x, _| feed_forward.forward(x))))
    }

    fn ends(config: &Config, weights: &Weights<'_>) -> Result<Ends> {
        Ends::load(config, weights, config.norm(&weights.body("model"), "embedding_norm")?)
    }
}

fn convolution(config: &Config, weights: &Weights<'_>) -> Result<Mixer> {
    let (width, taps, has_bias) =
        (config.width, config.size("conv_L_cache")?, config.flag("conv_bias")?);
    let input = weights.at("in_proj").linear(width, 3 * width, has_bias)?;
    let conv = ShortConv {
        weight: weights.parameter("conv.weight", &[width, 1, taps])?,
        bias: has_bias.then(|| weights.parameter("conv.bias", &[width])).transpose()?,
    };
    let output = weights.at("out_proj").linear(width, width, has_bias)?;
    let forward = step(move |x, pass| {
        let parts = input.forward(x)?.split(width, -1)?;
        let (gate_before, gate_after, values) = (&parts[0], &parts[1], &parts[2]);
        let mixed = pass.recur(&[gate_before.mul(values)?], |inputs, past| {
            let [mixed, past] = conv.forward(&inputs[0], &past[0])?;
            Ok((mixed, vec![past]))
        })?;
        output.forward(&gate_after.mul(mixed)?)
    });
    Ok(Mixer { forward, remembers: Remembered::State(vec![vec![taps - 1, width]]), rope: None })
}

fn attention(config: &Config, weights: &Weights<'_>) -> Result<Mixer> {
    let norm = |name: &str| weights.at(name).rms_norm(config.head_size, config.eps);
    let heads = Heads {
        norms: Some([norm("q_layernorm")?, norm("k_layernorm")?]),
        ..Heads::new(config, Some(config.usual_rope()?))
    };
    let inputs = heads.inputs(config, weights, false)?;
    let output = heads.output(config, &weights.at("out_proj"), false)?;
    Ok(heads.between(inputs, output))
}

fn inner_size(config: &Config) -> Result<usize> {
    let given = config.size("intermediate_size")?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(given);
    }
    let adjusted = (given as u64 * 2 / 3) as usize;
    let Some(factor) = config.get::<Option<f64>>("block_ffn_dim_multiplier")? else {
        return Ok(adjusted);
    };
    let scaled = ((factor * adjusted as f64) as i32).max(1) as usize;
    Ok(scaled.next_multiple_of(config.size("block_multiple_of")?))
}

const GGUF_NAMES: [(&str, &str); 12] = [
    ("token_embd_norm", "model.embedding_norm"),
    ("attn_norm", "model.layers.#.operator_norm"),
    ("attn_q_norm", "model.layers.#.self_attn.q_layernorm"),
    ("attn_k_norm", "model.layers.#.self_attn.k_layernorm"),
    ("attn_output", "model.layers.#.self_attn.out_proj"),
    ("shortconv.in_proj", "model.layers.#.conv.in_proj"),
    ("shortconv.conv", "model.layers.#.conv.conv"),
    ("shortconv.out_proj", "model.layers.#.conv.out_proj"),
    ("ffn_norm", "model.layers.#.ffn_norm"),
    ("ffn_gate", "model.layers.#.feed_forward.w1"),
    ("ffn_up", "model.layers.#.feed_forward.w3"),
    ("ffn_down", "model.layers.#.feed_forward.w2"),
];

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    if let listed @ Value::Array(_) = file.setting("attention.head_count_kv") {
        config["layer_types"] =
            items(listed).iter().map(|it| if it == 0 { "conv" } else { FULL }).collect();
    }
    config["norm_eps"] = config["rms_norm_eps"].take();
    config["conv_L_cache"] = json!(file.size("shortconv.l_cache")?);
    config["block_auto_adjust_ff_dim"] = json!(false);
    config["sliding_window"] = json!(file.size("attention.sliding_window").ok());
    Ok(())
}
