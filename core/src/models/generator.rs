//! Generates tokens one at a time.

use std::sync::Arc;

use super::{KvCache, LanguageModel, Sampling, cache::CHUNK, pass::Pass};
use crate::{ErrorKind, Result, Tensor, error::require, eval};

/// The caches of a batch grow together, and by less than a lone one, since each step may move them.
const BATCH_CHUNK: usize = 64;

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
    prompt_len: usize,
}

impl Generator {
    /// A generator with nothing to continue yet.
    pub fn new(model: LanguageModel, sampling: Sampling) -> Self {
        Self { model, sampling, cache: None, tokens: Vec::new(), stop_at: 0, prompt_len: 0 }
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
        self.model.check_context(prompt.len())?;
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
        (self.tokens, self.prompt_len) = (prompt.to_vec(), prompt.len());
        self.stop_at = prompt.len().saturating_add(max_tokens).min(limit.saturating_add(1));
        Ok(self.cache.as_ref().map_or(0, KvCache::len))
    }

    /// Whether the reply has no more tokens.
    pub fn is_done(&self) -> bool {
        self.tokens.len() >= self.stop_at
    }

    /// The next token of the reply. It is `None` after an end token, after `max_tokens`, and when
    /// the context is full. The first call runs the prompt.
    ///
    /// If the device was lost, and the cache with it, that is computed again on the new one.
    pub async fn next_token(&mut self) -> Result<Option<u32>> {
        Ok(Self::next_tokens(std::slice::from_mut(self)).await?[0])
    }

    /// The [`next_token`](Self::next_token) of each of several generators with clones of one model.
    /// They run as one batch, so a weight that is paged in serves them all.
    pub async fn next_tokens(generators: &mut [Self]) -> Result<Vec<Option<u32>>> {
        let is_same =
            |it: &Self| Arc::ptr_eq(&it.model.architecture, &generators[0].model.architecture);
        require!(
            generators.iter().all(is_same),
            "next_tokens",
            "the generators have different models"
        );
        let are_done: Vec<bool> = generators.iter().map(Self::is_done).collect();
        let mut active: Vec<&mut Self> = generators.iter_mut().filter(|it| !it.is_done()).collect();
        let mut tokens = match step(&mut active).await {
            Err(error) if matches!(error.kind(), ErrorKind::Lost(_)) => step(&mut active).await?,
            tokens => tokens?,
        }
        .into_iter();
        Ok(are_done.into_iter().map(|is_done| if is_done { None } else { tokens.next() }).collect())
    }
}

/// Changes the generators only once it has all their tokens, except that they lose their caches.
async fn step(active: &mut [&mut Generator]) -> Result<Vec<u32>> {
    let Some(model) = active.first().map(|it| it.model.clone()) else { return Ok(Vec::new()) };
    if active.iter().any(|it| it.tokens.len() == it.prompt_len) {
        for device in model.block_devices().iter().chain([model.device()]) {
            device.hasten().await;
        }
    }
    let mut sequences = Vec::new();
    for generator in active.iter_mut() {
        let cache = generator.cache.take().map_or_else(|| model.new_cache(1), Ok)?;
        sequences.push((&generator.tokens[..], cache, generator.stop_at));
    }
    if sequences.iter().any(|(tokens, cache, _)| cache.capacity() < tokens.len()) {
        let is_alone = sequences.len() == 1;
        for (tokens, cache, stop_at) in &mut sequences {
            let in_batch = (tokens.len() + BATCH_CHUNK).min(*stop_at);
            cache
                .reserve(if is_alone { tokens.len().next_multiple_of(CHUNK) } else { in_batch })
                .await?;
        }
    }
    // A long prompt goes in chunks, which bounds its activations.
    while sequences.iter().any(|(tokens, cache, _)| tokens.len() - cache.len() > CHUNK) {
        run(&model, &mut sequences, |left| if left > CHUNK { CHUNK } else { 0 })?;
        eval(&sequences.iter().flat_map(|it| it.1.tensors()).collect::<Vec<_>>()).await?;
    }
    let last = run(&model, &mut sequences, |left| left)?;
    let logits = model.architecture.logits(&last)?;
    drop(last);
    let caches: Vec<_> = sequences.into_iter().map(|(_, cache, _)| cache).collect();
    let rows = logits.unbind(0)?;
    drop(logits);

    let mut samplings: Vec<_> = active.iter().map(|it| it.sampling.clone()).collect();
    let chosen = samplings.iter_mut().zip(rows).map(|(sampling, logits)| sampling.choose(&logits));
    let chosen = Tensor::stack(&chosen.collect::<Result<Vec<_>>>()?, 0)?;
    let tokens = chosen.to_vec::<i32>().await?.into_iter().map(u32::try_from);
    let tokens = tokens.collect::<Result<Vec<_>, _>>().map_err(|_| super::not_finite())?;
    let outcomes = caches.into_iter().zip(samplings).zip(&tokens);
    for (generator, ((cache, sampling), &token)) in active.iter_mut().zip(outcomes) {
        (generator.cache, generator.sampling) = (Some(cache), sampling);
        generator.tokens.push(token);
        if model.end_tokens().contains(&token) {
            generator.stop_at = 0;
        }
    }
    Ok(tokens)
}

/// Runs as many of the tokens that each cache lacks as `take` says, and gives the last hidden state
/// of each sequence that took any.
fn run(
    model: &LanguageModel,
    sequences: &mut [(&[u32], KvCache, usize)],
    take: fn(usize) -> usize,
) -> Result<Tensor> {
    let (mut ids, mut lasts, mut pass) = (Vec::new(), Vec::new(), Pass { sequences: Vec::new() });
    for (tokens, cache, _) in sequences {
        let new = &tokens[cache.len()..];
        let count @ 1.. = take(new.len()) else { continue };
        ids.extend(new[..count].iter().map(|token| token.cast_signed()));
        lasts.push(ids.len() as i32 - 1);
        pass.sequences.push((Some(cache), count));
    }
    let (total, count, device) = (ids.len(), lasts.len(), model.device());
    let hidden =
        model.hidden_states(&Tensor::from_vec(ids, [1, total], device)?, pass)?.select(0, 0)?;
    match count == 1 || count == total {
        true => hidden.narrow(0, -(count as isize), count),
        false => hidden.index_select(0, &Tensor::from_vec(lasts, count, device)?),
    }
}
