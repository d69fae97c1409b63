//! Decoding a reply while it is made.

use super::Tokenizer;
use crate::Result;

/// Turns tokens into text piece by piece, and never splits a character.
pub struct TextStream {
    tokenizer: Tokenizer,
    /// Some tokens whose text was given out, since spacing depends on them, and those held back.
    tokens: Vec<u32>,
    shown: usize,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, tokens: prompt.to_vec(), shown: prompt.len() }
    }

    /// The text that this token completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let piece = self.held_back()?;
        // The start of a character decodes as the replacement character.
        let is_unfinished = piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER);
        if is_unfinished || self.tokenizer.may_yet_clean_up(&self.tokens)? {
            return Ok(String::new());
        }
        self.tokens.drain(..self.shown);
        self.shown = self.tokens.len();
        Ok(piece)
    }

    /// The text that is still held back. An unfinished character is U+FFFD there.
    pub fn finish(self) -> Result<String> {
        self.held_back()
    }

    fn held_back(&self) -> Result<String> {
        let before = self.tokenizer.decode(&self.tokens[..self.shown])?;
        match self.tokenizer.decode(&self.tokens)?.strip_prefix(&before) {
            Some(piece) => Ok(piece.into()),
            // Bytes that are not UTF-8 can spoil the bytes before them.
            None => self.tokenizer.decode(&self.tokens[self.shown..]),
        }
    }
}
