//! Reads a model's config.json.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{bert, gpt2, llama};
use crate::{
    Error, ErrorKind, Result,
    formats::{Files, read_json},
};

pub(super) enum Config {
    Llama(Box<llama::Config>),
    Gpt2(gpt2::Config),
    Bert(bert::Config),
}

pub(super) fn refusal(files: &dyn Files, problem: impl std::fmt::Display) -> Error {
    ErrorKind::Model(format!("{}: {problem}", files.name())).into()
}

impl Config {
    pub async fn read(files: &dyn Files) -> Result<(Self, Value)> {
        let Some(json) = read_json::<Value>(files, "config.json").await? else {
            return Err(refusal(
                files,
                match files.open(super::adapter::CONFIG).await {
                    Ok(Some(_)) => {
                        "it is an adapter and no model; give it as the adapter of the model that it was trained for"
                    }
                    _ => "it has no config.json; name a model in the Hugging Face layout",
                },
            ));
        };
        if !json["quantization_config"].is_null() {
            let problem = "its weights are quantised; use a 16- or 32-bit version of the model";
            return Err(refusal(files, problem));
        }
        let config = match json["model_type"].as_str() {
            Some("llama" | "mistral" | "qwen2" | "qwen3") => {
                Self::Llama(parse(files, &llama::with_defaults(json.clone()))?)
            }
            Some("gpt2") => Self::Gpt2(parse(files, &json)?),
            Some("bert") => Self::Bert(parse(files, &json)?),
            _ => {
                let problem = format!(
                    "the architecture {} is not supported; choose a model whose model_type is llama, \
                     mistral, qwen2, qwen3 or gpt2, or for embeddings bert",
                    json["model_type"]
                );
                return Err(refusal(files, problem));
            }
        };
        Ok((config, json))
    }
}

fn parse<T: DeserializeOwned>(files: &dyn Files, json: &Value) -> Result<T> {
    serde_path_to_error::deserialize(json)
        .map_err(|error| refusal(files, format!("its config.json cannot be used: {error}")))
}

/// Checks `config.json` alone, so that weights which cannot run need not be downloaded. Returns the
/// files that the model reads if they are there, besides that, `tokenizer.json` and the weights.
#[doc(hidden)]
pub async fn optional_files(files: &dyn Files) -> Result<Vec<&'static str>> {
    let own: &[&str] = match Config::read(files).await?.0 {
        Config::Bert(_) => &super::embedding::SETTINGS,
        _ => &["generation_config.json"],
    };
    Ok([own, &["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]].concat())
}
