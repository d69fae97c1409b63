//! All that a chat template is given.

use std::ops::Range;

use minijinja::{Value, value::ValueKind};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::message::{Entries, Message, WEIGHT, entries, set};

/// Messages, with the tools and other variables that a chat template takes.
///
/// It can also be read from a JSON object with `messages`, and perhaps `tools`, `documents` and
/// `chat_template_kwargs`. That keeps the order of all keys, which `serde_json::Value` does not.
///
/// ```
/// use coracle::models::{Chat, Message};
///
/// let text = r#"{"messages": [{"role": "user", "content": "When is high tide?"}],
///                "tools": [{"type": "function", "function": {"name": "tide_table"}}]}"#;
/// let mut chat = serde_json::from_str::<Chat>(text)?.with("enable_thinking", false);
/// chat.messages.push(Message::assistant("At noon.").with("reasoning_content", "Low tide was at six."));
/// assert_eq!(chat.messages.len(), 2);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    /// Its turns.
    pub messages: Vec<Message>,
    pub(in crate::models) variables: Entries,
}

/// The entries without each one that is not empty or false, and without either end of each list.
fn shortened(entries: &Entries) -> impl Iterator<Item = (String, Entries)> {
    let given = entries.iter().enumerate().filter(|(_, it)| it.1.is_true());
    given.flat_map(move |(at, (key, value))| {
        let mut all = vec![entries.clone()];
        all[0].remove(at);
        let list = value.try_iter().ok().filter(|_| value.kind() == ValueKind::Seq);
        let items: Vec<Value> = list.into_iter().flatten().collect();
        if items.len() > 1 {
            for part in [&items[1..], &items[..items.len() - 1]] {
                let mut entries = entries.clone();
                entries[at].1 = part.iter().cloned().collect();
                all.push(entries);
            }
        }
        all.into_iter().map(move |it| (key.clone(), it))
    })
}

fn changed(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match (value.kind(), value.as_str()) {
        (ValueKind::String, Some(text)) => change(text).into(),
        (ValueKind::Seq, _) => items().map(|it| changed(&it, change)).collect(),
        (ValueKind::Map, _) => Value::from_pairs(items().map(|key| {
            (changed(&key, change), changed(&value.get_item(&key).unwrap_or_default(), change))
        })),
        _ => value.clone(),
    }
}

impl Chat {
    /// With only the answer of each reply that is in gpt-oss's channels, as its template demands.
    pub(in crate::models) fn without_channels(&self) -> Self {
        let mut chat = self.clone();
        for message in &mut chat.messages {
            if message.role == "assistant" && message.content.starts_with("<|channel|>") {
                let last = message.content.split_once("<|channel|>final");
                let answer = last.and_then(|it| it.1.split_once("<|message|>"));
                message.content = answer.map_or("", |it| it.1).into();
            }
        }
        chat
    }

    /// With `change` applied to each text in it, which is told whether that is the assistant's own.
    pub(in crate::models) fn with_texts(mut self, change: &dyn Fn(&str, bool) -> String) -> Self {
        let change_all = |entries: &mut Entries| {
            entries.iter_mut().for_each(|it| {
                *it = (change(&it.0, false), changed(&it.1, &|text| change(text, false)))
            });
        };
        for message in &mut self.messages {
            message.content = change(&message.content, message.role == "assistant");
            change_all(&mut message.entries);
        }
        change_all(&mut self.variables);
        self
    }

    /// Its opening, up to the user's first message, and then some later messages.
    #[doc(hidden)]
    #[must_use]
    pub fn excerpt(&self, part: Range<usize>) -> Self {
        let opening =
            self.messages.iter().position(|it| it.role != "system").map_or(0, |it| it + 1);
        let messages = [&self.messages[..opening.min(part.start)], &self.messages[part]].concat();
        Self { messages, variables: self.variables.clone() }
    }

    /// A chat with no variables.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self { messages: messages.into(), variables: Vec::new() }
    }

    /// The same chat with a variable for the template, such as `tools` or `enable_thinking`.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Serialize) -> Self {
        set(&mut self.variables, name, value);
        self
    }

    /// Copies of it that each differ in one part, with the name of that part. A template that gives
    /// the same text for a copy does not show the part.
    #[doc(hidden)]
    pub fn variants(&self) -> impl Iterator<Item = (String, Self)> {
        let of_variables = shortened(&self.variables)
            .map(|(key, variables)| (key, Self { messages: self.messages.clone(), variables }));
        let of_messages = self.messages.iter().enumerate().flat_map(move |(at, message)| {
            let keys = shortened(&message.entries)
                .filter(|it| it.0 != WEIGHT || message.role != "assistant")
                .map(|(key, entries)| (key, Message { entries, ..message.clone() }));
            // It changes at its start, where reasoning lies that templates cut off.
            let content = (!message.content.trim().is_empty()).then(|| {
                let content = format!("\u{fffc}{}", message.content);
                let name = format!("messages of the role {}", message.role);
                (name, Message { content, ..message.clone() })
            });
            keys.chain(content).map(move |(name, message)| {
                let mut chat = self.clone();
                chat.messages[at] = message;
                (name, chat)
            })
        });
        of_variables.chain(of_messages)
    }

    fn from_value(object: &Value) -> Result<Self, String> {
        let (mut messages, mut variables) = (None, Vec::new());
        for (key, value) in entries(object).ok_or("a chat must be an object")? {
            // Data sets keep these as JSON within a string, since their shapes vary.
            let unpacked = || match value.as_str() {
                Some("") => Value::from(()),
                Some(text) => serde_json::from_str(text).unwrap_or_default(),
                None => value.clone(),
            };
            match key.as_str() {
                "messages" if value.kind() == ValueKind::Seq => messages = value.try_iter().ok(),
                "tools" | "documents" => match unpacked() {
                    none if none.is_none() => {}
                    list if list.kind() == ValueKind::Seq => variables.push((key, list)),
                    _ => return Err(format!("its \"{key}\" must be a list")),
                },
                "chat_template_kwargs" => variables.extend(
                    entries(&unpacked()).ok_or(format!("its \"{key}\" must be an object"))?,
                ),
                _ => {}
            }
        }
        let messages =
            (1..).zip(messages.ok_or("it needs a list \"messages\"")?).map(|(at, it)| {
                Message::from_value(&it).map_err(|problem| format!("message {at}: {problem}"))
            });
        Ok(Self { messages: messages.collect::<Result<_, _>>()?, variables })
    }
}

impl<'de> Deserialize<'de> for Chat {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_value(&Value::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
