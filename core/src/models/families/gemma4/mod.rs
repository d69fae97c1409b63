//! Gemma 4 is Gemma 3 with more options. Blocks that see all tokens have wider heads, and the last blocks may take the keys of
//! earlier ones. Each block may have experts beside its feed-forward layer, and a small embedding of its own.

mod attention;
mod gguf;

use serde_json::Value;

use super::{
    gemma3,
    parts::{Config, Ends, Mixer, Recipe, Step, gated, step},
};
use crate::{
    Result,
    models::{ExpertSizes, GgufForm, Weights},
    nn::{Gating, Layer, Routing},
};

pub(super) struct Gemma4;

const DEFAULTS: &str = r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
    "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
    "sliding_window": 512, "num_kv_shared_layers": 0, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#;

impl Recipe for Gemma4 {
    const MODEL_TYPES: &[&str] = &["gemma4_text", "gemma4_unified_text"];
    const WINDOWED_TYPES: &[&str] = Self::MODEL_TYPES;
    const HONOURED_KEYS: &[&str] = &["num_kv_shared_layers", "per_layer_config"];
    const GGUF: &[GgufForm] = &[gguf::FORM];

    fn complete(config: &mut Value) {
        if config["model_type"] == "gemma4_unified_text" {
            Config::fill(config, r#"{"max_position_embeddings": 262144, "sliding_window": 1024}"#);
            // Its class has neither, whatever the config says.
            config["hidden_size_per_layer_input"] = 0.into();
            config["enable_moe_block"] = false.into();
        }
        Config::fill(config, DEFAULTS);
        Config::alias(config, "hidden_activation", "hidden_act");
    }

    fn block(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Mixer> {
        let attention = attention::load(config, &weights.at("self_attn"), layer)?;
        let [before_attention, after_attention] = config.block_norms(weights)?;
        let feed_forward = feed_forward(config, weights, layer)?;
        let after = config.norm(weights, "post_feedforward_layernorm")?;
        let own_input =
            input_size(config)?.map(|size| own_input(config, weights, layer, size)).transpose()?;
        let scalar = weights
            .has("layer_scalar")
            .then(|| weights.parameter("layer_scalar", &[1]))
            .transpose()?;
        Ok(attention.within(|attention| {
            step(move |x, pass| {
                let x = x.add(
                    after_attention.forward(&attention(&before_attention.forward(x)?, pass)?)?,
                )?;
                let x = x.add(after.forward(&feed_forward(&x, pass)?)?)?;
                let x = own_input.iter().try_fold(x, |x, input| x.add(input(&x, pass)?))?;
                // It is no weight, and training leaves it.
                scalar.iter().try_fold(x, |x, it| x.mul(it.tensor().detach()))
            })
        }))
    }

    fn ends(config: &Config, weights: &Weights<'_>) -> Result<Ends> {
        let body = weights.body("model");
        let ends = gemma3::ends(config, weights, config.norm(&body, "norm")?)?;
        let Some(size) = input_size(config)? else { return Ok(ends) };
        let (all, width, embed) =
            (config.layers.saturating_mul(size), config.width as f64, ends.embed);
        let table = body
            .at("embed_tokens_per_layer")
            .embedding(config.size("vocab_size_per_layer_input")?, all)?;
        let projection = body.at("per_layer_model_projection").linear(config.width, all, false)?;
        let norm = body.at("per_layer_projection_norm").rms_norm(size, config.eps)?;
        let embed = step(move |tokens, pass| {
            let x = embed(tokens, pass)?;
            let learnt = pass
                .look_up(&table, tokens)?
                .mul((size as f64).sqrt())?
                .unflatten(-1, (-1, size))?;
            let projected = norm
                .forward(&projection.forward(&x)?.div(width.sqrt())?.unflatten(-1, (-1, size))?)?;
            pass.carry(learnt.add(projected)?.div(2f64.sqrt())?);
            Ok(x)
        });
        Ok(Ends { embed, ..ends })
    }
}

/// That of each block's own embedding, if there are any.
fn input_size(config: &Config) -> Result<Option<usize>> {
    Ok(config.get::<Option<usize>>("hidden_size_per_layer_input")?.filter(|&it| it > 0))
}

/// The stream gates the block's own embedding of each token.
fn own_input(config: &Config, weights: &Weights<'_>, layer: usize, size: usize) -> Result<Step> {
    let gate = weights.at("per_layer_input_gate").linear(config.width, size, false)?;
    let projection = weights.at("per_layer_projection").linear(size, config.width, false)?;
    let (norm, activation) =
        (config.norm(weights, "post_per_layer_input_norm")?, config.activation);
    Ok(step(move |x, pass| {
        let gated = activation
            .forward(&gate.forward(x)?)?
            .mul(pass.carried()?.select(2, layer as isize)?)?;
        norm.forward(&projection.forward(&gated)?)
    }))
}

/// It takes the stream as it is, since its parts have their own norms.
fn feed_forward(config: &Config, weights: &Weights<'_>, layer: usize) -> Result<Step> {
    let is_wide = config.flag("use_double_wide_mlp")? && layer >= attention::first_sharing(config)?;
    let inner = config.size("intermediate_size")? * if is_wide { 2 } else { 1 };
    let (before, dense) = (
        config.norm(weights, "pre_feedforward_layernorm")?,
        gated(config, &weights.at("mlp"), inner, false)?,
    );
    let dense = step(move |x, pass| dense(&before.forward(x)?, pass));
    if !config.flag("enable_moe_block")? {
        return Ok(dense);
    }

    let (count, chosen, &Config { width, eps, .. }) =
        (config.size("num_experts")?, config.size("top_k_experts")?, config);
    let router = weights.at("router.proj").router(width, count, false)?;
    let router_scale = weights.parameter("router.scale", &[width])?;
    let expert_scales = weights.parameter("router.per_expert_scale", &[count])?;
    let sizes = ExpertSizes { count, chosen, width, inner: config.size("moe_intermediate_size")? };
    let experts = weights.experts(sizes, Gating::Plain(config.activation))?;
    let after_dense = config.norm(weights, "post_feedforward_layernorm_1")?;
    let before_experts = config.norm(weights, "pre_feedforward_layernorm_2")?;
    let after_experts = config.norm(weights, "post_feedforward_layernorm_2")?;
    Ok(step(move |x, pass| {
        let seen =
            x.rms_norm(width, Some(&router_scale.tensor()), eps)?.div((width as f64).sqrt())?;
        let routing = Routing::softmax_of_top(&router.forward(&seen)?, chosen)?
            .scaled(&expert_scales.tensor())?;
        let sparse =
            after_experts.forward(&pass.mix(&experts, &before_experts.forward(x)?, &routing)?)?;
        after_dense.forward(&dense(x, pass)?)?.add(sparse)
    }))
}
