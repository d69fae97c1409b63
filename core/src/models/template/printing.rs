//! Values as text, the way Python's `str`, `repr` and `json.dumps` write them.

use std::fmt::Write;

use minijinja::{Error, State, Value, value::ValueKind};

use super::{
    arguments::{bind, indent, is_absent, repeat, string},
    invalid,
};

/// A template can build a value that holds itself.
const MAX_DEPTH: usize = 200;
/// It can also build one that holds another a billion times.
const MAX_BYTES: usize = 1 << 28;

fn check_size(out: &str, depth: usize) -> Result<(), Error> {
    let fits = depth <= MAX_DEPTH && out.len() <= MAX_BYTES;
    if fits { Ok(()) } else { Err(invalid("a value is too large to print")) }
}

fn as_float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| value.clone().try_into().ok())?
}

/// Rust and Python choose the same digits, and take to an exponent at the same sizes.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}").to_ascii_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// Python's `str`.
pub fn text(value: &Value) -> Result<String, Error> {
    if value.is_undefined() || value.as_str().is_some() {
        return Ok(value.to_string());
    }
    repr(value)
}

/// Python's `repr`.
pub fn repr(value: &Value) -> Result<String, Error> {
    let mut out = String::new();
    write_repr(&mut out, value, 0)?;
    Ok(out)
}

fn write_repr(out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    check_size(out, depth)?;
    let [open, close] = match value.kind() {
        ValueKind::Map => ["{", "}"],
        _ if value.is_tuple() => ["(", if value.len() == Some(1) { ",)" } else { ")" }],
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        ValueKind::String if value.is_safe() => {
            out.push_str("Markup(");
            write_quoted(out, string(value)?)?;
            return Ok(out.write_char(')')?);
        }
        ValueKind::String => return write_quoted(out, string(value)?),
        ValueKind::Undefined => return Ok(out.write_str("Undefined")?),
        _ => return Ok(out.write_str(&as_float(value).map_or_else(|| value.to_string(), float))?),
    };
    out.push_str(open);
    for (at, item) in value.try_iter()?.enumerate() {
        out.push_str(if at > 0 { ", " } else { "" });
        write_repr(out, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            out.push_str(": ");
            write_repr(out, &value.get_item(&item)?, depth + 1)?;
        }
    }
    Ok(out.write_str(close)?)
}

pub fn is_printable(c: char) -> bool {
    // Rust escapes the same characters as Python, but for accents at the start of a string.
    c.is_ascii_graphic() || format!("a{c}").escape_debug().count() == 2
}

fn write_quoted(out: &mut String, text: &str) -> Result<(), Error> {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('\n' | '\r' | '\t' | '\\', _) => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..0x10000) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    Ok(out.write_char(quote)?)
}

struct Json<'a> {
    out: String,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    between_items: &'a str,
    after_key: &'a str,
}

/// transformers' `tojson`, which is `json.dumps` with its own order of arguments.
pub fn to_json(state: &State<'_, '_>, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let [is_ascii, width, separators, sorts_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = (!is_absent(&width)).then(|| indent(state, &width)).transpose()?;
    let separators: Vec<_> = separators.try_iter()?.take(3).collect();
    let (between_items, after_key) = match &separators[..] {
        [] => (if indent.is_some() { "," } else { ", " }, ": "),
        [items, key] => (string(items)?, string(key)?),
        _ => return Err(invalid("tojson takes two separators")),
    };
    let (out, is_ascii, sorts_keys) = (String::new(), is_ascii.is_true(), sorts_keys.is_true());
    let mut json = Json { out, is_ascii, sorts_keys, indent, between_items, after_key };
    json.value(state, value, 0)?;
    Ok(json.out.into())
}

fn json_scalar(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), as_float(value)) {
        (_, Some(number)) => float(number).replace("inf", "Infinity").replace("nan", "NaN"),
        (ValueKind::None, _) => "null".into(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::Number | ValueKind::String, _) => value.to_string(),
        (kind, _) => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    })
}

impl Json<'_> {
    fn value(&mut self, state: &State<'_, '_>, value: &Value, depth: usize) -> Result<(), Error> {
        check_size(&self.out, depth)?;
        let is_map = match value.kind() {
            ValueKind::Map => true,
            ValueKind::Seq | ValueKind::Iterable => false,
            ValueKind::String => return self.string(string(value)?),
            _ => return Ok(self.out.write_str(&json_scalar(value)?)?),
        };
        let items: Vec<_> = match is_map && self.sorts_keys {
            true => {
                value.try_iter()?.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
            }
            false => value.try_iter()?.collect(),
        };
        self.out.push(if is_map { '{' } else { '[' });
        for (at, item) in items.iter().enumerate() {
            self.out.push_str(if at > 0 { self.between_items } else { "" });
            self.new_line(state, depth + 1)?;
            if is_map {
                self.string(&json_scalar(item)?)?;
                self.out.push_str(self.after_key);
                self.value(state, &value.get_item(item)?, depth + 1)?;
            } else {
                self.value(state, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(state, depth)?;
        }
        Ok(self.out.write_char(if is_map { '}' } else { ']' })?)
    }

    fn new_line(&mut self, state: &State<'_, '_>, depth: usize) -> Result<(), Error> {
        let Some(indent) = &self.indent else { return Ok(()) };
        Ok(write!(self.out, "\n{}", repeat(state, indent, depth as i64)?)?)
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.is_ascii && c > '~' {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    write!(self.out, "\\u{unit:04x}")?;
                }
            } else {
                self.out.push(c);
            }
        }
        Ok(())
    }
}
