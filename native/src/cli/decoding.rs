//! The flags that say how the tokens of a reply are chosen, and where it ends.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
};

use anyhow::{Context, Result};
use clap::{Args, builder::NonEmptyStringValueParser};
use coracle::models::Sampling;
use serde_json::Value;

use crate::cli::text;

#[derive(Args, Clone)]
pub struct Decoding {
    /// The most tokens in a reply [default: what the model's files say, or 256]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// How random the choice of each token is; 0 always takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    pub temperature: f64,
    /// Draw only from the K likeliest tokens; 0 means all [default: what the model's files say]
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Draw only from the fewest tokens whose probabilities reach P [default: what the model's
    /// files say]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// Makes the draws repeatable
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// Draw only from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub min_p: Option<f64>,
    /// Above 1, tokens of the prompt and the reply become less likely [default: what the model's files say]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub repetition_penalty: Option<f64>,
    /// Taken off the logit of each token that the reply has already; from -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub presence_penalty: Option<f64>,
    /// The same, for each time that the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub frequency_penalty: Option<f64>,
    /// Add from -100 to 100 to the logit of a token, given by its number; may be repeated
    #[arg(long, value_name = "TOKEN=BIAS", value_parser = token_and_bias)]
    pub logit_bias: Vec<(u32, f64)>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,
    /// With --json, give each token's log probability, and those of the N likeliest
    #[arg(long, value_name = "N")]
    pub logprobs: Option<usize>,
    /// Hold the reply to a JSON schema, given as a file or as its text
    #[arg(long, value_name = "SCHEMA", value_parser = |it: &str| schema(it).map_err(|it| format!("{it:#}")))]
    pub json_schema: Option<Value>,
}

fn token_and_bias(text: &str) -> Result<(u32, f64), &'static str> {
    let parse = |(token, bias): (&str, &str)| token.parse().ok().zip(bias.parse().ok());
    text.split_once('=').and_then(parse).ok_or("write it as TOKEN=BIAS, such as 198=-100")
}

fn schema(argument: &str) -> Result<Value> {
    let text = match argument.trim_start().starts_with('{') {
        true => argument.into(),
        false => text::from_bytes(&fs::read(argument).context("cannot read that file")?, argument)?,
    };
    serde_json::from_str(&text).context("it is not JSON")
}

impl Decoding {
    /// Without a seed, each has other draws.
    pub fn sampling(&self) -> coracle::Result<Sampling> {
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let mut sampling = Sampling::with_temperature(self.temperature, seed)?;
        sampling = self.top_k.into_iter().fold(sampling, Sampling::top_k);
        sampling = self.top_p.into_iter().try_fold(sampling, Sampling::top_p)?;
        sampling = self.min_p.into_iter().try_fold(sampling, Sampling::min_p)?;
        sampling =
            self.repetition_penalty.into_iter().try_fold(sampling, Sampling::repetition_penalty)?;
        sampling =
            self.presence_penalty.into_iter().try_fold(sampling, Sampling::presence_penalty)?;
        sampling =
            self.frequency_penalty.into_iter().try_fold(sampling, Sampling::frequency_penalty)?;
        sampling = self.logprobs.into_iter().try_fold(sampling, Sampling::log_probabilities)?;
        self.logit_bias.iter().try_fold(sampling, |it, &(token, bias)| it.logit_bias(token, bias))
    }
}
