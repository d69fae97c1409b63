//! From a config.json to the settings of a GGUF file. Each error is a reason why there can be none.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Metadata, listed};
use crate::{
    DType, Tensor,
    models::{
        LanguageModel, Remembered, Rope, RopeConfig, config::is_set, gguf::config::ROPE_FACTORS,
    },
};

/// Each model type, with its architecture in GGUF and the activation that llama.cpp gives that.
const WRITTEN: [(&str, &str, &[&str]); 9] = [
    ("llama", "llama", SILU),
    ("mistral", "llama", SILU),
    ("qwen2", "qwen2", SILU),
    ("qwen3", "qwen3", SILU),
    ("smollm3", "smollm3", SILU),
    ("granite", "granite", SILU),
    ("phi3", "phi3", SILU),
    ("gemma3_text", "gemma3", GELU),
    ("gpt2", "gpt2", GELU),
];
const SILU: &[&str] = &["silu", "swish"];
const GELU: &[&str] = &["gelu_new", "gelu_pytorch_tanh"];
/// llama.cpp gives every so many layers of Gemma 3 the whole context, and of SmolLM3 no RoPE.
const PERIODS: (usize, usize) = (6, 4);

type Tensors = Vec<(String, Tensor, DType)>;

fn require(holds: bool, what: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("llama.cpp would not follow its {what}")) }
}

/// `config` has its family's defaults filled in.
pub(super) fn of(config: &Value, model: &LanguageModel) -> Result<(Metadata, Tensors), String> {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let &(_, architecture, activations) =
        WRITTEN.iter().find(|it| it.0 == model_type).ok_or_else(|| {
            format!(
                "its model_type is {model_type}, and only {} are written",
                WRITTEN.map(|it| it.0).join(", ")
            )
        })?;
    let activation =
        config[if architecture == "gpt2" { "activation_function" } else { "hidden_act" }].as_str();
    require(activation.is_none_or(|it| activations.contains(&it)), "activation")?;

    let (mut file, sizes) = (Metadata { architecture, all: Map::new() }, model.dimensions);
    file.set("block_count", sizes.layers);
    file.set("context_length", sizes.context);
    if architecture == "gpt2" {
        let is_plain = config["scale_attn_weights"] != false
            && !is_set(&config["scale_attn_by_inverse_layer_idx"]);
        require(is_plain, "scale of attention")?;
        let width = sizes.key_heads * sizes.head_size;
        file.set("embedding_length", width);
        file.set("feed_forward_length", config["n_inner"].as_u64().unwrap_or(4 * width as u64));
        file.set("attention.head_count", sizes.key_heads);
        file.set(
            "attention.layer_norm_epsilon",
            config["layer_norm_epsilon"].as_f64().unwrap_or(1e-5),
        );
        return Ok((file, Vec::new()));
    }
    file.set("embedding_length", config["hidden_size"].clone());
    file.set("feed_forward_length", config["intermediate_size"].clone());
    file.set("attention.head_count", config["num_attention_heads"].clone());
    file.set("attention.head_count_kv", sizes.key_heads);
    file.set("attention.key_length", sizes.head_size);
    file.set("attention.value_length", sizes.head_size);
    file.set("attention.layer_norm_rms_epsilon", config["rms_norm_eps"].as_f64().unwrap_or(1e-6));
    let has_bias = is_set(&config["attention_bias"]) || is_set(&config["mlp_bias"]);
    require(!has_bias || ["llama", "granite", "qwen2"].contains(&architecture), "biases")?;
    windows(&mut file, model)?;
    particulars(&mut file, config, model)?;
    let tensors = rope(&mut file, config, model)?;
    Ok((file, tensors))
}

fn windows(file: &mut Metadata, model: &LanguageModel) -> Result<(), String> {
    let window_of =
        |it: &Remembered| if let Remembered::Keys { window, .. } = it { *window } else { None };
    let windows: Vec<_> = model.architecture.plan.blocks.iter().map(window_of).collect();
    let Some(&window) = windows.iter().flatten().next() else { return Ok(()) };
    if file.architecture == "gemma3" {
        let is_usual =
            (1..).zip(&windows).all(|(number, it)| it.is_none() == (number % PERIODS.0 == 0));
        file.set("attention.sliding_window", window);
        return require(is_usual, "layer_types");
    }
    // llama.cpp has no window there, so the file keeps to the tokens for which that is the same.
    file.set("context_length", window.min(model.context_len()));
    Ok(())
}

