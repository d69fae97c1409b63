//! Encodes a chat so that only its template can make the tokens that mark turns.
//!
//! In the messages, a mark follows each character that could start such a token. The tokens are looked
//! for in the rendered text, and only then do the marks go. So the messages get the tokens of plain text.

use std::collections::{BTreeSet, HashSet};

use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use super::{Tokenizer, failure};
use crate::{Result, models::Chat};

/// Unicode keeps it for a program's own use.
const MARK: char = '\u{fdd2}';
/// As a template prints it within JSON or a list.
const ESCAPED_MARK: &str = r"\ufdd2";
/// Templates look for these in the assistant's own messages.
const OF_ASSISTANT: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|channel>", "<channel|>"];
/// No token that is looked up is longer.
const LONGEST: usize = 64;

/// A tokenizer for chats whose messages come from strangers. See [`Tokenizer::literal`].
#[derive(Clone)]
pub struct LiteralTokenizer {
    tokenizer: Tokenizer,
    /// The special tokens, and the other added ones that the template names.
    guarded: HashSet<u32>,
    starts: BTreeSet<char>,
    /// The other added tokens, such as Gemma's for tags of HTML.
    harmless: HashSet<String>,
}

impl Tokenizer {
    /// A tokenizer for which the text of a message stays text. A special token that is typed there cannot end a
    /// turn or start another.
    pub fn literal(&self) -> LiteralTokenizer {
        let is_named = |text: &str| self.template.as_ref().is_some_and(|it| it.mentions(text));
        let (mut guarded, mut starts, mut harmless) =
            (HashSet::new(), BTreeSet::new(), HashSet::new());
        for (&id, token) in self.inner.get_added_vocabulary().get_added_tokens_decoder() {
            let text = token.content.as_str();
            let sign =
                text.chars().find(|it| !it.is_alphanumeric() && !it.is_whitespace() && *it != '▁');
            if token.special || (sign.is_some() && text.len() > 2 && is_named(text)) {
                guarded.insert(id);
                starts.extend(sign.or(text.chars().next()));
            } else {
                harmless.insert(text.to_owned());
            }
        }
        LiteralTokenizer { tokenizer: self.clone(), guarded, starts, harmless }
    }
}

impl LiteralTokenizer {
    /// The text that asks for the assistant's next message. Only [`encode`](Self::encode) should get it.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let marked = chat
            .without_channels()
            .with_texts(&|text, is_assistant| self.marked(text, is_assistant));
        let text = self.tokenizer.render(&marked, true)?;
        Ok(self.starts.iter().fold(text, |text, it| {
            text.replace(&format!("{it}{ESCAPED_MARK}"), &format!("{it}{MARK}"))
        }))
    }

    fn marked(&self, text: &str, is_assistant: bool) -> String {
        let is_kept = |rest: &str| {
            let mut ends = rest[..rest.floor_char_boundary(LONGEST)].match_indices(['>', ']']);
            let whole = ends.next().map_or("", |it| &rest[..=it.0]);
            self.harmless.contains(whole) || (is_assistant && OF_ASSISTANT.contains(&whole))
        };
        let mut marked = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            marked.push(c);
            marked.extend((self.starts.contains(&c) && !is_kept(&text[at..])).then_some(MARK));
        }
        marked
    }

    /// The tokens of such a text, perhaps with more of the caller's own behind it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (inner, adds_start) = (&self.tokenizer.inner, !self.tokenizer.has_chat_template());
        let encode = || {
            let mut pieces =
                inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
            pieces.normalize(|it| {
                it.filter(|c| c != MARK);
                Ok(())
            })?;
            inner.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|it| self.plain_tokens(it.get()))?;
            inner.post_process(pieces.into_encoding(None, 0, OffsetType::None)?, None, adds_start)
        };
        Ok(encode().map_err(failure)?.get_ids().into())
    }

    /// Some vocabularies can also make a guarded token by merging its characters.
    fn plain_tokens(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.inner.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            if !self.guarded.contains(&token.id) || !word.contains(&token.value) {
                tokens.push(token);
                continue;
            }
            for c in token.value.chars() {
                tokens.extend(model.tokenize(c.encode_utf8(&mut [0; 4]))?);
            }
        }
        Ok(tokens)
    }
}
