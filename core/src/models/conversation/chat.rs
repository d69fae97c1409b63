//! All that a chat template is given.

use minijinja::{Value, value::ValueKind};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::message::{Entries, Message, entries, set};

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
/// assert_eq!(chat.keys(), ["tools", "reasoning_content"]);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    /// Its turns.
    pub messages: Vec<Message>,
    pub(in crate::models) variables: Entries,
}

impl Chat {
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

    /// Its variables, and the keys of its messages besides `role` and `content`, that are not empty
    /// or false.
    #[doc(hidden)]
    pub fn keys(&self) -> Vec<&str> {
        let all = self.variables.iter().chain(self.messages.iter().flat_map(|it| &it.entries));
        all.filter(|it| it.1.is_true()).map(|it| it.0.as_str()).collect()
    }

    /// The same chat without one of its [`keys`](Self::keys).
    #[doc(hidden)]
    #[must_use]
    pub fn without(mut self, key: &str) -> Self {
        self.variables.retain(|it| it.0 != key);
        self.messages.iter_mut().for_each(|message| message.entries.retain(|it| it.0 != key));
        self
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
