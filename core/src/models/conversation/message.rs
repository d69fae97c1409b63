//! One message of a chat.

use minijinja::{
    Value,
    value::{Serde, ValueKind},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// Keys and their values, in the order that a template sees.
pub(super) type Entries = Vec<(String, Value)>;

/// The key that keeps a message of the assistant out of the loss, if it is 0.
pub(super) const WEIGHT: &str = "weight";

/// The entries of an object, less those that are null.
pub(super) fn entries(object: &Value) -> Option<Entries> {
    let pairs = object.as_object().filter(|_| object.kind() == ValueKind::Map)?.try_iter_pairs()?;
    Some(pairs.filter(|it| !it.1.is_none()).map(|(key, it)| (key.to_string(), it)).collect())
}

/// A string, or parts such as `{"type": "text", "text": ".."}` end to end.
fn text_of(content: &Value) -> Option<String> {
    if content.kind() != ValueKind::Seq {
        return content.as_str().map(Into::into);
    }
    let text = |part: Value| {
        part.get_attr("text").unwrap_or_default().as_str().or(part.as_str()).map(String::from)
    };
    content.try_iter().ok()?.map(text).collect()
}

pub(super) fn set(entries: &mut Entries, key: &str, value: impl Serialize) {
    // The way through JSON makes a list of what serde takes for a tuple, such as an array.
    let json = serde_json::to_string(&value).and_then(|it| serde_json::from_str(&it));
    let value: Value = json.unwrap_or_else(|_| Serde(value).into());
    entries.retain(|it| it.0 != key);
    entries.extend((!value.is_none()).then(|| (key.into(), value)));
}

/// One message of a chat.
///
/// It can also be read from JSON. Each of its keys then reaches the chat template, in the order of
/// the text, and one that is null counts as absent. A content in parts of text is joined.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// The text.
    pub content: String,
    /// The entries for the two fields only keep their places, and have no value.
    pub(super) entries: Entries,
}

impl Message {
    fn new(role: &str, content: String) -> Self {
        let entries = ["role", "content"].map(|it| (it.into(), Value::UNDEFINED)).into();
        Self { role: role.into(), content, entries }
    }

    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// What a tool answered.
    pub fn tool(content: impl Into<String>) -> Self {
        Self::new("tool", content.into())
    }

    /// The same message with another key for the chat template, such as `tool_calls` or
    /// `reasoning_content`.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        set(&mut self.entries, key, value);
        self
    }

    /// Whether its weight is 1 or 0, unless it is neither.
    pub(in crate::models) fn is_trained_on(&self) -> Option<bool> {
        let Some((_, weight)) = self.entries.iter().find(|it| it.0 == WEIGHT) else {
            return Some(true);
        };
        match weight.to_string().to_lowercase().as_str() {
            "0" | "0.0" | "false" => Some(false),
            "1" | "1.0" | "true" => Some(true),
            _ => None,
        }
    }

    /// As a template sees it.
    pub(in crate::models) fn to_value(&self) -> Value {
        let entries = self.entries.iter().map(|(key, value)| match key.as_str() {
            "role" if value.is_undefined() => ("role", self.role.as_str().into()),
            "content" if value.is_undefined() => ("content", self.content.as_str().into()),
            key => (key, value.clone()),
        });
        let is_added = !self.content.is_empty() && self.entries.iter().all(|it| it.0 != "content");
        Value::from_pairs(
            entries.chain(is_added.then(|| ("content", self.content.as_str().into()))),
        )
    }

    pub(super) fn from_value(object: &Value) -> Result<Self, &'static str> {
        let mut entries = entries(object).ok_or("it must be an object")?;
        let mut take = |key| {
            let entry = entries.iter_mut().find(|it| it.0 == key)?;
            Some(text_of(&std::mem::take(&mut entry.1)))
        };
        let role = take("role").flatten().ok_or("its \"role\" must be a string")?;
        let content = match take("content") {
            Some(Some(content)) => content,
            // One that only calls a tool has none.
            None if role == "assistant" && entries.iter().any(|it| it.1.is_true()) => String::new(),
            _ => {
                return Err(
                    "its \"content\" must be a string, or a list of parts that are all text",
                );
            }
        };
        Ok(Self { role, content, entries })
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_value().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_value(&Value::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
