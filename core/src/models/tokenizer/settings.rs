//! What the files beside tokenizer.json say, merged as transformers merges them.

use std::collections::BTreeMap;

use crate::models::maps::gathered;

use serde_json::{Map, Value};
use tokenizers::{AddedToken, TruncationDirection};

use super::classes::Class;
use crate::{
    Device, Error, Result,
    formats::{Files, read_json, read_text},
};

const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The templates that can be chosen, each with its name. A later one prevails.
const TEMPLATES: [(&str, &str); 3] = [
    ("chat_template.jinja", "default"),
    ("additional_chat_templates/default.jinja", "default"),
    ("additional_chat_templates/tool_use.jinja", "tool_use"),
];
pub const FILES: [&str; 7] = [
    CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    PROCESSOR_TEMPLATE,
    TEMPLATES[0].0,
    TEMPLATES[1].0,
    TEMPLATES[2].0,
];

/// In the order in which they get ids, if they have none.
const USUAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
const OLDER_EXTRA: &str = "additional_special_tokens";

type Object = Map<String, Value>;

pub struct Settings {
    config: Object,
    /// config.json
    pub model: Value,
    pub class: Class,
    /// By their ids.
    pub added_tokens: BTreeMap<u64, AddedToken>,
    /// `bos_token` and the like.
    pub named_tokens: Vec<(String, AddedToken)>,
    /// The special tokens that have no name.
    pub extra_tokens: Vec<AddedToken>,
    /// By their names.
    pub templates: BTreeMap<String, String>,
    pub cut_side: TruncationDirection,
}

/// A token is its text, or an object that has that and the rules for finding it.
fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key: &str, default| value[key].as_bool().unwrap_or(default);
    let content = value.as_str().or(value["content"].as_str())?;
    let special = flag("special", is_special);
    Some(AddedToken {
        content: content.into(),
        single_word: flag("single_word", false),
        lstrip: flag("lstrip", false),
        rstrip: flag("rstrip", false),
        normalized: flag("normalized", !special),
        special,
    })
}

/// Moves the tokens that `extra_special_tokens` gives names to among the other named ones.
fn lift_named_extras(config: &mut Object, named: &mut Object) {
    if let Some(Value::Object(tokens)) = config.get_mut(EXTRA) {
        named.append(tokens);
        config.remove(EXTRA);
    }
}

async fn read_templates(files: &dyn Files, config: &Object) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    for (file, name) in TEMPLATES {
        templates.extend(read_text(files, file).await?.map(|(text, _)| (name.into(), text)));
    }
    if !templates.is_empty() {
        return Ok(templates);
    }
    let listed = match config.get("chat_template").filter(|it| !it.is_null()) {
        Some(listed) => listed.clone(),
        None => read_json::<Value>(files, PROCESSOR_TEMPLATE).await?.unwrap_or_default()
            ["chat_template"]
            .clone(),
    };
    let named: Vec<_> = match &listed {
        Value::Null => Vec::new(),
        Value::Array(all) => all.iter().map(|it| (it["name"].as_str(), &it["template"])).collect(),
        Value::Object(all) => all.iter().map(|(name, it)| (Some(name.as_str()), it)).collect(),
        single => vec![(Some("default"), single)],
    };
    let texts = named.into_iter().map(|(name, it)| Some((name?.into(), it.as_str()?.into())));
    texts
        .collect::<Option<Vec<_>>>()
        .map(gathered)
        .ok_or_else(|| refusal(files, "chat_template", "is not a template"))
}

fn refusal(files: &dyn Files, key: &str, problem: &str) -> Error {
    Error::file(files.name(), format!("{key} in its {CONFIG} {problem}"))
}

