//! Text as version 1 of `coracle finetune` encoded it. Its stored runs hold a hash of their tokens,
//! so none of this may change, wrong as some of it is.

use serde_json::Value;

use super::{failure, forget_lengths, no_template, read_tokenizer_json};
use crate::{
    Result,
    formats::{Files, read_json, read_text},
    models::{Message, template::Version1},
};

/// The tokenizer of runs that version 1 of `coracle finetune` started.
#[doc(hidden)]
pub struct Version1Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Version1>,
    /// What follows each text of a JSONL file.
    pub end_token: Option<u32>,
}

impl Version1Tokenizer {
    /// It takes tokenizer.json as it is.
    pub async fn load(files: &dyn Files) -> Result<Self> {
        let mut inner = read_tokenizer_json(files).await?;
        forget_lengths(&mut inner)?;
        let template = Version1::new(
            read_text(files, "chat_template.jinja").await?.map(|(text, _)| text),
            read_json(files, "tokenizer_config.json").await?.unwrap_or_default(),
            read_json(files, "special_tokens_map.json").await?.unwrap_or_default(),
        );
        let mut end_token = None;
        for file in ["config.json", "generation_config.json"] {
            let ids = &read_json::<Value>(files, file).await?.unwrap_or_default()["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            end_token = end_token.or(ids.iter().find_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        Ok(Self { inner, template, end_token })
    }

    /// Whether the tokens of a chat may depend on the day.
    pub fn shows_time(&self) -> bool {
        self.template.as_ref().is_some_and(|it| it.source.contains("strftime_now"))
    }

    /// It goes in pieces, which are cut before a word where there is one.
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
            let encoding = self.inner.encode_fast(piece, tokens.is_empty()).map_err(failure)?;
            tokens.extend(encoding.get_ids());
        }
        Ok(tokens)
    }

    /// Each token comes with whether the assistant says it. `time` counts microseconds from the start
    /// of 1970 in UTC.
    pub fn encode_chat(&self, messages: &[Message], time: i64) -> Result<Vec<(u32, bool)>> {
        let template = self.template.as_ref().ok_or_else(no_template)?;
        let (text, spans) = template.render_for_training(messages, time)?;
        let encoding = self.inner.encode(text, false).map_err(failure)?;
        let is_said = |&(start, end): &(usize, usize)| {
            spans.iter().any(|it| end > it.start && start < it.end)
        };
        let marks = encoding.get_offsets().iter().map(is_said);
        Ok(encoding.get_ids().iter().copied().zip(marks).collect())
    }
}
