//! Granite: Llama with a factor on its embeddings, its attention, what its blocks add, and its logits. It may have experts.

use serde_json::{Value, json};

use super::parts::{Config, Ends, Heads, Mixer, Recipe, Step, gated, mixture, step};
use crate::{
    Result,
    models::{GgufForm, GgufModel, Weights},
    nn::Gating,
    require,
};

pub(super) struct Granite;

const DEFAULTS: &str = r#"{"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
    "num_local_experts": 8, "num_experts_per_tok": 2}"#;

impl Recipe for Granite {
    const MODEL_TYPES: &[&str] = &["granite", "granitemoe"];
    const GGUF: &[GgufForm] = &[gguf_form("granite"), gguf_form("granitemoe")];

    fn complete(config: &mut Value) {
        Config::fill(config, DEFAULTS);
    }

    fn block(config: &Config, weights: &Weights<'_>, _: usize) -> Result<Mixer> {
        let scale = Some(config.get("attention_multiplier")?);
        let heads = Heads { scale, ..Heads::new(config, Some(config.usual_rope()?)) };
        let attention = heads.projected(config, weights, config.flag("attention_bias")?)?;

        let (sparse, inner) = (weights.at("block_sparse_moe"), config.size("intermediate_size")?);
        let feed_forward = if config.is("granitemoe") {
            let router = sparse.at_either("router", "router.layer");
            mixture(config, [&sparse, &router], inner, Gating::Plain(config.activation), true)?
        } else {
            gated(config, &weights.at("mlp"), inner, config.flag("mlp_bias")?)?
        };
        let factor: f64 = config.get("residual_multiplier")?;
        let damped = |plain: Step| step(move |x, pass| plain(x, pass)?.mul(factor));
        Ok(attention.within(damped).pre_norm(config.block_norms(weights)?, damped(feed_forward)))
    }

    fn ends(config: &Config, weights: &Weights<'_>) -> Result<Ends> {
        let ends = Ends::load(config, weights, config.norm(&weights.body("model"), "norm")?)?;
        Ok(Ends {
            divisor: Some(config.get("logits_scaling")?),
            ..ends.scaled(config.get("embedding_multiplier")?)
        })
    }
}

const GGUF_NAMES: [(&str, &str); 4] = [
    ("ffn_gate_inp", "model.layers.#.block_sparse_moe.router"),
    ("ffn_gate_exps", "model.layers.#.block_sparse_moe.experts.gate_proj"),
    ("ffn_up_exps", "model.layers.#.block_sparse_moe.experts.up_proj"),
    ("ffn_down_exps", "model.layers.#.block_sparse_moe.experts.down_proj"),
];

const fn gguf_form(architecture: &'static str) -> GgufForm {
    let honoured =
        &["embedding_scale", "attention.scale", "residual_scale", "logit_scale", "expert_count"];
    GgufForm::new(architecture)
        .interleaved_heads()
        .names(&GGUF_NAMES)
        .honours(honoured)
        .config(from_gguf)
}

fn from_gguf(file: &GgufModel, config: &mut Value) -> Result<()> {
    // llama.cpp takes this to mean that there is no RoPE.
    require!(
        file.setting("rope.scaling.finetuned") != false,
        "load",
        "rope.scaling.finetuned = false is not supported in Granite"
    );
    let factor = |key| file.setting(key).as_f64().filter(|&it| it != 0.0);
    config["attention_multiplier"] = json!(
        factor("attention.scale").or(config["head_dim"].as_f64().map(|it| it.sqrt().recip()))
    );
    config["embedding_multiplier"] = json!(factor("embedding_scale"));
    config["residual_multiplier"] = json!(factor("residual_scale"));
    config["logits_scaling"] = json!(factor("logit_scale"));
    Ok(())
}
