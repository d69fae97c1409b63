//! The tools of a request: how the model is shown them, and held to them.

use coracle::models::{Chat, Message, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{error::ApiError, routes::fields};

#[derive(Deserialize)]
struct Fields {
    #[serde(default)]
    tools: Vec<Value>,
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
}

#[derive(Clone, Default)]
pub struct Tools {
    /// Those that the model may call, as the request has them.
    offered: Vec<Value>,
    must_call: bool,
    pub allows_several: bool,
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}

impl Tools {
    pub fn of(body: &Value) -> Result<Self, ApiError> {
        let Fields { tools: mut offered, tool_choice, parallel_tool_calls } = fields(body)?;
        if !offered.iter().all(|it| name_of(it).is_some()) {
            return Err(ApiError::invalid(
                "tools",
                "each tool must have a `function` with a `name`",
            ));
        }
        let must_call = !(tool_choice.is_null() || tool_choice == "auto" || tool_choice == "none");
        if tool_choice == "none" || (must_call && tool_choice != "required") {
            offered.retain(|it| name_of(it) == name_of(&tool_choice));
        }
        if must_call && offered.is_empty() {
            let problem =
                "tool_choice must be none or auto, or with `tools` be required or name one of them";
            return Err(ApiError::invalid("tool_choice", problem));
        }
        Ok(Self { offered, must_call, allows_several: parallel_tool_calls.unwrap_or(true) })
    }

    pub fn is_empty(&self) -> bool {
        self.offered.is_empty()
    }

    /// The schema of a tool's arguments, if there is such a tool.
    pub fn parameters(&self, name: &str) -> Option<&Value> {
        self.offered
            .iter()
            .find(|it| name_of(it) == Some(name))
            .map(|it| &it["function"]["parameters"])
    }

    /// What a reply is held to, if it must be a call or must have the request's `format`.
    pub fn schema(&self, format: Option<Value>) -> Option<Value> {
        if self.is_empty() || (!self.must_call && format.is_none()) {
            return format;
        }
        let mut parts = Map::new();
        let mut refer = |mut part: Value| {
            let place = format!("#/$defs/{}", parts.len());
            move_references(&mut part, &place);
            parts.insert(parts.len().to_string(), part);
            json!({ "$ref": place })
        };
        let mut choices: Vec<_> =
            format.filter(|_| !self.must_call).map(&mut refer).into_iter().collect();
        for tool in &self.offered {
            let mut arguments =
                tool["function"]["parameters"].as_object().cloned().unwrap_or_default();
            arguments.entry("type").or_insert("object".into());
            // A function would not know what to do with others. These keys would name more elsewhere.
            if !["$ref", "allOf", "anyOf", "oneOf"].iter().any(|it| arguments.contains_key(*it)) {
                arguments.entry("additionalProperties").or_insert(false.into());
            }
            choices.push(json!({
                "type": "object",
                "properties": { "name": { "const": name_of(tool) }, "arguments": refer(arguments.into()) },
                "required": ["name", "arguments"],
                "additionalProperties": false,
            }));
        }
        Some(json!({ "anyOf": choices, "$defs": parts }))
    }

    /// Gives them to the template. If that has no place for tools, they and earlier calls are written into the
    /// messages, which `given` has as JSON.
    pub fn shown_in(&self, mut chat: Chat, given: &[Value], tokenizer: &Tokenizer) -> Chat {
        if self.is_empty()
            && given.iter().all(|it| it["role"] != "tool" && it["tool_calls"].is_null())
        {
            return chat;
        }
        if has_place_for_tools(tokenizer) {
            return chat.with("tools", Some(&self.offered).filter(|it| !it.is_empty()));
        }
        for (message, given) in chat.messages.iter_mut().zip(given) {
            if message.role == "tool" {
                *message = Message::user(format!(
                    "<tool_response>\n{}\n</tool_response>",
                    message.content
                ));
            }
            for call in given["tool_calls"].as_array().into_iter().flatten() {
                let call =
                    json!({ "name": name_of(call), "arguments": call["function"]["arguments"] });
                *message = Message::assistant(format!(
                    "{}<tool_call>\n{call}\n</tool_call>",
                    message.content
                ));
            }
        }
        if !self.is_empty() {
            let list: String =
                self.offered.iter().map(|it| format!("{}\n", it["function"])).collect();
            let form = r#"<tool_call>{"name": "its name", "arguments": {...}}</tool_call>"#;
            let manual =
                format!("You may call these functions:\n{list}To call one, answer with {form}\n\n");
            chat.messages[0].content.insert_str(0, &manual);
        }
        chat
    }
}

fn has_place_for_tools(tokenizer: &Tokenizer) -> bool {
    const NAME: &str = "some_probe";
    let parameters = json!({ "type": "object", "properties": {}, "required": [] });
    let tool = json!({ "type": "function", "function": { "name": NAME, "description": "?", "parameters": parameters } });
    let chat = Chat::new([Message::user("?")]).with("tools", [tool]);
    tokenizer.render(&chat, true).is_ok_and(|it| it.contains(NAME))
}

/// For a schema that becomes a part of another, at this place.
fn move_references(schema: &mut Value, place: &str) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|it| move_references(it, place)),
        Value::Object(entries) => {
            for (key, value) in entries {
                match value.as_str().and_then(|it| it.strip_prefix('#')).filter(|_| key == "$ref") {
                    Some(path) => *value = format!("{place}{path}").into(),
                    None => move_references(value, place),
                }
            }
        }
        _ => {}
    }
}
