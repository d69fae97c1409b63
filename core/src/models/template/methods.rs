//! The methods of Python's strings, lists and dicts, where minijinja's lack one or differ.

use minijinja::{
    Error, State, Value,
    value::{Tuple, ValueKind},
};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::{
    arguments::{bind, integer, is_absent, optional_string, repeat, string},
    format, invalid, markup, operators, printing,
};

pub fn call(
    state: &mut State<'_, '_>,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if method == operators::SUBSCRIPT {
        return operators::subscript(state, value, arguments);
    }
    if let Some(text) = value.as_str() {
        if method == "format" {
            return format::with_braces(state, value, arguments);
        }
        let escaped = value.is_safe().then(|| markup::arguments(method, arguments)).transpose()?;
        let arguments = escaped.as_deref().unwrap_or(arguments);
        let result = match of_string(state, text, method, arguments)? {
            Some(result) => result,
            None => unknown_method_callback(state, value, method, arguments)?,
        };
        return markup::like(value, result);
    }
    match (value.kind(), method) {
        // Nothing can change a list or a dict.
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index") => {
            let [item] = bind(arguments, [""])?;
            let at = value.try_iter()?.position(|it| it == item);
            at.map(Value::from).ok_or_else(|| invalid(format!("{item:?} is not in the list")))
        }
        // A slice or a sum of lists is a list in Python.
        (ValueKind::Iterable, _) => {
            unknown_method_callback(state, &value.try_iter()?.collect(), method, arguments)
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

/// `None` leaves the method to minijinja.
fn of_string(
    state: &State<'_, '_>,
    text: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Option<Value>, Error> {
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = bind(arguments, ["chars"])?;
            let chars = optional_string(&chars)?;
            let goes = |c| chars.map_or_else(|| is_space(c), |it| it.contains(c));
            let text = if method == "rstrip" { text } else { text.trim_start_matches(goes) };
            if method == "lstrip" { text } else { text.trim_end_matches(goes) }.into()
        }
        "split" | "rsplit" => split(text, method == "rsplit", arguments)?,
        "splitlines" => {
            let [keeps_ends] = bind(arguments, ["keepends"])?;
            lines(text, keeps_ends.is_true()).into_iter().collect()
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, [""])?;
            let separator = string(&separator)?;
            let (parts, whole) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Tuple::from(parts.map_or(whole, |it| [it.0, separator, it.1]).map(Value::from)).into()
        }
        "removeprefix" | "removesuffix" => {
            let [part] = bind(arguments, [""])?;
            let (part, is_prefix) = (string(&part)?, method == "removeprefix");
            let rest = if is_prefix { text.strip_prefix(part) } else { text.strip_suffix(part) };
            rest.unwrap_or(text).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, arguments)?
        }
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, method, arguments)?.into(),
        "expandtabs" => {
            let (mut out, mut column) = (String::new(), 0);
            let size = integer(&bind(arguments, ["tabsize"])?[0], 8)?;
            for c in text.chars() {
                if c == '\t' {
                    out += &repeat(state, " ", size - column % size.max(1))?;
                } else {
                    out.push(c);
                }
                column = if "\t\n\r".contains(c) { 0 } else { column + 1 };
            }
            out.into()
        }
        "title" => title(text).into(),
        "swapcase" => {
            let swap = |it: &str| match it.starts_with(char::is_uppercase) {
                true => it.to_lowercase(),
                false => it.to_uppercase(),
            };
            text.matches(|_| true).map(swap).collect::<String>().into()
        }
        "casefold" => text.to_uppercase().to_lowercase().replace('ς', "σ").into(),
        "istitle" => (text.contains(is_cased) && title(text) == text).into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isprintable" => text.chars().all(printing::is_printable).into(),
        "isdecimal" | "isdigit" => {
            let counts =
                |c| is_decimal(c) || method == "isdigit" && "⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉".contains(c);
            (!text.is_empty() && text.chars().all(counts)).into()
        }
        "isidentifier" => {
            let is_word = text.chars().all(|it| it.is_alphanumeric() || it == '_');
            (is_word && text.starts_with(|it: char| !it.is_numeric())).into()
        }
        _ => return Ok(None),
    }))
}

