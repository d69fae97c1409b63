//! Between text and tokens.

use std::sync::Arc;

use serde_json::Map;
use tokenizers::{PostProcessor, TruncationDirection};

use super::{Message, template::Template};
use crate::{
    Error, ErrorKind, Result,
    formats::{Files, damaged, read_json, read_text},
};

/// A model's tokenizer and chat template. Cloning it is cheap.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    template: Option<Arc<Template>>,
}

fn failure(error: tokenizers::Error) -> Error {
    ErrorKind::Model(format!("the tokenizer failed: {error}")).into()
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
        let template = Template::new(own_file, &config.into()).map(Arc::new);
        Ok(Self { inner: Arc::new(inner), template })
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

    /// [`encode`](Self::encode) for a whole corpus. That takes over a hundred times the text's size in
    /// memory, so this goes in pieces, which are cut before a word where there is one.
    pub fn encode_long(&self, mut text: &str) -> Result<Vec<u32>> {
        const PIECE: usize = 1 << 16;
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let window = &text[..text.floor_char_boundary(PIECE)];
            let line = window
                .rmatch_indices('\n')
                .map(|it| it.0 + 1)
                .find(|&at| text[at..].starts_with(char::is_alphanumeric));
            let cut = line.or(window.rfind(' ')).filter(|&at| at > 0 && text.len() > PIECE);
            let piece;
            (piece, text) = text.split_at(cut.unwrap_or(window.len()));
            tokens.extend(self.ids(piece, tokens.is_empty())?);
        }
        Ok(tokens)
    }

    /// The prompt that asks for the assistant's next message. Without a chat template it is the
    /// messages' text, each on a new line.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        match &self.template {
            Some(template) => self.ids(&template.render(messages, true)?, false),
            None => self.encode(
                &messages.iter().map(|it| it.content.as_str()).collect::<Vec<_>>().join("\n"),
            ),
        }
    }

    /// The tokens of a whole chat, each with whether the assistant says it. Those are the ones to
    /// train on.
    pub fn encode_chat_for_training(&self, messages: &[Message]) -> Result<Vec<(u32, bool)>> {
        let lacking =
            || ErrorKind::Model("the model has no chat template; train it on plain text".into());
        let (text, spans) =
            self.template.as_ref().ok_or_else(lacking)?.render_for_training(messages)?;
        let encoding = self.inner.encode(text, false).map_err(failure)?;
        let is_said = |&(start, end): &(usize, usize)| {
            spans.iter().any(|it| end > it.start && start < it.end)
        };
        Ok(encoding
            .get_ids()
            .iter()
            .copied()
            .zip(encoding.get_offsets().iter().map(is_said))
            .collect())
    }

    /// At most `limit` tokens of a text, with the special ones around it, and whether it was cut.
    pub(super) fn encode_within(&self, text: &str, limit: usize) -> Result<(Vec<u32>, bool)> {
        let mut encoding = self.inner.encode_fast(text, false).map_err(failure)?;
        let special = self.inner.get_post_processor().map_or(0, |it| it.added_tokens(false));
        let room = limit.saturating_sub(special);
        let is_cut = encoding.len() > room;
        encoding.truncate(room, 0, TruncationDirection::Right);
        encoding.take_overflowing();
        let encoding = self.inner.post_process(encoding, None, true).map_err(failure)?;
        Ok((encoding.get_ids().to_vec(), is_cut))
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failure)?.get_ids().to_vec())
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failure)
    }

    /// Decodes the tokens that follow `prompt` as they come.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream { tokenizer: self.clone(), tokens: prompt.to_vec(), shown: prompt.len() }
    }
}

/// Turns tokens into text piece by piece, and never splits a character.
pub struct TextStream {
    tokenizer: Tokenizer,
    /// Some tokens whose text was given out, since spacing depends on them, and those held back.
    tokens: Vec<u32>,
    shown: usize,
}

impl TextStream {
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
