//! Generates tokens one at a time.

use super::{KvCache, LanguageModel, Sampling, cache::CHUNK};
use crate::{ByteSize, ErrorKind, Result, Tensor, error::require, eval};

/// Continues prompts. It keeps its cache between them, and computes only what a new prompt does
/// not share with the text before.
#[derive(Debug)]
pub struct Generator {
    model: LanguageModel,
    sampling: Sampling,
    /// Taken out during a step, so that one which fails or is dropped leaves none.
    cache: Option<KvCache>,
    /// The prompt and the reply so far. The cache holds a prefix of them.
    tokens: Vec<u32>,
    /// The length at which the reply stops.
    stop_at: usize,
}

impl Generator {
    /// A generator with nothing to continue yet.
    pub fn new(model: LanguageModel, sampling: Sampling) -> Self {
        Self { model, sampling, cache: None, tokens: Vec::new(), stop_at: 0 }
    }

    /// The model that it runs.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// Changes how tokens are chosen, and keeps the cache.
    pub fn set_sampling(&mut self, sampling: Sampling) {
        self.sampling = sampling;
    }

    /// Starts a reply of at most `max_tokens`. Returns how many of the prompt's tokens are cached.
    pub fn start(&mut self, prompt: &[u32], max_tokens: usize) -> Result<usize> {
        require!(!prompt.is_empty(), "generate", "the prompt is empty; give it some text");
        let (limit, vocabulary) = (self.model.context_len(), self.model.vocabulary_len());
        if prompt.len() > limit {
            return Err(ErrorKind::Context { tokens: prompt.len(), limit }.into());
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            let message = format!(
                "token {token} is not among the model's {vocabulary}; use the model's own tokenizer"
            );
            return Err(ErrorKind::Model(message).into());
        }
        // The last token always runs, for its logits.
        let shared =
            self.tokens.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        self.cache.iter_mut().for_each(|cache| cache.truncate(shared));
        self.tokens = prompt.to_vec();
        self.stop_at = prompt.len().saturating_add(max_tokens).min(limit.saturating_add(1));
        Ok(self.cache.as_ref().map_or(0, KvCache::len))
    }

    /// Whether the reply has no more tokens.
    pub fn is_done(&self) -> bool {
        self.tokens.len() >= self.stop_at
    }

    /// The next token of the reply. It is `None` after an end token, after `max_tokens`, and when
    /// the context is full. The first call runs the prompt.
    pub async fn next_token(&mut self) -> Result<Option<u32>> {
        if self.is_done() {
            return Ok(None);
        }
        let mut cache = self.cache.take().map_or_else(|| self.model.new_cache(1), Ok)?;
        let token = self.step(&mut cache).await.map_err(|error| match *error.kind() {
            // What would do for this step is not enough for the ones to come.
            ErrorKind::Budget { budget, sufficient } => {
                let growth = ByteSize(cache.bytes_to_grow(self.stop_at - 1)).with_room_to_page();
                ErrorKind::Budget {
                    budget,
                    sufficient: ByteSize(sufficient.max(budget).0 + growth.0).rounded_up(),
                }
                .into()
            }
            _ => error,
        })?;
        self.cache = Some(cache);
        self.tokens.push(token);
        if self.model.end_tokens().contains(&token) {
            self.stop_at = 0;
        }
        Ok(Some(token))
    }

    async fn step(&mut self, cache: &mut KvCache) -> Result<u32> {
        cache.reserve(self.tokens.len()).await?;
        // A long prompt goes in chunks, which bounds its activations.
        while self.tokens.len() - cache.len() > CHUNK {
            self.run(CHUNK, cache).await?;
            eval(&cache.tensors().collect::<Vec<_>>()).await?;
        }
        let last =
            self.run(self.tokens.len() - cache.len(), cache).await?.select(0, 0)?.select(0, -1)?;
        let logits = self.model.logits(&last)?;
        drop(last);
        self.sampling.choose(logits).await
    }

    /// The hidden states of the next `count` tokens that are not in the cache.
    async fn run(&self, count: usize, cache: &mut KvCache) -> Result<Tensor> {
        let ids = self.tokens[cache.len()..][..count].iter().map(|token| token.cast_signed());
        let tokens = Tensor::from_vec(ids.collect(), [1, count], self.model.device())?;
        self.model.hidden_states(&tokens, cache).await
    }
}
