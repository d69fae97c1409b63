//! Data as runs of version 1 read it. Their checkpoints hold a hash of the tokens, so none of this may
//! change: blank lines are left out, a table is prose, and a message is its role and its content.

use std::{
    fs,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use crate::{Folder, LocalModel, Wait};
use anyhow::{Context, Result};
use coracle::models::{GgufModel, Message, Version1Tokenizer};
use serde_json::Value;

use super::{Example, Examples, source::Source, windows};

const SECONDS_IN_A_DAY: u64 = 86_400;
/// The search for a run's day reads the data once for each day, and gives up after so many bytes.
const SEARCH_BYTES: usize = 1 << 27;

/// The base with the tokenizer that version 1 made of it, if it is a GGUF file.
pub fn gguf(base: &LocalModel) -> Result<Option<GgufModel>> {
    let path = base.path();
    let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| path.is_file())
    else {
        return Ok(None);
    };
    let model = GgufModel::open(&Folder::new(folder), &name.to_string_lossy()).wait()?;
    Ok(Some(model.with_version_1_tokenizer()))
}

fn message(value: &Value) -> Option<Message> {
    let mut message = Message::user(value["content"].as_str()?);
    message.role = value["role"].as_str()?.into();
    Some(message)
}

fn read(
    source: &Source,
    tokenizer: &Version1Tokenizer,
    seq_len: usize,
    time: i64,
) -> Result<Examples> {
    let opens_object = |line: &str| {
        line.trim_start().strip_prefix('{').is_some_and(|it| it.trim_start().starts_with('"'))
    };
    if !source.lines().next().is_some_and(|first| source.is_named_json() || opens_object(first)) {
        let text: String = source.lines().flat_map(|line| [line, "\n"]).collect();
        return Ok(Examples::new(
            windows(&tokenizer.encode_long(&text)?, seq_len).collect(),
            false,
            seq_len,
        ));
    }
    let (mut all, mut has_chats) = (Vec::new(), false);
    for line in source.lines() {
        let other = || format!("{} is not the data that the run had", source.name);
        let record: Value = serde_json::from_str(line).with_context(other)?;
        if let (Some(text), None) = (record["text"].as_str(), record.get("messages")) {
            let mut tokens = tokenizer.encode_long(text)?;
            tokens.extend(tokenizer.end_token);
            all.extend(windows(&tokens, seq_len));
            continue;
        }
        let messages: Option<Vec<_>> =
            record["messages"].as_array().and_then(|it| it.iter().map(message).collect());
        all.push(Example::new(tokenizer.encode_chat(&messages.with_context(other)?, time)?));
        has_chats = true;
    }
    Ok(Examples::new(all, has_chats, seq_len))
}

/// The times on which a run may have started, the likeliest first. Its logs have that in their names.
fn likely_times(checkpoint: &Path, days: usize) -> Vec<i64> {
    let seconds = |it: SystemTime| it.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let logs = fs::read_dir(checkpoint.with_file_name("logs")).into_iter().flatten().flatten();
    let logged = logs.filter_map(|it| it.file_name().to_str()?.split('.').nth(3)?.parse().ok());
    let saved = fs::metadata(checkpoint).and_then(|it| it.modified()).map(seconds);
    let known: Vec<u64> = logged.chain(saved).chain([seconds(SystemTime::now())]).collect();
    let mut times = Vec::new();
    for back in 0..days as u64 {
        for day in known.iter().map(|it| (it / SECONDS_IN_A_DAY).saturating_sub(back)) {
            let time = (day * SECONDS_IN_A_DAY).saturating_mul(1_000_000).cast_signed();
            times.extend((!times.contains(&time)).then_some(time));
        }
    }
    times
}

/// Such a run did not note the day that its chat template showed. Unless that is `known` by now, it is
/// found as the one that gives the run's `hash`, and returned.
pub fn read_as_it_was(
    source: &Source,
    tokenizer: &Version1Tokenizer,
    seq_len: usize,
    (checkpoint, hash, known): (&Path, &str, Option<i64>),
) -> Result<(Examples, Option<i64>)> {
    let examples = read(source, tokenizer, seq_len, known.unwrap_or(0))?;
    if known.is_some() || !tokenizer.shows_time() || !examples.has_chats {
        return Ok((examples, known));
    }
    let days = (SEARCH_BYTES / source.text.len()).clamp(3, 2000);
    for time in likely_times(checkpoint, days) {
        let examples = read(source, tokenizer, seq_len, time)?;
        if examples.fingerprint() == hash {
            return Ok((examples, Some(time)));
        }
    }
    Ok((examples, None))
}
