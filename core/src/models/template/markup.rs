//! Strings that are marked `safe`. In Jinja, such a string escapes what is put into it, and what is
//! made from it is safe too.

use minijinja::{
    Error, Value,
    value::{Tuple, ValueKind},
};

use super::printing::text;

pub fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")];
    entities.iter().fold(text.into(), |text, (from, to)| text.replace(from, to))
}

/// Its text, escaped unless it is safe.
pub fn escaped(value: &Value) -> Result<String, Error> {
    if value.is_safe() { text(value) } else { Ok(escape(&text(value)?)) }
}

pub fn joined(a: &Value, b: &Value) -> Result<Value, Error> {
    Ok(Value::from_safe_string(escaped(a)? + &escaped(b)?))
}

/// `made`, with the strings in it marked if `origin` is.
pub fn like(origin: &Value, made: Value) -> Result<Value, Error> {
    let mark = |it: Value| it.as_str().map(|it| Value::from_safe_string(it.into())).unwrap_or(it);
    Ok(match made.kind() {
        _ if !origin.is_safe() => made,
        _ if made.is_tuple() => Tuple::from(made.try_iter()?.map(mark).collect::<Vec<_>>()).into(),
        ValueKind::Seq => made.try_iter()?.map(mark).collect(),
        _ => mark(made),
    })
}

/// The arguments for a method of a safe string, with those escaped that become part of the result.
pub fn arguments(method: &str, given: &[Value]) -> Result<Vec<Value>, Error> {
    let mut arguments = given.to_vec();
    match (method, &mut arguments[..]) {
        ("replace" | "ljust" | "rjust" | "center", [_, new, ..]) => *new = escaped(new)?.into(),
        ("join", [items]) => {
            *items = items.try_iter()?.map(|it| escaped(&it)).collect::<Result<_, _>>()?;
        }
        _ => {}
    }
    Ok(arguments)
}
