//! From records to examples, with an account of what in them is not trained on.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use coracle::models::{Chat, Tokenizer};
use serde::Deserialize;
use serde_json::Value;

use super::{Example, Reader, layout::Content, source::Source, windows};
use crate::cli::output::note;

const ROLES: [&str; 7] =
    ["system", "user", "assistant", "tool", "developer", "function", "ipython"];
/// Without these, the assistant would learn to answer as if it had called a tool.
const CALLS: [&str; 2] = ["tool_calls", "function_call"];
/// Each part of a chat is tried by rendering it without that. A long chat is tried so many messages at a time.
const MOST_TRIED: usize = 16;

/// What the records hold that is not trained on.
#[derive(Default)]
struct Uses {
    /// The parts of chats that the template leaves out somewhere, and those that it shows somewhere.
    hidden: BTreeSet<String>,
    shown: BTreeSet<String>,
    beside_texts: BTreeSet<String>,
}

impl Uses {
    fn add(&mut self, chat: &Chat, tokenizer: &Tokenizer) {
        let render = |chat: &Chat| tokenizer.render(chat, false).ok();
        let (len, mut start) = (chat.messages.len(), 0);
        while start < len {
            // A part follows the user's first message, so it begins with a reply.
            let end = (start + MOST_TRIED..len)
                .find(|&at| chat.messages[at].role == "assistant")
                .unwrap_or(len);
            let part = chat.excerpt(start..end);
            let whole = render(&part);
            for (name, variant) in part.variants().filter(|_| whole.is_some()) {
                if !self.hidden.contains(&name) || !self.shown.contains(&name) {
                    let is_hidden = render(&variant) == whole;
                    if is_hidden { &mut self.hidden } else { &mut self.shown }.insert(name);
                }
            }
            start = end;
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
            ("these keys lie beside a \"text\" or a raw completion", &self.beside_texts),
        ] {
            if !names.is_empty() {
                let names: Vec<_> = names.iter().map(describe).collect();
                note(format!("{cause}, so they are not trained on: {}", names.join(", ")));
            }
        }
        Ok(())
    }
}

fn chat(value: &Value) -> Result<Chat> {
    let chat = Chat::deserialize(value)?;
    for (at, message) in (1..).zip(&chat.messages) {
        ensure!(
            ROLES.contains(&message.role.as_str()),
            "message {at}: its \"role\" is {:?}, and must be one of {}",
            message.role,
            ROLES.join(", ")
        );
    }
    Ok(chat)
}

/// Whether the assistant says anything, or calls a tool.
fn has_reply(chat: &Chat, value: &Value) -> bool {
    chat.messages.iter().enumerate().any(|(at, message)| {
        let calls = CALLS.iter().any(|&it| !value["messages"][at][it].is_null());
        message.role == "assistant" && (calls || !message.content.trim().is_empty())
    })
}

impl Reader<'_> {
    fn with_end(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode_long(text)?;
        tokens.extend(self.end.filter(|it| tokens.last() != Some(it)));
        Ok(tokens)
    }

    /// A token that reaches from the prompt into the completion is trained on.
    fn completion(&self, prompt: &str, completion: &str) -> Result<Example> {
        let (given, tokens) =
            (self.tokenizer.encode_long(prompt)?, self.with_end(&[prompt, completion].concat())?);
        let known = given.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
        Ok(Example::new(tokens.into_iter().enumerate().map(|(at, it)| (it, at >= known)).collect()))
    }

    /// The examples, and whether any is a chat. A record with nothing to learn gives an empty one.
    pub(super) fn read_records(&self, source: &Source) -> Result<(Vec<Example>, bool)> {
        let (mut all, mut uses, mut has_chats) = (Vec::new(), Uses::default(), false);
        let is_blank = |text: &str| text.trim().is_empty() && !self.layouts.is_version_2;
        source.for_each_record(&self.layouts, |record| {
            let (content, rest) = self.layouts.content(record)?;
            let is_chat = matches!(content, Content::Chat(_));
            if is_chat { &mut uses.hidden } else { &mut uses.beside_texts }
                .extend(rest.unused_keys());
            match content {
                Content::Text(text) if !is_blank(&text) => {
                    all.extend(windows(&self.with_end(&text)?, self.seq_len))
                }
                Content::Completion { prompt, completion } if !is_blank(&completion) => {
                    all.push(self.completion(&prompt, &completion)?);
                }
                Content::Chat(value) => match chat(&value)? {
                    chat if self.layouts.is_version_2 || has_reply(&chat, &value) => {
                        all.push(Example::new(self.tokenizer.encode_example(&chat)?));
                        uses.add(&chat, self.tokenizer);
                        has_chats = true;
                    }
                    _ => all.push(Example::new(Vec::new())),
                },
                _ => all.push(Example::new(Vec::new())),
            }
            Ok(())
        })?;
        uses.report(source)?;
        Ok((all, has_chats))
    }
}
