//! Reads a model's generation_config.json: when a reply ends, and which tokens it may have.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{
    config::{Warnings, is_set, items, parse, refusal},
    constraints::Constraints,
};
use crate::{
    ErrorKind, Result,
    formats::{Files, damaged, read_json, read_text},
};

pub(super) const FILE: &str = "generation_config.json";

/// Settings that ask for another way of decoding, each with the number at which it is off.
const OTHER_DECODINGS: [(&str, f64); 9] = [
    ("num_beams", 1.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
    ("constraints", 0.0),
    ("dola_layers", 0.0),
    ("force_words_ids", 0.0),
    ("max_time", 0.0),
    ("token_healing", 0.0),
    ("watermarking_config", 0.0),
];

/// Likewise for those that matter only when tokens are drawn. The last two come from GGUF files.
const OTHER_DRAWS: [(&str, f64); 6] = [
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("top_h", 0.0),
    ("mirostat", 0.0),
    ("xtc_probability", 0.0),
];

/// Older versions of transformers wrote their own default into every config.
const UNMEANT_MAX_LENGTH: usize = 20;

/// How a model's makers narrow its draws.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub(super) struct Narrowing {
    pub top_k: Option<f64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
}

#[derive(Clone, Copy, Deserialize)]
struct Lengths {
    max_new_tokens: Option<usize>,
    max_length: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Generation {
    pub end_tokens: Vec<u32>,
    pub constraints: Constraints,
    pub narrowing: Narrowing,
    pub stop_strings: Option<Arc<StopStrings>>,
    lengths: Lengths,
    /// Why no reply can be made, and why none can be drawn. Such a model can still be trained.
    refusals: [Option<String>; 2],
}

/// The ids of a setting that has one token or a list. Some configs have -1 for none.
pub(super) fn token_ids(setting: &Value) -> Vec<u32> {
    items(setting).iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

impl Generation {
    /// As in transformers, `config` has a say only if there is no such file.
    pub async fn read(files: &dyn Files, config: &Value, warnings: &mut Warnings) -> Result<Self> {
        let own: Option<Value> = read_json(files, FILE).await?;
        let (file, json) = own.as_ref().map_or(("config.json", config), |json| (FILE, json));
        let refuse = |problem| refusal(files, problem);

        let (mut end_tokens, older) =
            (token_ids(&json["eos_token_id"]), token_ids(&config["eos_token_id"]));
        if end_tokens.is_empty() && !older.is_empty() {
            let doubt = format!(
                "no token ends a reply, since its {FILE} has no eos_token_id; config.json has {older:?}"
            );
            warnings.add(files.name(), doubt);
        }
        // The first is the one that ends a text in training.
        if let Some(at) = end_tokens.iter().position(|it| Some(it) == older.first()) {
            end_tokens[..=at].rotate_right(1);
        }

        let first_on = |settings: &[(&'static str, f64)]| {
            let is_on =
                |(key, off): &&(&str, f64)| is_set(&json[key]) && json[key].as_f64() != Some(*off);
            settings.iter().find(is_on).map(|it| it.0)
        };
        let quantises_cache = json["cache_implementation"] == "quantized";
        let unsupported = [
            first_on(&OTHER_DECODINGS).or(quantises_cache.then_some("cache_implementation")),
            first_on(&OTHER_DRAWS),
        ];
        let why = |key: &str| {
            let (name, value) = (files.name(), &json[key]);
            format!("{name}: {key} = {value} in its {file} is not supported; remove that setting")
        };
        let constraints: Constraints = parse(file, json).map_err(refuse)?;
        constraints.check().map_err(|problem| refuse(format!("in its {file}, {problem}")))?;
        Ok(Self {
            end_tokens,
            constraints,
            narrowing: parse(file, json).map_err(refuse)?,
            stop_strings: StopStrings::read(files, &json["stop_strings"]).await?,
            lengths: parse(file, json).map_err(refuse)?,
            refusals: unsupported.map(|key| key.map(why)),
        })
    }

    pub fn check_is_supported(&self, draws: bool) -> Result<()> {
        match self.refusals[..1 + usize::from(draws)].iter().flatten().next() {
            Some(message) => Err(ErrorKind::Model(message.clone()).into()),
            None => Ok(()),
        }
    }

    pub fn max_total_len(&self) -> Option<usize> {
        let Lengths { max_new_tokens, max_length } = self.lengths;
        max_length.filter(|&it| it != UNMEANT_MAX_LENGTH && max_new_tokens.is_none())
    }

    pub fn max_reply_len(&self, prompt_len: usize) -> Option<usize> {
        match self.max_total_len() {
            Some(limit) if limit <= prompt_len => {
                tracing::warn!(
                    "the prompt has {prompt_len} tokens, so the model's max_length of {limit} would \
                     leave no room for a reply, and is passed over"
                );
                None
            }
            Some(limit) => Some(limit - prompt_len),
            None => self.lengths.max_new_tokens,
        }
    }
}

/// Texts that end a reply. They may be special tokens, and may start in the prompt.
pub(super) struct StopStrings {
    texts: Vec<String>,
    tokenizer: tokenizers::Tokenizer,
}

impl StopStrings {
    pub async fn read(files: &dyn Files, setting: &Value) -> Result<Option<Arc<Self>>> {
        let texts = items(setting).iter().filter_map(Value::as_str).filter(|it| !it.is_empty());
        let texts: Vec<String> = texts.map(Into::into).collect();
        if texts.is_empty() {
            return Ok(None);
        }
        let lacking = || refusal(files, "its stop_strings need a tokenizer.json");
        let (json, source) = read_text(files, "tokenizer.json").await?.ok_or_else(lacking)?;
        let tokenizer = json.parse().map_err(|error| damaged(source.name(), error))?;
        Ok(Some(Arc::new(Self { texts, tokenizer })))
    }

    /// Whether one of them ends within the last token.
    pub fn are_met_by(&self, tokens: &[u32]) -> bool {
        let longest = self.texts.iter().map(String::len).max().unwrap_or(0);
        let tail = &tokens[tokens.len().saturating_sub(longest + 1)..];
        let [before, after] = [&tail[..tail.len() - 1], tail]
            .map(|tokens| self.tokenizer.decode(tokens, false).unwrap_or_default());
        let old = before.bytes().zip(after.bytes()).take_while(|(a, b)| a == b).count();
        self.texts.iter().any(|text| after.rfind(text).is_some_and(|at| at + text.len() > old))
    }
}
