//! What chats and completions share: the settings of a request, and the jobs that they make.

use std::collections::BTreeMap;

use coracle::models::{Guide, ReplyOptions, Sampling, Schemas};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Language, engine::Order, error::ApiError};
use crate::cli::decoding::Decoding;

/// The most replies to one request.
pub const MOST_CHOICES: usize = 128;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
pub enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Texts {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Many(texts) => texts,
        }
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
pub struct Settings {
    #[serde(default)]
    pub stream: bool,
    stream_options: Option<StreamOptions>,
    n: Option<usize>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f64>,
    top_k: Option<isize>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    seed: Option<i64>,
    repetition_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    logit_bias: Option<BTreeMap<u32, f64>>,
    stop: Option<Texts>,
    response_format: Option<Format>,
}

/// What a request asks of each of its replies, beside its [`Settings`].
pub struct Demands {
    /// How many of the likeliest tokens are reported, if log probabilities are.
    pub scored: Option<usize>,
    pub schema: Option<Value>,
    /// The limit where neither the request nor the command line has one.
    pub usual_max_tokens: usize,
}

impl Settings {
    pub fn wants_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|it| it.include_usage == Some(true))
    }

    /// The number of replies to each prompt.
    pub fn choices(&self) -> usize {
        self.n.unwrap_or(1)
    }

    pub fn schema(&self, language: &Language) -> Option<Value> {
        match &self.response_format {
            None => language.usual.json_schema.clone(),
            Some(Format::Text) => None,
            Some(Format::JsonObject) => Some(json!({ "type": "object" })),
            Some(Format::JsonSchema { json_schema }) => Some(json_schema.schema.clone()),
        }
    }

    fn over(&self, usual: &Decoding) -> Decoding {
        let biases = self.logit_bias.clone().map(|it| it.into_iter().collect());
        Decoding {
            max_tokens: self.max_completion_tokens.or(self.max_tokens).or(usual.max_tokens),
            temperature: self.temperature.unwrap_or(usual.temperature),
            // Other servers take -1 for all.
            top_k: self.top_k.map(|it| it.max(0).cast_unsigned()).or(usual.top_k),
            top_p: self.top_p.or(usual.top_p),
            min_p: self.min_p.or(usual.min_p),
            seed: self.seed.map(i64::cast_unsigned).or(usual.seed),
            repetition_penalty: self.repetition_penalty.or(usual.repetition_penalty),
            presence_penalty: self.presence_penalty.or(usual.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(usual.frequency_penalty),
            logit_bias: biases.unwrap_or_else(|| usual.logit_bias.clone()),
            stop: self.stop.as_ref().map_or(&usual.stop[..], Texts::all).into(),
            logprobs: None,
            json_schema: None,
        }
    }

    /// Those for the first prompt, then those for the next.
    pub fn orders(
        &self,
        language: &Language,
        prompts: &[Vec<u32>],
        demands: &Demands,
    ) -> Result<Vec<Order>, ApiError> {
        let decoding = Decoding { logprobs: demands.scored, ..self.over(&language.usual) };
        if !(1..=MOST_CHOICES).contains(&self.choices().saturating_mul(prompts.len())) {
            return Err(ApiError::invalid(
                "n",
                format!("a request has from 1 to {MOST_CHOICES} replies"),
            ));
        }
        if decoding.max_tokens == Some(0) {
            return Err(ApiError::invalid("max_tokens", "a reply has at least one token"));
        }
        let is_usable = |it: &String| (1..=LONGEST_STOP).contains(&it.len());
        if decoding.stop.len() > MOST_STOPS || !decoding.stop.iter().all(is_usable) {
            let limit =
                format!("there may be {MOST_STOPS} stop strings, of 1 to {LONGEST_STOP} bytes");
            return Err(ApiError::invalid("stop", limit));
        }
        language.check_tokens("logit_bias", decoding.logit_bias.iter().map(|it| &it.0))?;
        let (sampling, mut orders): (Sampling, _) = (decoding.sampling()?, Vec::new());
        for prompt in prompts {
            language.check_prompt(prompt)?;
            for choice in 0..self.choices() {
                let max_tokens = decoding.max_tokens.unwrap_or(demands.usual_max_tokens);
                let options = ReplyOptions::new(max_tokens).stop_at(decoding.stop.clone());
                let guide = demands.schema.as_ref().map(|it| language.guide(it)).transpose()?;
                orders.push(Order {
                    prompt: prompt.clone(),
                    sampling: if choice == 0 {
                        sampling.clone()
                    } else {
                        sampling.fork(choice as u64)
                    },
                    options: guide.into_iter().fold(options, ReplyOptions::guided_by),
                });
            }
        }
        Ok(orders)
    }
}

impl Language {
    fn check_tokens<'a>(
        &self,
        key: &str,
        tokens: impl Iterator<Item = &'a u32>,
    ) -> Result<(), ApiError> {
        match tokens.max().filter(|&&it| it as usize >= self.vocabulary_len) {
            Some(token) => Err(ApiError::invalid(
                key,
                format!("token {token} is not among the model's {}", self.vocabulary_len),
            )),
            None => Ok(()),
        }
    }

    fn check_prompt(&self, prompt: &[u32]) -> Result<(), ApiError> {
        let (len, limit) = (prompt.len(), self.context_len);
        match len {
            0 => Err(ApiError::invalid("prompt", "the prompt is empty")),
            _ if len > limit => Err(ApiError::too_long(format!(
                "the prompt has {len} tokens, and the model's context holds {limit}"
            ))),
            _ => self.check_tokens("prompt", prompt.iter()),
        }
    }

    fn guide(&self, schema: &Value) -> Result<Box<dyn Guide>, ApiError> {
        let make = || {
            Schemas::of_tokens(
                self.tokenizer.all_token_bytes(self.vocabulary_len),
                &self.end_tokens,
            )
        };
        let schemas = self.schemas.get_or_init(make).as_ref().map_err(ApiError::internal)?;
        schemas.guide(&schema.to_string()).map_err(|error| ApiError::invalid("", error))
    }
}
