//! Records in JSON: objects one after another, as in JSONL, or in arrays.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Deserializer, Value};

use super::source::Source;

/// The parser counts lines from the start of the record.
fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |it| it.0).into()
}

/// Calls `take` with each record.
pub fn for_each(source: &Source, mut take: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let (mut rest, mut is_in_array) = (source.text.trim_start(), false);
    while !rest.is_empty() {
        if let Some(inner) = rest.strip_prefix(if is_in_array { ']' } else { '[' }) {
            (rest, is_in_array) = (inner.trim_start(), !is_in_array);
            continue;
        }
        let mut values = Deserializer::from_str(rest).into_iter::<Value>();
        let value = match values.next().transpose() {
            Ok(value) => value.unwrap_or_default(),
            Err(error) => bail!(
                "{}: this is not JSON ({}); the file must hold whole objects, one after another or \
                 in an array",
                source.place_of(rest),
                cause(&error)
            ),
        };
        let later = &rest[values.byte_offset()..];
        take(value).with_context(|| source.place_of(rest))?;
        rest = later.trim_start();
        rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
    }
    ensure!(!is_in_array, "{}: its JSON array has no end, so the file is cut off", source.name);
    Ok(())
}
