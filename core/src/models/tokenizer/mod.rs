//! Between text and tokens.

mod bytes;
mod classes;
mod literal;
mod long;
mod settings;
mod stream;
mod version_1;

use std::{collections::BTreeMap, sync::Arc};

use tokenizers::{Encoding, ModelWrapper, PostProcessor, TruncationDirection};

use self::settings::Settings;
pub use self::{literal::LiteralTokenizer, stream::TextStream, version_1::Version1Tokenizer};
use super::{
    Chat, Message,
    template::{Template, local_time},
};
use crate::{
    Error, ErrorKind, Result,
    formats::{Files, damaged, read_text},
};

/// What `clean_up_tokenization_spaces` takes the spaces out of.
const SPACED: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/// With these gpt-oss and Gemma 4 set their reasoning and their calls apart from the answer. They show, though they are special.
const PART_MARKS: [&str; 9] = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
];

/// A model's tokenizer and chat template. Cloning it is cheap.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    template: Option<Arc<Template>>,
    /// What the template is told the time is, if that is not the clock's.
    time: Option<i64>,
    end_token: Option<u32>,
    cleans_up_spaces: bool,
    /// The special tokens that are decoded.
    shown: &'static [&'static str],
    /// `bos_token` and the like.
    named: Arc<BTreeMap<String, String>>,
    /// Where a text that is too long is cut.
    cut_side: TruncationDirection,
}

fn failure(error: tokenizers::Error) -> Error {
    ErrorKind::Model(format!("the tokenizer failed: {error}")).into()
}

fn no_template() -> Error {
    ErrorKind::Model("the model has no chat template; train it on plain text".into()).into()
}

async fn read_tokenizer_json(files: &dyn Files) -> Result<tokenizers::Tokenizer> {
    let (json, source) = read_text(files, "tokenizer.json").await?.ok_or_else(|| {
        Error::file(
            files.name(),
            "it has no tokenizer.json; transformers' save_pretrained writes one",
        )
    })?;
    json.parse().map_err(|error| damaged(source.name(), error))
}

/// Settings left over from training would cut or pad a prompt silently.
fn forget_lengths(inner: &mut tokenizers::Tokenizer) -> Result<()> {
    inner.with_padding(None).with_truncation(None).map(drop).map_err(failure)
}

impl Tokenizer {
    /// The files that it reads if they are there, besides `tokenizer.json` and `config.json`.
    #[doc(hidden)]
    pub const SIDE_FILES: [&str; 7] = settings::FILES;

    /// Reads `tokenizer.json`, and the settings, added tokens and chat templates in the files beside
    /// it, as transformers' `AutoTokenizer` does.
    pub async fn load(files: &dyn Files) -> Result<Self> {
        let mut inner = read_tokenizer_json(files).await?;
        let settings = Settings::read(files, &inner).await?;
        classes::apply(&settings, &mut inner).map_err(failure)?;
        forget_lengths(&mut inner)?;

        let is_bpe = matches!(inner.get_model(), ModelWrapper::BPE(_));
        let for_bpe = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
        let cleans_up_spaces = settings.flag("clean_up_tokenization_spaces", false)
            && (!is_bpe || settings.flag(for_bpe, false));
        let end_token = settings.token("eos_token").and_then(|it| inner.token_to_id(it));
        let Settings { templates, named_tokens, cut_side, .. } = settings;
        let named = Arc::new(super::maps::gathered(
            named_tokens.into_iter().map(|(name, it)| (name, it.content)),
        ));
        let template =
            (!templates.is_empty()).then(|| Arc::new(Template::new(templates, Arc::clone(&named))));
        let inner = Arc::new(inner);
        Ok(Self {
            inner,
            template,
            time: None,
            end_token,
            cleans_up_spaces,
            shown: &PART_MARKS,
            named,
            cut_side,
        })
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

    /// The same tokenizer for a caller that parses what it decodes. That has these special tokens and no
    /// others, and no space is cleaned up.
    #[must_use]
    pub fn showing(self, special_tokens: &'static [&'static str]) -> Self {
        Self { shown: special_tokens, cleans_up_spaces: false, ..self }
    }

    pub(super) fn named_token(&self, role: &str) -> Option<&String> {
        self.named.get(role)
    }

    /// The source of each chat template, by its name.
    pub(super) fn templates(&self) -> impl Iterator<Item = (&String, &String)> {
        self.template.iter().flat_map(|it| &it.sources)
    }

