//! From a text to the tokens that an embedding model reads of it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::batches::Text;
use crate::{
    Result,
    formats::{Files, read_json},
    models::{
        Tokenizer,
        config::{is_set, items, refusal},
    },
};

/// The first of these that is there has the settings of the Transformer module.
const SETTINGS: [&str; 7] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];

/// The settings there that hold arguments for transformers. The first two are for its tokenizer.
const ARGUMENTS: [&str; 7] = [
    "tokenizer_args",
    "processor_kwargs",
    "model_args",
    "model_kwargs",
    "config_args",
    "config_kwargs",
    "processing_kwargs",
];
const KNOWN_ARGUMENTS: [&str; 5] =
    ["model_max_length", "trust_remote_code", "attn_implementation", "dtype", "torch_dtype"];

/// The settings of the Transformer module, and the files that were tried for them.
pub(super) async fn settings(files: &dyn Files) -> Result<(Value, &'static [&'static str])> {
    for (at, file) in SETTINGS.into_iter().enumerate() {
        if let Some(json) = read_json(files, file).await?.filter(is_set) {
            return Ok((json, &SETTINGS[..=at]));
        }
    }
    Ok((Value::Null, &SETTINGS))
}

/// What a Transformer module is for: its task, the output that it takes from transformers, and its own name for that.
pub(super) type Task = [&'static str; 3];
pub(super) const EMBEDDING: Task = ["feature-extraction", "last_hidden_state", "token_embeddings"];
pub(super) const SCORING: Task = ["sequence-classification", "logits", "scores"];

/// The first setting that asks for more than this, of a plain text.
fn unsupported(settings: &Value, [task, output, own_name]: Task) -> Option<&'static str> {
    let text = json!({ "text": { "method": "forward", "method_output_name": output } });
    let usual = [
        ("transformer_task", json!(task)),
        ("modality_config", text),
        ("module_output_name", json!(own_name)),
        ("tokenizer_name_or_path", Value::Null),
    ];
    let differs = |(key, value): &(&str, Value)| is_set(&settings[key]) && settings[key] != *value;
    let passes_more = |key: &&str| {
        let mut given = settings[key].as_object().into_iter().flatten();
        given.any(|(name, _)| !KNOWN_ARGUMENTS.contains(&name.as_str()))
    };
    usual.into_iter().find(differs).map(|it| it.0).or(ARGUMENTS.into_iter().find(passes_more))
}

/// What matters here of tokenizer.json.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    added_tokens: Vec<Value>,
    post_processor: Value,
}

fn is_generic(config: &Value) -> bool {
    config["tokenizer_class"] == "PreTrainedTokenizerFast"
        || config["tokenizer_class"] == "TokenizersBackend"
}

/// A class of tokenizer has roles for its special tokens, but the generic one only those in its files.
fn has_role(text: &str, configs: [&Value; 2]) -> bool {
    let settings = configs.into_iter().filter_map(Value::as_object).flatten();
    let roles = settings.filter(|(key, _)| key.ends_with("_token") || key.ends_with("_tokens"));
    !is_generic(configs[0])
        || roles.flat_map(|it| items(it.1)).any(|it| it == text || it["content"] == text)
}

pub(super) struct Reader {
    tokenizer: Tokenizer,
    pub max_tokens: usize,
    is_lower_case: bool,
    /// The model is told which text of a pair a token is in.
    has_segments: bool,
    /// The id and text of each. They keep their case.
    special_tokens: Vec<(u32, String)>,
    /// Those that transformers has a role for, such as `sep_token`.
    named_tokens: Vec<u32>,
}

impl Reader {
    /// `settings` are those of the Transformer module.
    pub async fn load(
        files: &dyn Files,
        settings: &Value,
        context: usize,
        task: Task,
    ) -> Result<Self> {
        if let Some(key) = unsupported(settings, task) {
            let problem =
                format!("{key} = {} in its {} is not supported", settings[key], SETTINGS[0]);
            return Err(refusal(files, problem));
        }
        let tokenizer = Tokenizer::load(files).await?;
        let config: Value = read_json(files, "tokenizer_config.json").await?.unwrap_or_default();
        let outline: Outline = read_json(files, "tokenizer.json").await?.unwrap_or_default();
        let mut pieces = items(&outline.post_processor["single"]).iter();
        if pieces
            .any(|it| ["Sequence", "SpecialToken"].iter().any(|kind| is_set(&it[kind]["type_id"])))
        {
            return Err(refusal(files, "its tokenizer gives a lone text a type_id other than 0"));
        }

        let limits = [
            &settings[ARGUMENTS[0]]["model_max_length"],
            &settings[ARGUMENTS[1]]["model_max_length"],
            &settings["max_seq_length"],
            &config["model_max_length"],
            &config["max_len"],
        ];
        let limit = limits.into_iter().find_map(Value::as_f64).map_or(context, |it| it as usize);
        let special = |token: &Value| {
            let id = token["id"].as_u64().filter(|_| token["special"] == true)?;
            Some((id as u32, token["content"].as_str().filter(|it| !it.is_empty())?.into()))
        };
        let special_tokens: Vec<(u32, String)> =
            outline.added_tokens.iter().filter_map(special).collect();
        let older: Value = read_json(files, "special_tokens_map.json").await?.unwrap_or_default();
        let named = special_tokens.iter().filter(|(_, text)| has_role(text, [&config, &older]));
        Ok(Self {
            named_tokens: named.map(|it| it.0).collect(),
            tokenizer,
            max_tokens: limit.min(context),
            is_lower_case: settings["do_lower_case"] == true,
            has_segments: match &config["model_input_names"] {
                Value::Array(names) => names.iter().any(|it| it == "token_type_ids"),
                _ => !is_generic(&config),
            },
            special_tokens,
        })
    }

    /// Those of a text or a pair, with the special ones around them.
    pub fn tokens(&self, first: &str, second: Option<&str>) -> Result<Text> {
        let cased = |text: &str| if self.is_lower_case { self.lowered(text) } else { text.into() };
        let (all, is_truncated) = self.tokenizer.encode_within(
            &cased(first),
            second.map(cased).as_deref(),
            self.max_tokens,
        )?;
        let segments = if self.has_segments && second.is_some() { all.get_type_ids() } else { &[] };
        Ok(Text { tokens: all.get_ids().into(), segments: segments.into(), is_truncated })
    }

    /// How many of a text's first tokens are those of this prompt.
    pub fn prompt_len(&self, prompt: &str) -> Result<usize> {
        let tokens = if prompt.is_empty() { Vec::new() } else { self.tokens(prompt, None)?.tokens };
        let is_closed = tokens.last().is_some_and(|it| self.named_tokens.contains(it));
        Ok(tokens.len() - usize::from(is_closed))
    }

    fn lowered(&self, mut text: &str) -> String {
        let mut lowered = String::new();
        while let Some(letter) = text.chars().next() {
            let special = self.special_tokens.iter().find(|(_, it)| text.starts_with(it));
            match special {
                Some((_, token)) => lowered += token,
                None => lowered.extend(letter.to_lowercase()),
            }
            text = &text[special.map_or(letter.len_utf8(), |it| it.1.len())..];
        }
        lowered
    }
}
