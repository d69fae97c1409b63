//! The layouts of records, which all come to a text, a chat, or a prompt with its completion.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::cli::messages::unpack_calls;

/// What `--column` can name.
pub const PARTS: [&str; 9] = [
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "system",
    "text",
    "messages",
    "conversations",
];
const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
const PROMPTS: [&str; 4] = ["instruction", "prompt", "question", "input"];
const REPLIES: [&str; 4] = ["output", "completion", "response", "answer"];
/// They follow the prompt, after a blank line.
const CONTEXTS: [&str; 2] = ["input", "context"];
/// The keys that a chat template gets beside the messages.
const VARIABLES: [&str; 3] = ["tools", "documents", "chat_template_kwargs"];
/// The speakers of ShareGPT, with their roles.
const SPEAKERS: [(&str, &str); 7] = [
    ("human", "user"),
    ("gpt", "assistant"),
    ("chatgpt", "assistant"),
    ("bot", "assistant"),
    ("model", "assistant"),
    ("observation", "tool"),
    ("function_response", "tool"),
];

pub const NO_LAYOUT: &str = "it needs a list \"messages\", or a string \"text\", or \"conversations\", or \
    \"instruction\" and \"output\", or \"prompt\" and \"completion\"; name other columns as in --column prompt=NAME";

pub enum Content {
    Text(String),
    /// As [`Chat`](coracle::models::Chat) reads it.
    Chat(Value),
    Completion {
        prompt: String,
        completion: String,
    },
}

/// How a run reads its records.
#[derive(Clone, Copy)]
pub struct Layouts<'a> {
    /// Each part with the name of its column.
    pub columns: &'a [(String, String)],
    /// Whether a prompt and its completion are joined with no chat template.
    pub is_raw: bool,
    /// Such a run knew only "messages" and "text", so it took the text of a record that has an instruction too.
    pub is_version_2: bool,
}

fn plain(name: &str) -> String {
    name.trim().to_lowercase()
}

/// CSV has lists as JSON within a cell.
fn unpacked(value: Value, name: &str) -> Result<Vec<Value>> {
    match value {
        Value::Array(items) => Ok(items),
        Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
        Value::String(text) => serde_json::from_str(&text).with_context(|| {
            format!(
                "its \"{name}\" must be a list in JSON, with double quotes, as json.dumps writes it"
            )
        }),
        _ => bail!("its \"{name}\" must be a list"),
    }
}

/// The same for a cell that may be a text too.
fn with_messages(cell: Value) -> Value {
    let list: Option<Vec<Value>> = cell.as_str().and_then(|it| serde_json::from_str(it).ok());
    list.filter(|all| !all.is_empty() && all.iter().all(|it| it["role"].is_string()))
        .map_or(cell, Value::from)
}

/// A label may be a number.
fn text_of((name, value): (&str, Value)) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => bail!("its \"{name}\" must be a string"),
    }
}

fn message(role: &str, content: impl Into<Value>) -> Value {
    json!({ "role": role, "content": content.into() })
}

/// From a turn of ShareGPT. Any other is left as it is.
fn standard_turn(mut turn: Value) -> Result<Value> {
    let Some(keys) = turn.as_object_mut().filter(|it| it.get("role").is_none_or(Value::is_null))
    else {
        return Ok(turn);
    };
    let Some(Value::String(speaker)) = keys.shift_remove("from") else { return Ok(turn) };
    let (speaker, value) = (plain(&speaker), keys.shift_remove("value").unwrap_or_default());
    if speaker == "function_call" {
        let calls: Value = serde_json::from_str(value.as_str().unwrap_or_default())
            .context("a function_call must be JSON")?;
        let calls = calls.as_array().map_or(std::slice::from_ref(&calls), Vec::as_slice);
        keys.insert(
            "tool_calls".into(),
            calls.iter().map(|it| json!({ "type": "function", "function": it })).collect(),
        );
    }
    let role = SPEAKERS.iter().find(|it| it.0 == speaker).map_or(speaker.as_str(), |it| it.1);
    (turn["role"], turn["content"]) = match role {
        "function_call" => ("assistant".into(), "".into()),
        _ => (role.into(), value),
    };
    Ok(turn)
}

/// The keys of one record. Those that are never taken are not trained on.
pub struct Record(Map<String, Value>);