    /// As a tokenizer.json.
    pub(super) fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(&*self.inner).unwrap_or_default()
    }

    /// The time that the chat template shows, if it shows one. It counts microseconds from the start
    /// of 1970 on the local clock.
    pub fn template_time(&self) -> Option<i64> {
        self.template.as_ref().filter(|it| it.shows_time).map(|_| self.now())
    }

    /// The same tokenizer with its clock stopped at a [`template_time`](Self::template_time), so that
    /// a chat has the same tokens on any day.
    #[must_use]
    pub fn with_template_time(self, time: i64) -> Self {
        Self { time: Some(time), ..self }
    }

    fn now(&self) -> i64 {
        self.time.unwrap_or_else(local_time)
    }

    /// Its `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// The text with which the chat template ends a turn of the assistant.
    pub fn turn_end(&self) -> Option<String> {
        self.template.as_ref()?.turn_end(self.now()).ok()
    }

    /// The token that stands for the [`turn_end`](Self::turn_end), if there is one.
    pub fn turn_end_token(&self) -> Option<u32> {
        let mark = self.turn_end()?;
        let (tokens, added) = (self.ids(&mark, false).ok()?, self.inner.get_added_tokens_decoder());
        let special = tokens.iter().find(|id| added.get(id).is_some_and(|it| it.special));
        let other = || match self.ids(mark.trim(), false).ok()?[..] {
            [only] => Some(only),
            _ => tokens.iter().copied().find(|id| added.contains_key(id)),
        };
        special.copied().or_else(other)
    }

    /// The tokens of a text, with the start token if the model uses one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// The prompt that asks for the assistant's next message. Without a chat template it is the
    /// messages' text, each on a new line.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_prompt(&Chat::new(messages))
    }

    /// [`encode_chat`](Self::encode_chat) for a chat with tools or other variables.
    pub fn encode_prompt(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.ids(&self.render(chat, true)?, self.template.is_none())
    }

    /// A chat as text. If it `asks`, that ends with the start of the assistant's next message.
    pub fn render(&self, chat: &Chat, asks: bool) -> Result<String> {
        match &self.template {
            Some(template) => template.render(&chat.without_channels(), asks, self.now()),
            None => Ok(chat.messages.iter().map(|it| &*it.content).collect::<Vec<_>>().join("\n")),
        }
    }

    /// The tokens of a whole chat, each with whether the assistant says it. Those are the ones to
    /// train on.
    pub fn encode_chat_for_training(&self, messages: &[Message]) -> Result<Vec<(u32, bool)>> {
        self.encode_example(&Chat::new(messages))
    }

    /// [`encode_chat_for_training`](Self::encode_chat_for_training) for a chat with tools or other
    /// variables.
    pub fn encode_example(&self, chat: &Chat) -> Result<Vec<(u32, bool)>> {
        let template = self.template.as_ref().ok_or_else(no_template)?;
        let (text, mut spans) = template.render_for_training(chat, self.now())?;
        spans.sort_by_key(|it| it.start);
        // Generation tags may lie within each other.
        let furthest: Vec<_> = spans
            .iter()
            .scan(0, |end, it| {
                *end = it.end.max(*end);
                Some(*end)
            })
            .collect();
        let encoding = self.inner.encode(text.as_str(), false).map_err(failure)?;
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mark = |(&id, &(start, end)): (&u32, &(usize, usize))| {
            // The token that starts the next turn may begin as one that ends a chat does.
            let whole = text.get(start..end).filter(|_| added.contains_key(&id));
            let reach = start + whole.map_or(0, |it| it.trim_end().len());
            let last_begun = spans.partition_point(|it| it.start < end).checked_sub(1);
            (id, last_begun.is_some_and(|at| start < furthest[at] && reach <= furthest[at]))
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(mark).collect())
    }

    /// At most `limit` tokens of a text or a pair, with the special ones around them, and whether any were cut.
    pub(super) fn encode_within(
        &self,
        first: &str,
        second: Option<&str>,
        limit: usize,
    ) -> Result<(Encoding, bool)> {
        let encode = |text: &str| self.inner.encode_fast(text, false).map_err(failure);
        let (mut first, mut second) = (encode(first)?, second.map(encode).transpose()?);
        let special =
            self.inner.get_post_processor().map_or(0, |it| it.added_tokens(second.is_some()));
        let (room, lens) = (
            limit.saturating_sub(special),
            [first.len(), second.as_ref().map_or(0, Encoding::len)],
        );
        // The longer text is cut first. If both are, it keeps the odd token.
        let shorter = lens[0].min(lens[1]).min(room / 2);
        let rooms =
            if lens[0] > lens[1] { [room - shorter, shorter] } else { [shorter, room - shorter] };
        for (encoding, room) in [&mut first].into_iter().chain(&mut second).zip(rooms) {
            encoding.truncate(room, 0, self.cut_side);
            encoding.take_overflowing();
        }
        second.iter_mut().for_each(|it| it.set_type_ids(vec![1; it.len()]));
        Ok((
            self.inner.post_process(first, second, true).map_err(failure)?,
            lens[0] + lens[1] > room,
        ))
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failure)?.get_ids().to_vec())
    }

    fn shown_text(&self, tokens: &[u32]) -> Result<String> {
        let is_hidden = |text: String| {
            self.inner.get_added_vocabulary().is_special_token(&text)
                && !self.shown.contains(&&*text)
        };
        let shown =
            tokens.iter().copied().filter(|&it| !self.inner.id_to_token(it).is_some_and(is_hidden));
        self.inner.decode(&shown.collect::<Vec<_>>(), false).map_err(failure)
    }

    /// The text of some tokens, without the special ones. Those that mark a reply's reasoning or calls stay.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.shown_text(tokens)?;
        let spaced = SPACED.iter().filter(|_| self.cleans_up_spaces);
        Ok(spaced.fold(text, |text, it| text.replace(it, it.trim())))
    }

    /// Whether a later token may take a space out of these tokens' text.
    fn may_yet_clean_up(&self, tokens: &[u32]) -> Result<bool> {
        if !self.cleans_up_spaces {
            return Ok(false);
        }
        let text = self.shown_text(tokens)?;
        Ok(SPACED.iter().any(|it| (1..it.len()).any(|len| text.ends_with(&it[..len]))))
    }

    /// Decodes the tokens that follow `prompt` as they come.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.clone(), prompt)
    }
}
