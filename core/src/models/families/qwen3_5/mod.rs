//! Qwen3.5. Three blocks with the gated delta rule come before each that attends, and that attention has a gate too. A model
//! with experts has one more that all tokens share.

mod delta;
mod gguf;

use serde_json::Value;

use super::parts::{Config, Ends, Heads, Mixer, Recipe, Step, gated, mixture, step};
use crate::{
    Result,
    models::{GgufForm, Rope, Weights},
    nn::{Gating, Layer, RmsNorm},
};

pub(super) struct Qwen35;

const LINEAR: &str = "linear_attention";
const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts_per_tok": 8}"#;

impl Recipe for Qwen35 {
    const MODEL_TYPES: &[&str] = &["qwen3_5_text", "qwen3_5_moe_text"];
    const GGUF: &[GgufForm] = &[gguf::form("qwen35"), gguf::form("qwen35moe")];

    fn complete(config: &mut Value) {
        Config::alias(config, "num_experts", "num_local_experts");
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let mixer = match config.has_type(
            layer,
            LINEAR,
            config.is_within(layer, "full_attention_interval")?,
        )? {
            true => delta::load(config, &weights.at("linear_attn"))?,
            false => gated_attention(config, &weights.at("self_attn"))?,
        };
        let feed_forward = match config.is("qwen3_5_moe_text") {
            true => experts(config, &weights.at("mlp"))?,
            false => gated(config, &weights.at("mlp"), config.size("intermediate_size")?, false)?,
        };
        Ok(mixer.pre_norm(config.block_norms(weights)?.map(RmsNorm::around_one), feed_forward))
    }

    fn ends(config: &Config, weights: &Weights<'_>) -> Result<Ends> {
        Ends::load(config, weights, config.norm(&weights.body("model"), "norm")?.around_one())
    }
}

/// `q_proj` gives each head its query and then its gate. For text, the three axes of its RoPE are one.
fn gated_attention(config: &Config, weights: &Weights<'_>) -> Result<Mixer> {
    let heads = Heads {
        norms: Some(config.head_norms(weights)?.map(RmsNorm::around_one)),
        ..Heads::new(config, Some(Rope::extended(&config.rope, config.head_size, config.context)?))
    };
    let has_bias = config.flag("attention_bias")?;
    let [query, key, value] = Heads { count: 2 * heads.count, ..Heads::new(config, None) }
        .inputs(config, weights, has_bias)?;
    let output = heads.output(config, &weights.at("o_proj"), has_bias)?;
    Ok(heads.mixer(move |heads, x, pass| {
        let pairs = query.forward(x)?.unflatten(-1, (-1, 2, heads.size))?;
        let all = [
            pairs.select(-2, 0)?,
            heads.apart(&key.forward(x)?)?,
            heads.apart(&value.forward(x)?)?,
        ];
        output.forward(
            &heads.attend(all, pass)?.mul(pairs.select(-2, 1)?.sigmoid()?.flatten(-2, -1)?)?,
        )
    }))
}

fn experts(config: &Config, weights: &Weights<'_>) -> Result<Step> {
    let (inner, gating) = (config.size("moe_intermediate_size")?, Gating::Plain(config.activation));
    let routed = mixture(config, [weights, &weights.at("gate")], inner, gating, true)?;
    let shared = gated(
        config,
        &weights.at("shared_expert"),
        config.size("shared_expert_intermediate_size")?,
        false,
    )?;
    let gate = weights.at("shared_expert_gate").linear(config.width, 1, false)?;
    Ok(step(move |x, pass| {
        routed(x, pass)?.add(shared(x, pass)?.mul(gate.forward(x)?.sigmoid()?)?)
    }))
}
