//! Chats as version 1 of `coracle finetune` rendered them. Its stored runs hold a hash of their
//! tokens, so none of this may change, wrong as some of it is.

use std::{collections::BTreeMap, ops::Range};

use minijinja::{
    Environment, State, Value,
    value::{Kwargs, Serde, ValueKind},
};
use minijinja_contrib::pycompat::unknown_method_callback;
use serde_json::{Map, json};

use super::{
    clock, failure, plain_environment,
    turns::{common, rewritten},
};
use crate::{Result, models::Message};

pub struct Version1 {
    environment: Environment<'static>,
    pub source: String,
    special_tokens: BTreeMap<String, serde_json::Value>,
}

/// Dicts kept their keys sorted.
fn sorted(value: &Value) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Map => {
            let entry =
                |key: Value| (key.clone(), sorted(&value.get_item(&key).unwrap_or_default()));
            Value::from_pairs(items().map(entry).collect::<BTreeMap<_, _>>())
        }
        ValueKind::Seq if !value.is_tuple() => items().map(|it| sorted(&it)).collect(),
        _ => value.clone(),
    }
}

impl Version1 {
    /// `config` is tokenizer_config.json, and `older` is special_tokens_map.json.
    pub fn new(
        own_file: Option<String>,
        mut config: Map<String, serde_json::Value>,
        older: Map<String, serde_json::Value>,
    ) -> Option<Self> {
        let older_prevails = !config.contains_key("added_tokens_decoder");
        for (key, token) in older {
            if older_prevails || !config.contains_key(&key) {
                config.insert(key, token);
            }
        }
        let in_config = match config.get("chat_template") {
            Some(serde_json::Value::Array(named)) => {
                named.iter().find(|it| it["name"] == "default").map(|it| &it["template"])
            }
            single => single,
        };
        let mut source =
            own_file.or_else(|| Some(in_config?.as_str()?.into()))?.replace("\r\n", "\n");
        for (tag, neutral) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(
                    &format!("{open} {tag} {close}"),
                    &format!("{open} {neutral} {close}"),
                );
            }
        }
        let special_tokens = config.iter().filter_map(|(key, token)| {
            let text = token.get("content").unwrap_or(token);
            (key.ends_with("_token") && text.is_string()).then(|| (key.clone(), text.clone()))
        });

        let mut environment = plain_environment();
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            unknown_method_callback(state, &sorted(value), method, arguments)
        });
        environment
            .set_formatter(|out, state, it| minijinja::escape_formatter(out, state, &sorted(it)));
        environment.add_filter("items", |it: &Value| minijinja::filters::items(&sorted(it)));
        environment.add_filter("string", |state: &State<'_, '_>, it: &Value| {
            minijinja::filters::string(state, &sorted(it))
        });
        environment.add_filter("tojson", |it: &Value, indent: Option<Value>, named: Kwargs| {
            minijinja::filters::tojson(&sorted(it), indent, named)
        });
        Some(Self { environment, source, special_tokens: special_tokens.collect() })
    }

    fn render(&self, messages: &[Message], asks: bool, time: i64) -> Result<String> {
        let message = |it: &Message| json!({ "content": it.content, "role": it.role });
        let given = [
            ("messages", messages.iter().map(message).collect()),
            ("add_generation_prompt", json!(asks)),
            ("tools", json!(null)),
            ("documents", json!(null)),
        ];
        let given = given.into_iter().map(|(name, it)| (name, Value::from(Serde(&it))));
        let tokens = self.special_tokens.iter().map(|it| (it.0.as_str(), Value::from(Serde(it.1))));
        let date = Value::from_function(move |pattern: String| {
            let fill = |text: String, it| text.replace(it, &clock::format(it, time));
            ["%Y", "%m", "%d", "%B", "%b"].into_iter().fold(pattern, fill)
        });
        let context = Value::from_pairs(tokens.chain(given).chain([("strftime_now", date)]));
        self.environment.render_str(&self.source, context).map_err(failure)
    }

    /// The text of a whole chat, and the bytes of it that the assistant says.
    pub fn render_for_training(
        &self,
        messages: &[Message],
        time: i64,
    ) -> Result<(String, Vec<Range<usize>>)> {
        let render = |messages: &[Message], asks| self.render(messages, asks, time);
        let (text, mut spans) = (render(messages, false)?, Vec::<Range<usize>>::new());
        for (at, message) in messages.iter().enumerate().filter(|it| it.1.role == "assistant") {
            let (content, so_far) = (message.content.trim(), render(&messages[..=at], false)?);
            let start = match render(&messages[..at], true) {
                Ok(prompt) if at > 0 && text.starts_with(&prompt) => prompt.len(),
                _ => {
                    let mut other = messages.to_vec();
                    other[at].content.insert(0, '\u{fffc}');
                    common(&render(&other, false)?, &text)
                }
            };
            let start = start.max(spans.last().map_or(0, |it| it.end));
            let end = match (text[start..].find(content), so_far.rsplit_once(content)) {
                _ if text.starts_with(&so_far) => so_far.len(),
                (Some(offset), Some((_, mark))) => {
                    let end = start + offset + content.len();
                    end + common(mark, &text[end..])
                }
                _ => return Err(rewritten(at)),
            };
            spans.push(start..end);
        }
        Ok((text, spans))
    }
}
