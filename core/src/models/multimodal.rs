//! The language model within a checkpoint that also sees or hears.

use std::borrow::Cow;

use serde_json::{Value, json};

/// The type of each such model, and that of its text part unless the config says.
pub(super) const TYPES: [(&str, &str); 7] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("lfm2_vl", "lfm2"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
];

/// What the names of the text part's tensors start with, once transformers has loaded them.
pub(super) const BODY: &str = "model.language_model.";

fn text_type(config: &Value) -> Option<&'static str> {
    TYPES
        .iter()
        .find(|it| config["model_type"] == it.0 && config["text_config"].is_object())
        .map(|it| it.1)
}

/// The config of the text part, with what the whole decides for it. Any other model's is all of it.
pub(super) fn text_config(config: &Value) -> Cow<'_, Value> {
    let Some(usual_type) = text_type(config) else { return Cow::Borrowed(config) };
    let mut text = config["text_config"].clone();
    for (key, usual) in [
        ("model_type", json!(usual_type)),
        ("tie_word_embeddings", json!(!usual_type.starts_with("qwen"))),
    ] {
        if text[key].is_null() {
            text[key] = usual;
        }
    }
    for key in ["tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype"] {
        if !config[key].is_null() {
            text[key] = config[key].clone();
        }
    }
    // Only Gemma 3's class for text alone caps the logits.
    if usual_type == "gemma3_text" {
        text["final_logit_softcapping"] = Value::Null;
    }
    Cow::Owned(text)
}

pub(super) fn text_config_mut(config: &mut Value) -> &mut Value {
    if text_type(config).is_some() { &mut config["text_config"] } else { config }
}

/// The name that transformers gives a tensor of the text part, if this is one in a multimodal checkpoint.
pub(super) fn text_name(name: &str) -> Option<String> {
    let Some(rest) = name.strip_prefix("language_model.") else {
        return name.starts_with(BODY).then(|| name.into());
    };
    Some(match rest.strip_prefix("model.") {
        None if rest.starts_with("lm_head.") => rest.into(),
        inner => format!("{BODY}{}", inner.unwrap_or(rest)),
    })
}

/// The name that a layer has in the model for text alone, if this is its name in the multimodal one. And the other way round.
pub(super) fn other_name(layer: &str) -> Option<String> {
    match layer.strip_prefix(BODY) {
        Some(rest) => Some(format!("model.{rest}")),
        None => Some(format!("{BODY}{}", layer.strip_prefix("model.")?)),
    }
}

/// Whether a tensor belongs to another sense, or to the guessing of further tokens.
pub(super) fn is_beside_text(name: &str) -> bool {
    const PARTS: [&str; 8] = [
        "vision_tower",
        "vision_embedder",
        "visual",
        "audio_tower",
        "multi_modal_projector",
        "embed_vision",
        "embed_audio",
        "mtp",
    ];
    let first = name.strip_prefix("model.").unwrap_or(name).split('.').next();
    first.is_some_and(|it| PARTS.contains(&it))
}