/// The digits of ASCII, of Arabic, of the scripts from Devanagari to Tibetan, and the wide ones.
fn is_decimal(c: char) -> bool {
    match c {
        '0'..='9' | '٠'..='٩' | '۰'..='۹' | '๐'..='๙' | '໐'..='໙' | '༠'..='༩' | '０'..='９' => {
            true
        }
        '\u{900}'..='\u{dff}' => (0x66..0x70).contains(&(u32::from(c) % 0x80)),
        _ => false,
    }
}

/// A word is a run of letters that have a case.
fn title(text: &str) -> String {
    let capitalise = |word: &str| {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        first.to_uppercase() + &rest.to_lowercase()
    };
    text.split_inclusive(|it| !is_cased(it)).map(capitalise).collect()
}

pub fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let mut lines = Vec::new();
    let is_end =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    while let Some((at, end)) = text.match_indices(is_end).next() {
        let next = at + if text[at..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(&text[..if keeps_ends { next } else { at }]);
        text = &text[next..];
    }
    lines.extend(Some(text).filter(|it| !it.is_empty()));
    lines
}

fn split(mut text: &str, is_from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
    let separator = optional_string(&separator)?;
    let most = usize::try_from(integer(&most, -1)?).unwrap_or(usize::MAX);
    let mut parts = Vec::new();
    loop {
        let cut = match (separator, is_from_end) {
            (Some(""), _) => return Err(invalid("the separator is empty")),
            (Some(separator), false) => text.split_once(separator),
            (Some(separator), true) => text.rsplit_once(separator),
            (None, false) => {
                text = text.trim_start_matches(is_space);
                text.split_once(is_space)
            }
            (None, true) => {
                text = text.trim_end_matches(is_space);
                text.rsplit_once(is_space)
            }
        };
        let Some((left, right)) = cut.filter(|_| parts.len() < most) else { break };
        parts.push(if is_from_end { right } else { left });
        text = if is_from_end { left } else { right };
    }
    parts.extend(Some(text).filter(|it| separator.is_some() || !it.is_empty()));
    if is_from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// The methods that take a text to look for, a start and an end. Those count characters.
fn search(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(arguments, ["", "", ""])?;
    let byte = |index: &Value, default| -> Result<usize, Error> {
        if is_absent(index) {
            return Ok(default);
        }
        let mut places = text.char_indices().map(|it| it.0);
        Ok(match integer(index, 0)? {
            index @ 0.. => places.nth(index as usize).unwrap_or(text.len()),
            index => places.nth_back(!index as usize).unwrap_or(0),
        })
    };
    let start = byte(&start, 0)?;
    let part = &text[start..byte(&end, text.len())?.max(start)];
    if method.ends_with("with") {
        let choices: Vec<_> = match wanted.kind() {
            ValueKind::Seq => wanted.try_iter()?.collect(),
            _ => vec![wanted],
        };
        let choices = choices.iter().map(string).collect::<Result<Vec<_>, _>>()?;
        let fits =
            |it| if method == "endswith" { part.ends_with(it) } else { part.starts_with(it) };
        return Ok(choices.into_iter().any(fits).into());
    }
    let wanted = string(&wanted)?;
    if method == "count" {
        return Ok(part.matches(wanted).count().into());
    }
    match if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) } {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid(format!("{wanted:?} is not in the string"))),
    }
}

fn pad(
    state: &State<'_, '_>,
    text: &str,
    method: &str,
    arguments: &[Value],
) -> Result<String, Error> {
    let [width, fill] = bind(arguments, ["width", ""])?;
    let width = integer(&width, 80)?.max(0);
    let lacking = (width - text.chars().count() as i64).max(0);
    let fill = optional_string(&fill)?.unwrap_or(if method == "zfill" { "0" } else { " " });
    let before = match method {
        "ljust" => 0,
        "center" => lacking / 2 + (lacking & width & 1),
        _ => lacking,
    };
    let (sign, text) = text.split_at((method == "zfill" && text.starts_with(['+', '-'])).into());
    Ok([sign, &repeat(state, fill, before)?, text, &repeat(state, fill, lacking - before)?]
        .concat())
}
