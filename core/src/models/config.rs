//! Reads a model's config.json.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Tokenizer, adapter, bert, embedding, families::Family, generation, multimodal};
use crate::{
    Error, ErrorKind, Result,
    formats::{Files, read_json},
};

/// Keys that change what transformers computes in a way that we do not, if they are set.
const UNSUPPORTED: [&str; 4] =
    ["configuration_files", "num_kv_shared_layers", "per_layer_config", "transformers_weights"];

pub(super) enum Config {
    Language(Family),
    Bert(bert::Config),
}

pub(super) fn refusal(files: &dyn Files, problem: impl Display) -> Error {
    refusal_of(files.name(), problem)
}

pub(super) fn refusal_of(name: &str, problem: impl Display) -> Error {
    ErrorKind::Model(format!("{name}: {problem}")).into()
}

/// Whether Python would take it as true.
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// The items of a setting that may be a list, a lone value, or null.
pub(super) fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        lone => std::slice::from_ref(lone),
    }
}

/// What a user should know about a model that loads all the same.
#[derive(Clone, Default)]
pub(super) struct Warnings(pub Vec<String>);

impl Warnings {
    pub fn add(&mut self, name: &str, doubt: impl Display) {
        let message = format!("{name}: {doubt}");
        tracing::warn!(target: "coracle::models", "{message}");
        self.0.push(message);
    }
}

impl Config {
    pub async fn read(files: &dyn Files) -> Result<(Self, Value)> {
        let Some(json) = read_json::<Value>(files, "config.json").await? else {
            return Err(refusal(
                files,
                match files.open(adapter::CONFIG).await {
                    Ok(Some(_)) => {
                        "it is an adapter and no model; give it as the adapter of the model that it was trained for"
                    }
                    _ => "it has no config.json; name a model in the Hugging Face layout",
                },
            ));
        };
        Ok((Self::parse(&json).map_err(|problem| refusal(files, problem))?, json))
    }

    pub fn parse(whole: &Value) -> Result<Self, String> {
        let (packing, json) = (&whole["quantization_config"], multimodal::text_config(whole));
        if !(packing.is_null()
            || packing["quant_method"] == "mxfp4"
            || packing["quant_method"] == "fp8")
        {
            return Err("its weights are quantised (quantization_config), and not to mxfp4 or fp8; use a 16- or 32-bit \
                        version of the model, or a GGUF file"
                .into());
        }
        let (families, is_encoder) =
            (Family::all(), bert::TYPES.iter().any(|it| json["model_type"] == *it));
        let family = families
            .iter()
            .find(|family| family.model_types.iter().any(|it| json["model_type"] == *it));
        let is_harmless = |key: &str| {
            (json[key] == "model.safetensors" || json[key] == "model.safetensors.index.json")
                || family.is_some_and(|it| it.honoured_keys.contains(&key))
        };
        let unsupported =
            (UNSUPPORTED.into_iter().find(|key| is_set(&json[key]) && !is_harmless(key)))
                .or(["dtype", "torch_dtype"].into_iter().find(|key| json[key] == "float64"))
                .or((json["is_causal"] == false && !is_encoder).then_some("is_causal"))
                .or(Some("use_bidirectional_attention")
                    .filter(|key| is_set(&json[key]) && json[key] != "vision"));
        if let Some(key) = unsupported {
            return Err(format!("{key} = {} in its config.json is not supported", json[key]));
        }
        match family {
            Some(family) => (family.check)(whole).map(|()| Self::Language(*family)),
            None if is_encoder => bert::Config::of(&json).map(Self::Bert),
            None => {
                let mut known: Vec<_> =
                    families.iter().flat_map(|it| it.model_types).copied().collect();
                known.extend(multimodal::TYPES.map(|it| it.0));
                Err(format!(
                    "the architecture {} is not supported; choose a model whose model_type is one \
                     of {}, or for embeddings {}",
                    json["model_type"],
                    known.join(", "),
                    bert::TYPES.join(", ")
                ))
            }
        }
    }
}

/// Refuses a model whose head gives scores. Its body would load, and give nonsense.
pub(super) fn refuse_classifier(files: &dyn Files, json: &Value) -> Result<()> {
    let mut classes = items(&json["architectures"]).iter().filter_map(Value::as_str);
    match classes.find(|it| it.ends_with("ForSequenceClassification")) {
        Some(class) => Err(classifier_refusal(files, class)),
        None => Ok(()),
    }
}

pub(super) fn classifier_refusal(files: &dyn Files, sign: &str) -> Error {
    let problem = format!(
        "it is a classifier, such as a reranker or cross-encoder ({sign}), and gives scores in \
         place of text or vectors; if it is built on BERT or a relative, use coracle rerank, \
         CrossEncoder or loadCrossEncoder"
    );
    refusal(files, problem)
}

/// transformers runs such code only if it is told to trust it.
pub(super) fn warn_of_own_code(files: &dyn Files, json: &Value, warnings: &mut Warnings) {
    if is_set(&json["auto_map"]) {
        let doubt = format!(
            "its auto_map names Python code of its own, which is not run; it is computed as a plain {}",
            json["model_type"]
        );
        warnings.add(files.name(), doubt);
    }
}

/// Reads settings into a struct. The error names the key.
pub(super) fn parse<T: DeserializeOwned>(file: &str, json: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(json)
        .map_err(|error| format!("its {file} cannot be used: {error}"))
}

/// Checks `config.json` alone, so that weights which cannot run need not be downloaded. Returns the
/// files that the model reads if they are there, besides that, `tokenizer.json` and the weights.
///
/// Some of them name others, so the list may grow once they are there.
#[doc(hidden)]
pub async fn optional_files(files: &dyn Files) -> Result<Vec<&'static str>> {
    let mut listed = match Config::read(files).await?.0 {
        Config::Bert(_) => embedding::files_read(files).await?,
        _ => vec![generation::FILE],
    };
    listed.extend(Tokenizer::SIDE_FILES.into_iter().chain([adapter::CONFIG]));
    if adapter::is_among(files).await? {
        listed.push(adapter::WEIGHTS);
    }
    Ok(listed)
}

/// The same for the files that a language model reads besides, when it gives embeddings.
#[doc(hidden)]
pub async fn embedding_files(files: &dyn Files) -> Result<Vec<&'static str>> {
    embedding::files_read(files).await
}