impl Settings {
    /// `stored` is tokenizer.json.
    pub async fn read(files: &dyn Files, stored: &tokenizers::Tokenizer) -> Result<Self> {
        let mut config: Object = read_json(files, CONFIG).await?.unwrap_or_default();
        let model: Value = read_json(files, "config.json").await?.unwrap_or_default();
        let others = config.get("fast_tokenizer_files").and_then(Value::as_array);
        if others.is_some_and(|it| it.iter().any(|file| file != "tokenizer.json")) {
            let problem = "is not supported; give the file that you want the name tokenizer.json";
            return Err(refusal(files, "fast_tokenizer_files", problem));
        }
        let templates = read_templates(files, &config).await?;
        let class = match Class::of(&config, &model, stored) {
            _ if is_from_gguf(files, &config, &model) => Class::Gguf,
            class => class,
        };
        let cut_side = match config.get("truncation_side").and_then(Value::as_str) {
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(_) => return Err(refusal(files, "truncation_side", "must be left or right")),
            None => stored.get_truncation().map(|it| it.direction).unwrap_or_default(),
        };

        let mut own_names = Object::new();
        if let Some(tokens) = config.remove(OLDER_EXTRA) {
            config.entry(EXTRA).or_insert(tokens);
        }
        lift_named_extras(&mut config, &mut own_names);
        let listed = config.remove("added_tokens_decoder");
        if listed.is_none() {
            for (key, mut value) in
                read_json::<Object>(files, SPECIAL_TOKENS).await?.unwrap_or_default()
            {
                if let (EXTRA, Some(Value::Array(known)), Value::Array(more)) =
                    (key.as_str(), config.get(EXTRA), &value)
                {
                    value = [&known[..], more].concat().into();
                }
                config.insert(key, value);
            }
            lift_named_extras(&mut config, &mut own_names);
        }
        for (key, token) in class.usual_tokens() {
            config.entry(*key).or_insert((*token).into());
        }
        if let Some(padding) = stored.get_padding() {
            config.entry("pad_token").or_insert(padding.pad_token.as_str().into());
        }

        let usual = USUAL_TOKENS.iter().filter_map(|key| config.get_key_value(*key));
        let is_own = |key: &str| key.ends_with("_token") && !USUAL_TOKENS.contains(&key);
        let named = usual.chain(config.iter().filter(|it| is_own(it.0))).chain(&own_names);
        let named = named.filter_map(|(key, it)| Some((key.clone(), added_token(it, true)?)));
        let extra = config.get(EXTRA).or(config.get(OLDER_EXTRA)).and_then(Value::as_array);
        let extra = extra.into_iter().flatten().filter_map(|it| added_token(it, true));
        let (named_tokens, extra_tokens, added_tokens) =
            (named.collect(), extra.collect(), BTreeMap::new());
        let mut settings = Self {
            config,
            model,
            class,
            added_tokens,
            named_tokens,
            extra_tokens,
            templates,
            cut_side,
        };
        settings.added_tokens = match listed {
            Some(listed) => {
                let entry =
                    |(id, it): (&String, _)| Some((id.parse().ok()?, added_token(it, false)?));
                let tokens = listed
                    .as_object()
                    .and_then(|it| it.iter().map(entry).collect::<Option<Vec<_>>>());
                tokens.map(gathered).ok_or_else(|| {
                    refusal(files, "added_tokens_decoder", "is no table of tokens")
                })?
            }
            None => settings.older_added_tokens(files, stored).await?,
        };
        Ok(settings)
    }

    /// Those of added_tokens.json, and over them those of tokenizer.json.
    async fn older_added_tokens(
        &self,
        files: &dyn Files,
        stored: &tokenizers::Tokenizer,
    ) -> Result<BTreeMap<u64, AddedToken>> {
        let listed: Object = read_json(files, ADDED_TOKENS).await?.unwrap_or_default();
        let extra = self.extra_tokens.iter().filter(|_| self.config.contains_key(EXTRA));
        let special: Vec<_> = self.named_tokens.iter().map(|it| &it.1).chain(extra).collect();
        let listed = listed.iter().filter_map(|(text, id)| {
            Some((
                id.as_u64()?,
                AddedToken::from(text, special.iter().any(|it| it.content == *text)),
            ))
        });
        let stored = stored.get_added_tokens_decoder().into_iter();
        Ok(gathered(listed.chain(stored.map(|(id, token)| (id.into(), token)))))
    }

    pub fn given(&self, key: &str) -> Option<bool> {
        self.config.get(key)?.as_bool()
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        self.given(key).unwrap_or(default)
    }

    /// The text of `bos_token` or the like.
    pub fn token(&self, name: &str) -> Option<&str> {
        self.named_tokens.iter().find(|it| it.0 == name).map(|it| it.1.content.as_str())
    }
}

/// A GGUF file stands for a folder that transformers never wrote. A quantised copy of one that it
/// did write has weights of its own too.
fn is_from_gguf(files: &dyn Files, config: &Object, model: &Value) -> bool {
    config.get("tokenizer_class").is_some_and(|it| it == "PreTrainedTokenizerFast")
        && model["transformers_version"].is_null()
        && files.weights(&Device::cpu()).is_some()
}
