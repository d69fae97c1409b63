//! Turns a generator's tokens into the text of a reply, and decides where that ends.

use std::fmt;

use super::{Generator, Scores, StopReason, TextStream, Tokenizer};
use crate::{Error, Result, Shareable, require};

/// Holds a reply to a form, such as a JSON schema.
pub trait Guide: Shareable {
    /// For each token of the vocabulary, whether it may come next, or `None` if the reply is complete.
    /// It is called before the first token with no `last`, and then with each token in turn.
    fn allowed(&mut self, last: Option<u32>) -> Result<Option<Vec<bool>>>;
}

/// What a [`Reply`] may hold.
#[must_use]
pub struct ReplyOptions {
    max_tokens: usize,
    stop_strings: Vec<String>,
    guide: Option<Box<dyn Guide>>,
}

impl ReplyOptions {
    /// For a reply of at most so many tokens.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens, stop_strings: Vec::new(), guide: None }
    }

    /// The reply ends before the first of these texts, even where that is spread over several tokens.
    pub fn stop_at(self, stop_strings: Vec<String>) -> Self {
        Self { stop_strings, ..self }
    }

    /// Each token is one that the guide allows.
    pub fn guided_by(self, guide: Box<dyn Guide>) -> Self {
        Self { guide: Some(guide), ..self }
    }
}

/// One step of a reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// The token that was chosen.
    pub token: u32,
    /// The text that is certain from now on. It is empty within a character, or what may be a stop string.
    pub text: String,
    /// They are there if the sampling [asks for them](super::Sampling::log_probabilities).
    pub scores: Option<Scores>,
    /// Why the reply ends with it, if it does.
    pub stop: Option<StopReason>,
}

/// The text that a [`Generator`] writes after one prompt.
///
/// ```
/// use coracle::{Result, models::*};
///
/// async fn first_line(generator: &mut Generator, tokenizer: &Tokenizer) -> Result<String> {
///     let options = ReplyOptions::new(100).stop_at(vec!["\n".into()]);
///     let mut reply = Reply::start(generator, tokenizer, &tokenizer.encode("A coracle is")?, options)?;
///     let mut text = String::new();
///     while let Some(piece) = reply.next(generator).await? {
///         text += &piece.text;
///     }
///     Ok(text)
/// }
/// ```
pub struct Reply {
    options: ReplyOptions,
    /// It is gone after the last token.
    stream: Option<TextStream>,
    /// The end of the text, which may be the start of a stop string.
    held: String,
    cached_tokens: usize,
}

impl Reply {
    /// [Starts](Generator::start) the generator on a prompt.
    pub fn start(
        generator: &mut Generator,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        options: ReplyOptions,
    ) -> Result<Self> {
        require!(
            options.stop_strings.iter().all(|it| !it.is_empty()),
            "generate",
            "a stop string is empty"
        );
        let cached_tokens = generator.start(prompt, options.max_tokens)?;
        let stream = Some(tokenizer.stream(prompt));
        let mut reply = Self { options, stream, held: String::new(), cached_tokens };
        reply.guide(generator, None)?;
        Ok(reply)
    }

    /// How many of the prompt's tokens the generator had in its cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// Has the generator take a step. It is `None` after the last.
    pub async fn next(&mut self, generator: &mut Generator) -> Result<Option<Piece>> {
        let token = generator.next_token().await?;
        token.map(|token| self.add(generator, token)).transpose()
    }

    /// Takes the token that the generator has just chosen, as in a [batch](Generator::next_tokens).
    pub fn add(&mut self, generator: &mut Generator, token: u32) -> Result<Piece> {
        let mut stream =
            self.stream.take().ok_or_else(|| Error::invalid("generate", "the reply has ended"))?;
        if generator.stop_reason() != Some(StopReason::EndToken) {
            self.held += &stream.push(token)?;
            self.guide(generator, Some(token))?;
        }
        if generator.is_done() {
            self.held += &stream.finish()?;
        } else {
            self.stream = Some(stream);
        }
        let stops = &self.options.stop_strings;
        let certain = match stops.iter().filter_map(|it| self.held.find(it.as_str())).min() {
            Some(start) => {
                generator.stop(StopReason::StopString);
                start
            }
            None if generator.is_done() => self.held.len(),
            None => {
                let may_stop =
                    |&at: &usize| stops.iter().any(|it| it.starts_with(&self.held[at..]));
                self.held.char_indices().map(|it| it.0).find(may_stop).unwrap_or(self.held.len())
            }
        };
        let rest = self.held.split_off(certain);
        let text = std::mem::replace(&mut self.held, rest);
        Ok(Piece { token, text, scores: generator.take_scores(), stop: generator.stop_reason() })
    }

    fn guide(&mut self, generator: &mut Generator, last: Option<u32>) -> Result<()> {
        match self.options.guide.as_mut().map(|it| it.allowed(last)).transpose()? {
            Some(None) => generator.stop(StopReason::Complete),
            allowed => generator.allowed = allowed.flatten(),
        }
        Ok(())
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("cached_tokens", &self.cached_tokens).finish_non_exhaustive()
    }
}
