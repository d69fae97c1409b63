//! Texts and chats in JSON: objects one after another, as in JSONL, or in arrays.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use coracle::models::{Chat, Tokenizer};
use serde_json::{Deserializer, Value};

use super::{Example, source::Source, windows};
use crate::cli::output::note;

const ROLES: [&str; 7] =
    ["system", "user", "assistant", "tool", "developer", "function", "ipython"];
/// The keys of a record that [`Chat`] reads.
const CHAT_KEYS: [&str; 4] = ["messages", "tools", "documents", "chat_template_kwargs"];
/// Without these, the assistant would learn to answer as if it had called a tool.
const CALLS: [&str; 2] = ["tool_calls", "function_call"];

/// The parser counts lines from the start of the record.
fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |it| it.0).into()
}

/// Calls `take` with the value and the text of each record.
fn for_each(source: &Source, mut take: impl FnMut(&Value, &str) -> Result<()>) -> Result<()> {
    let (mut rest, mut is_in_array) = (source.text.trim_start(), false);
    let place = |rest: &str| {
        let before = &source.text[..source.text.len() - rest.len()];
        format!("{}, line {}", source.name, before.matches('\n').count() + 1)
    };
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
                place(rest),
                cause(&error)
            ),
        };
        let (text, later) = rest.split_at(values.byte_offset());
        take(&value, text).with_context(|| place(rest))?;
        rest = later.trim_start();
        rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
    }
    ensure!(!is_in_array, "{}: its JSON array has no end, so the file is cut off", source.name);
    Ok(())
}

/// What the records hold that is not trained on.
#[derive(Default)]
struct Uses {
    /// The parts of chats that the template leaves out somewhere, and those that it shows somewhere.
    hidden: BTreeSet<String>,
    shown: BTreeSet<String>,
    beside_texts: BTreeSet<String>,
}

fn other_keys<'a>(record: &'a Value, read: &'a [&str]) -> impl Iterator<Item = String> {
    let keys = record.as_object().into_iter().flatten().filter(|it| !it.1.is_null());
    keys.filter(|it| !read.contains(&it.0.as_str())).map(|it| it.0.clone())
}

impl Uses {
    fn add(&mut self, chat: &Chat, tokenizer: &Tokenizer) {
        let render = |chat: &Chat| tokenizer.render(chat, false).ok();
        let whole = render(chat);
        for (name, variant) in chat.variants() {
            if !self.hidden.contains(&name) || !self.shown.contains(&name) {
                let is_hidden = render(&variant) == whole;
                if is_hidden { &mut self.hidden } else { &mut self.shown }.insert(name);
            }
        }
    }

    fn report(&self, source: &Source) -> Result<()> {
        if let Some(key) = CALLS.into_iter().find(|&it| self.hidden.contains(it)) {
            let extent = if self.shown.contains(key) { " in full" } else { "" };
            bail!(
                "{} has {key}, which the model's chat template does not show{extent}; choose a model \
                 whose template does, or write the calls into \"content\"",
                source.name
            );
        }
        let describe = |name: &String| match self.shown.contains(name) {
            true => format!("{name} (in part)"),
            false => name.clone(),
        };
        for (cause, names) in [
            ("the chat template does not show these", &self.hidden),
            ("these keys lie beside a \"text\"", &self.beside_texts),
        ] {
            if !names.is_empty() {
                let names: Vec<_> = names.iter().map(describe).collect();
                note(format!("{cause}, so they are not trained on: {}", names.join(", ")));
            }
        }
        Ok(())
    }
}

fn chat(text: &str) -> Result<Chat> {
    let chat: Chat = serde_json::from_str(text).map_err(|error| anyhow::anyhow!(cause(&error)))?;
    for (at, message) in (1..).zip(&chat.messages) {
        ensure!(
            ROLES.contains(&message.role.as_str()),
            "message {at}: its \"role\" is {:?}, and must be one of {}",
            message.role,
            ROLES.join(", ")
        );
    }
    ensure!(
        chat.messages.iter().any(|it| it.role == "assistant"),
        "it has no assistant's message to learn from"
    );
    Ok(chat)
}

/// The examples, and whether any is a chat. `end` follows each text.
pub fn read(
    source: &Source,
    tokenizer: &Tokenizer,
    end: Option<u32>,
    seq_len: usize,
) -> Result<(Vec<Example>, bool)> {
    let (mut all, mut uses, mut has_chats) = (Vec::new(), Uses::default(), false);
    for_each(source, |record, text| {
        if record["messages"].is_null() {
            let text = record["text"].as_str().context(
                "it needs a list \"messages\", or a string \"text\", as each record of JSON does",
            )?;
            let mut tokens = tokenizer.encode_long(text)?;
            tokens.extend(end.filter(|it| tokens.last() != Some(it)));
            all.extend(windows(&tokens, seq_len));
            uses.beside_texts.extend(other_keys(record, &["text"]));
            return Ok(());
        }
        let chat = chat(text)?;
        all.push(Example(tokenizer.encode_example(&chat)?));
        uses.add(&chat, tokenizer);
        uses.hidden.extend(other_keys(record, &CHAT_KEYS));
        has_chats = true;
        Ok(())
    })?;
    uses.report(source)?;
    Ok((all, has_chats))
}