impl Record {
    fn has(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|it| !it.is_null())
    }

    fn take(&mut self, name: &'static str) -> (&'static str, Value) {
        (name, self.0.shift_remove(name).unwrap_or_default())
    }

    /// The one of these names that it has. One that is null counts if no other is there.
    fn only(&self, names: &[&'static str], part: &str) -> Result<Option<&'static str>> {
        match names.iter().filter(|it| self.has(it)).collect::<Vec<_>>()[..] {
            [first, second, ..] => bail!(
                "it has both \"{first}\" and \"{second}\"; choose one, as in --column {part}={first}"
            ),
            [name] => Ok(Some(name)),
            [] => Ok(names.iter().copied().find(|it| self.0.contains_key(*it))),
        }
    }

    pub fn unused_keys(&self) -> impl Iterator<Item = String> {
        self.0.keys().filter(|it| self.has(it)).cloned()
    }

    fn chat(&mut self, mut messages: Vec<Value>, is_new: bool) -> Result<Content> {
        messages.iter_mut().filter(|_| is_new).for_each(unpack_calls);
        if is_new && messages.first().is_some_and(|it| it["role"] != "system") {
            let system = text_of(self.take("system"))?;
            messages.splice(0..0, (!system.trim().is_empty()).then(|| message("system", system)));
        }
        let variables = VARIABLES.map(|it| self.take(it));
        Ok(Content::Chat(variables.into_iter().chain([("messages", messages.into())]).collect()))
    }

    fn exchange(
        &mut self,
        (prompt, reply): (&'static str, &'static str),
        is_raw: bool,
    ) -> Result<Content> {
        let [asked, answered] = [prompt, reply].map(|it| (it, with_messages(self.take(it).1)));
        if let Value::Array(mut messages) = asked.1 {
            // Only the completion is learned.
            messages
                .iter_mut()
                .filter(|it| it["role"] == "assistant")
                .for_each(|it| it["weight"] = 0.into());
            match answered.1 {
                Value::Array(later) => messages.extend(later),
                _ => messages.push(message("assistant", text_of(answered)?)),
            }
            return self.chat(messages, true);
        }
        let mut parts = vec![text_of(asked)?];
        for name in CONTEXTS {
            parts.push(text_of(self.take(name))?);
        }
        parts.retain(|it| !it.trim().is_empty());
        let (prompt, completion) = (parts.join("\n\n"), text_of(answered)?);
        if is_raw {
            return Ok(Content::Completion { prompt, completion });
        }
        let mut messages = Vec::new();
        let history = Some(self.take("history").1).filter(|it| !it.is_null());
        for pair in history.map_or(Ok(Vec::new()), |it| unpacked(it, "history"))? {
            messages
                .extend([message("user", pair[0].clone()), message("assistant", pair[1].clone())]);
        }
        messages.extend([message("user", prompt), message("assistant", completion)]);
        self.chat(messages, true)
    }
}

impl Layouts<'_> {
    /// With its keys in lower case, and under the names of their parts.
    fn record(&self, value: Value) -> Result<Record> {
        let Value::Object(given) = value else { bail!("this JSON is no record: {NO_LAYOUT}") };
        if self.is_version_2 {
            return Ok(Record(given));
        }
        let chosen = |names: &[&str]| self.columns.iter().any(|it| names.contains(&it.0.as_str()));
        let mut keys = Map::new();
        for (key, value) in given {
            let name = plain(&key);
            let is_in = |names: &[&str]| names.contains(&name.as_str());
            // What the user has chosen prevails over what a record has under a usual name.
            let is_displaced = chosen(&[&name])
                || (chosen(&PROMPTS[..3]) && is_in(&PROMPTS[..3]))
                || (chosen(&REPLIES) && is_in(&REPLIES))
                || ((chosen(&REPLIES) || chosen(&["text"])) && is_in(&CHATS))
                || (chosen(&["text"]) && is_in(&REPLIES));
            let name = match self.columns.iter().find(|it| plain(&it.1) == name) {
                Some((part, _)) => part.clone(),
                None if is_displaced => format!("\"{key}\""),
                None => name,
            };
            let is_known =
                [&PARTS[..], &PROMPTS, &REPLIES, &CONTEXTS].concat().contains(&name.as_str());
            ensure!(
                keys.insert(name.clone(), value).is_none() || !is_known,
                "it has \"{name}\" twice"
            );
        }
        if let Some((_, column)) = self.columns.iter().find(|it| !keys.contains_key(&it.0)) {
            bail!("it has no \"{column}\", which --column names");
        }
        Ok(Record(keys))
    }

    /// Whether a row of a table names the columns of a layout.
    pub fn is_header(&self, names: &[&str]) -> bool {
        let Ok(record) = self.record(names.iter().map(|&it| (it, "")).collect()) else {
            return false;
        };
        let has = |names: &[&str]| names.iter().any(|it| record.has(it));
        has(&CHATS) || has(&["text"]) || (has(&PROMPTS) && has(&REPLIES))
    }

    /// It comes with the rest of the record.
    pub fn content(&self, value: Value) -> Result<(Content, Record)> {
        let mut record = self.record(value)?;
        let is_new = !self.is_version_2;
        let chat = CHATS.into_iter().find(|&it| record.has(it) && (is_new || it == "messages"));
        let content = if let Some(name) = chat {
            let turns = unpacked(record.take(name).1, name)?.into_iter().map(standard_turn);
            record.chat(turns.collect::<Result<_>>()?, is_new)?
        } else if is_new && let Some(names) = record.exchange_names()? {
            record.exchange(names, self.is_raw)?
        } else {
            ensure!(
                record.0.get("text").is_some_and(|it| it.is_string() || it.is_null()),
                "{NO_LAYOUT}"
            );
            Content::Text(text_of(record.take("text"))?)
        };
        Ok((content, record))
    }
}

impl Record {
    /// The keys of its prompt and its reply, if it has both.
    fn exchange_names(&self) -> Result<Option<(&'static str, &'static str)>> {
        // A table of mixed records has every column in each row.
        if !REPLIES.iter().any(|it| self.has(it) || (self.0.contains_key(*it) && !self.has("text")))
        {
            return Ok(None);
        }
        let prompt = self.only(&PROMPTS[..3], "prompt")?.or(self.only(&["input"], "prompt")?);
        Ok(prompt.zip(self.only(&REPLIES, "completion")?))
    }
}