fn particulars(file: &mut Metadata, config: &Value, model: &LanguageModel) -> Result<(), String> {
    let number = |key: &str| config[key].as_f64().unwrap_or(1.0);
    match file.architecture {
        "granite" => {
            file.set("attention.scale", number("attention_multiplier"));
            file.set("embedding_scale", number("embedding_multiplier"));
            file.set("residual_scale", number("residual_multiplier"));
            file.set("logit_scale", number("logits_scaling"));
        }
        "gemma3" => {
            let is_27b = model.dimensions.layers == 62;
            let usual = if is_27b {
                number("hidden_size") / number("num_attention_heads")
            } else {
                number("head_dim")
            };
            require(number("query_pre_attn_scalar") == usual, "query_pre_attn_scalar")?;
            config["final_logit_softcapping"]
                .as_f64()
                .into_iter()
                .for_each(|it| file.set("final_logit_softcapping", it));
        }
        "smollm3" => {
            let has_rope = |layer: usize| match &config["no_rope_layers"] {
                Value::Null => {
                    !(layer + 1).is_multiple_of(number("no_rope_layer_interval") as usize)
                }
                listed => is_set(&listed[layer]),
            };
            let mut layers = 0..model.dimensions.layers;
            require(
                layers.all(|it| has_rope(it) != (it + 1).is_multiple_of(PERIODS.1)),
                "no_rope_layers",
            )?;
        }
        "phi3" => file.set("attention.sliding_window", 0),
        _ => {}
    }
    Ok(())
}

fn rope(file: &mut Metadata, config: &Value, model: &LanguageModel) -> Result<Tensors, String> {
    let (head_size, context) = (model.dimensions.head_size, model.context_len());
    let rope_of =
        |own: &RopeConfig| Rope::extended(own, head_size, context).map_err(|it| it.to_string());
    let own = if file.architecture == "gemma3" {
        let of_kind = |slides| {
            crate::models::families::gemma_rope(config, slides).map_err(|it| it.to_string())
        };
        let sliding = of_kind(true)?;
        require(
            rope_of(&sliding)?.divisors(sliding.base()).iter().all(|&it| is_near(it, 1.0)),
            "RoPE",
        )?;
        file.set("rope.freq_base_swa", sliding.base());
        of_kind(false)?
    } else {
        RopeConfig::deserialize(config).map_err(|it| it.to_string())?
    };
    let (rope, base) = (rope_of(&own)?, own.base());
    let divisors = rope.divisors(base);
    file.set("rope.freq_base", base);
    file.set("rope.dimension_count", 2 * divisors.len());

    if let Some((factor, trained)) = own.usual_yarn() {
        file.set("rope.scaling.type", "yarn");
        file.set("rope.scaling.factor", factor);
        file.set("rope.scaling.original_context_length", trained.unwrap_or(context));
        return Ok(Vec::new());
    }
    if let Some((switch, long)) = rope.long() {
        file.set("rope.scaling.original_context_length", switch);
        file.set("rope.scaling.attn_factor", rope.amplitude());
        return Ok(vec![
            listed(ROPE_FACTORS[1], divisors)?,
            listed(ROPE_FACTORS[2], long.divisors(base))?,
        ]);
    }
    require(rope.amplitude() == 1.0, "RoPE")?;
    if !divisors.iter().all(|&it| is_near(it, divisors[0])) {
        require(file.architecture == "llama", "RoPE")?;
        return Ok(vec![listed(ROPE_FACTORS[0], divisors)?]);
    }
    if !is_near(divisors[0], 1.0) {
        file.set("rope.scaling.type", "linear");
        file.set("rope.scaling.factor", divisors[0]);
    }
    Ok(Vec::new())
}

fn is_near(first: f32, second: f32) -> bool {
    (first / second - 1.0).abs() < 1e-5
}
