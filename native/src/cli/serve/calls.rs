//! Reads a model's calls of tools, in the notation of any of the families.

use serde_json::{Deserializer, Map, Value, json};

use super::tools::Tools;

const GEMMA_QUOTE: &str = "<|\"|>";

#[derive(Debug, PartialEq)]
pub struct Call {
    pub name: String,
    /// An object.
    pub arguments: Value,
}

/// It is `None` unless all of the text is calls of these tools.
pub fn parse(text: &str, tools: &Tools) -> Option<Vec<Call>> {
    let text = text.trim();
    let calls = of_json(text)
        .or_else(|| of_tags(text, tools))
        .or_else(|| of_name_and_object(text))
        .or_else(|| of_python(text))?;
    let is_sound = |it: &Call| it.arguments.is_object() && tools.parameters(&it.name).is_some();
    Some(calls).filter(|all| !all.is_empty() && all.iter().all(is_sound))
}

/// `{"name": "f", "arguments": {"a": 1}}`, perhaps several or in a list. Llama says `parameters`.
fn of_json(text: &str) -> Option<Vec<Call>> {
    let values: Vec<Value> =
        Deserializer::from_str(text).into_iter().collect::<Result<_, _>>().ok()?;
    let call = |it: &Value| {
        let arguments = match it.get("arguments").or_else(|| it.get("parameters"))? {
            Value::String(packed) => serde_json::from_str(packed).ok()?,
            object => object.clone(),
        };
        Some(Call { name: it["name"].as_str()?.into(), arguments })
    };
    values
        .iter()
        .flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice))
        .map(call)
        .collect()
}

/// Qwen's `<function=f><parameter=a>1</parameter></function>`. Only the schema tells a number from a text.
fn of_tags(text: &str, tools: &Tools) -> Option<Vec<Call>> {
    let (name, body) =
        text.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let mut arguments = Map::new();
    for parameter in body.split("<parameter=").skip(1) {
        let (key, value) = parameter.trim_end().strip_suffix("</parameter>")?.split_once('>')?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let is_text = takes_text(tools.parameters(name)?, key);

        let parsed = serde_json::from_str(value).ok().or_else(|| loose_json(value));
        arguments.insert(key.into(), parsed.filter(|_| !is_text).unwrap_or_else(|| value.into()));
    }
    Some(vec![Call { name: name.into(), arguments: arguments.into() }])
}

fn takes_text(parameters: &Value, key: &str) -> bool {
    let own = &parameters["properties"][key];
    [own].into_iter().chain(own["anyOf"].as_array().into_iter().flatten()).any(|schema| {
        let target =
            schema["$ref"].as_str().and_then(|it| parameters.pointer(it.strip_prefix('#')?));
        let kind = &target.unwrap_or(schema)["type"];
        kind == "string" || kind.as_array().is_some_and(|it| it.contains(&json!("string")))
    })
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "_-.+".contains(c)
}

/// Mistral's `f[ARGS]{"a": 1}`, gpt-oss's `f json<|message|>{"a": 1}` and Gemma's `call:f{a:1}`.
fn of_name_and_object(text: &str) -> Option<Vec<Call>> {
    let text = text.strip_prefix("call:").unwrap_or(text);
    let (name, object) = (&text[..text.find(|it| !is_in_name(it))?], &text[text.find('{')?..]);
    let arguments = serde_json::from_str(object).ok().or_else(|| loose_json(object))?;
    Some(vec![Call { name: name.into(), arguments }]).filter(|_| !name.is_empty())
}

/// `[f(a=1), g(b='x')]`
fn of_python(text: &str) -> Option<Vec<Call>> {
    let call = |it: &Value| {
        let (name, arguments) = it.as_object()?.iter().next()?;
        Some(Call { name: name.clone(), arguments: arguments.clone() })
    };
    loose_json(text)?.as_array()?.iter().map(call).collect()
}

/// A value with bare keys, other quotes or Python's constants. `f(a=1)` is `{"f": {"a": 1}}`.
fn loose_json(mut rest: &str) -> Option<Value> {
    let mut json = String::new();
    while let Some(c) = rest.chars().next() {
        if let Some(quoted) = rest.strip_prefix(GEMMA_QUOTE) {
            let text;
            (text, rest) = quoted.split_once(GEMMA_QUOTE)?;
            json += &json!(text).to_string();
        } else if c == '"' || c == '\'' {
            rest = copy_string(&rest[1..], c, &mut json)?;
        } else if is_in_name(c) {
            let word;
            (word, rest) = rest.split_at(rest.find(|it| !is_in_name(it)).unwrap_or(rest.len()));
            json += &match (word, rest.trim_start().chars().next()) {
                (_, Some(':' | '=')) => format!("\"{word}\""),
                (_, Some('(')) => format!("{{\"{word}\":"),
                ("None", _) => "null".into(),
                _ => word.to_lowercase(),
            };
        } else {
            let (sign, later) = rest.split_at(c.len_utf8());
            json += match sign {
                "=" => ":",
                "(" => "{",
                ")" => "}}",
                _ => sign,
            };
            rest = later;
        }
    }
    serde_json::from_str(&json).ok()
}

/// Writes the text up to its closing quote as a string of JSON, and gives what follows.
fn copy_string<'a>(text: &'a str, quote: char, json: &mut String) -> Option<&'a str> {
    let mut chars = text.chars();
    json.push('"');
    loop {
        match chars.next()? {
            c if c == quote => break,
            '"' => *json += "\\\"",
            '\n' => *json += "\\n",
            '\\' => match chars.next()? {
                '\'' => json.push('\''),
                escaped => json.extend(['\\', escaped]),
            },
            c => json.push(c),
        }
    }
    json.push('"');
    Some(chars.as_str())
}
