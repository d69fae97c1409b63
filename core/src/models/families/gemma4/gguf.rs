//! How GGUF files store Gemma 4.

use serde_json::{Value, json};

use crate::{
    Result,
    models::{
        GgufForm, GgufModel,
        config::items,
        families::{gemma3::shared_from_gguf, parts::SLIDING},
    },
};

pub const FORM: GgufForm =
    GgufForm::new("gemma4").names(&NAMES).rope_factors().honours(&SETTINGS).config(config);

const NAMES: [(&str, &str); 20] = [
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("ffn_norm", "model.layers.#.pre_feedforward_layernorm"),
    ("post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
    ("inp_gate", "model.layers.#.per_layer_input_gate"),
    ("proj", "model.layers.#.per_layer_projection"),
    ("post_norm", "model.layers.#.post_per_layer_input_norm"),
    ("layer_output_scale.weight", "model.layers.#.layer_scalar"),
    ("post_ffw_norm_1", "model.layers.#.post_feedforward_layernorm_1"),
    ("pre_ffw_norm_2", "model.layers.#.pre_feedforward_layernorm_2"),
    ("post_ffw_norm_2", "model.layers.#.post_feedforward_layernorm_2"),
    ("ffn_gate_inp.scale", "model.layers.#.router.scale"),
    ("ffn_down_exps.scale", "model.layers.#.router.per_expert_scale"),
    ("ffn_gate_inp", "model.layers.#.router.proj"),
    ("ffn_gate_up_exps", "model.layers.#.experts.gate_up_proj"),
    ("ffn_gate_exps", "model.layers.#.experts.gate_proj"),
    ("ffn_up_exps", "model.layers.#.experts.up_proj"),
    ("ffn_down_exps", "model.layers.#.experts.down_proj"),
];

const SETTINGS: [&str; 4] =
    ["attention.head_count_kv", "expert_count", "feed_forward_length", "final_logit_softcapping"];

fn config(file: &GgufModel, config: &mut Value) -> Result<()> {
    shared_from_gguf(file, config)?;
    let shared = file.size("attention.shared_kv_layers").unwrap_or(0);
    let types = items(&config["layer_types"]);
    let own_keys = &types[..types.len().saturating_sub(shared)];
    let key_heads = |layer: Option<usize>| {
        layer.and_then(|it| file.setting("attention.head_count_kv")[it].as_u64())
    };
    let first_full = own_keys.iter().position(|it| it != SLIDING);
    let first_sliding = own_keys.iter().position(|it| it == SLIDING);
    let inner_sizes = items(file.setting("feed_forward_length"));

    config["model_type"] = json!("gemma4_text");
    config["num_kv_shared_layers"] = json!(shared);
    config["global_head_dim"] = config["head_dim"].take();
    config["head_dim"] = json!(file.size("attention.key_length_swa")?);
    config["num_key_value_heads"] =
        key_heads(first_sliding).map_or(config["num_key_value_heads"].clone(), Into::into);
    config["num_global_key_value_heads"] = json!(key_heads(first_full));
    config["attention_k_eq_v"] =
        json!(first_full.is_some_and(|it| !file.has(&format!("blk.{it}.attn_v.weight"))));
    config["use_double_wide_mlp"] = json!(inner_sizes.first() != inner_sizes.last());
    config["hidden_size_per_layer_input"] =
        json!(file.size("embedding_length_per_layer_input").unwrap_or(0));
    config["vocab_size_per_layer_input"] = config["vocab_size"].clone();
    config["enable_moe_block"] = json!(file.size("expert_count").is_ok());
    config["num_experts"] = config["num_local_experts"].take();
    config["top_k_experts"] = config["num_experts_per_tok"].take();
    // The frequencies that stand still have huge divisors. A file without those turns all.
    config["rope_parameters"]["full_attention"]["rope_type"] = json!("default");
    Ok(())
}
