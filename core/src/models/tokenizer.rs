//! Between text and tokens.

use serde_json::Map;

use super::{Message, template::Template};
use crate::{
    Error, Result,
    formats::{Files, damaged, read_json, read_text},
};

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Template>,
}

fn failure(error: tokenizers::Error) -> Error {
    Error::Model(format!("the tokenizer failed: {error}"))
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and the chat template from `chat_template.jinja` or
    /// `tokenizer_config.json`.
    pub async fn load(files: &dyn Files) -> Result<Self> {
        let (json, source) = read_text(files, "tokenizer.json").await?.ok_or_else(|| {
            Error::file(
                files.name(),
                "it has no tokenizer.json; transformers' save_pretrained writes one",
            )
        })?;
        let mut inner: tokenizers::Tokenizer =
            json.parse().map_err(|error| damaged(source.name(), error))?;
        // Settings left over from training would cut or pad a prompt silently.
        inner.with_padding(None).with_truncation(None).map_err(failure)?;

        let mut config: Map<_, _> =
            read_json(files, "tokenizer_config.json").await?.unwrap_or_default();
        // Older checkpoints name their special tokens in a file of their own, which then prevails.
        let older: Map<_, _> =
            read_json(files, "special_tokens_map.json").await?.unwrap_or_default();
        let is_older = !config.contains_key("added_tokens_decoder");
        for (key, token) in older {
            if is_older || !config.contains_key(&key) {
                config.insert(key, token);
            }
        }
        let own_file = read_text(files, "chat_template.jinja").await?.map(|(text, _)| text);
        Ok(Self { inner, template: Template::new(own_file, &config.into()) })
    }

    /// Whether the model has a chat template.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The same tokenizer without its chat template.
    #[must_use]
    pub fn without_chat_template(self) -> Self {
        Self { template: None, ..self }
    }

    /// The tokens of a text, with the start token if the model uses one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The prompt that asks for the assistant's next message. Without a chat template it is the
    /// messages' text, each on a new line.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        match &self.template {
            Some(template) => self.ids(&template.render(messages)?, false),
            None => self.encode(
                &messages.iter().map(|it| it.content.as_str()).collect::<Vec<_>>().join("\n"),
            ),
        }
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failure)?.get_ids().to_vec())
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failure)
    }

    /// Decodes the tokens that follow `prompt` as they come.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream { tokenizer: self, tokens: prompt.to_vec(), shown: prompt.len() }
    }
}

/// Turns tokens into text piece by piece, and never splits a character.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// Some tokens whose text was given out, since spacing depends on them, and those held back.
    tokens: Vec<u32>,
    shown: usize,
}

impl TextStream<'_> {
    /// The text that this token completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let piece = self.held_back()?;
        // The start of a character decodes as the replacement character.
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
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
