//! Generates tokens one at a time.

use std::{collections::VecDeque, sync::Arc};

use super::{
    KvCache, LanguageModel, Sampling, Scores, Speculation,
    batch::{self, Sequence},
    constraints::Progress,
    decoder::Boxed,
    pool::Memory,
};
use crate::{DType, DeviceKind, ErrorKind, Result, Stats, Tensor, compile, eval, require};

/// A pass checks the first number of guesses after one in which few were right, and otherwise the second. With the token before
/// them, those make rows that suit the kernels, and few shapes.
const GUESSES: [usize; 2] = [3, 7];
/// A page does without speculation and a second model, which keeps its download small.
const HAS_AIDS: bool = cfg!(not(target_arch = "wasm32"));

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// Its last token is one of the model's [end tokens](LanguageModel::end_tokens), and no text.
    EndToken,
    /// Its last token completes a stop string of the model's files, or [of the caller's](super::ReplyOptions::stop_at).
    StopString,
    /// It is all that its [guide](super::Guide) allows.
    Complete,
    /// It has as many tokens as were allowed.
    MaxTokens,
    /// It fills the model's context.
    Context,
}

/// Continues prompts. It keeps its cache between them, and computes only what a new prompt does
/// not share with the text before.
///
/// On a GPU it runs a step ahead: the token that is chosen there goes into the next step before the
/// host has seen it.
///
/// It follows the penalties, bans and least lengths in the model's `generation_config.json`.
#[derive(Debug)]
pub struct Generator {
    model: LanguageModel,
    sampling: Sampling,
    /// Taken out during a step, so that one which fails or is dropped leaves none.
    cache: Option<Memory>,
    /// The logits after the last token, if that step was run ahead. The cache then has the token's
    /// keys and values too, but does not count them yet.
    ahead: Option<Tensor>,
    /// The guesses that are yet to be compared with a choice, each with the logits after it. The cache has those uncounted too.
    guessed: VecDeque<(u32, Tensor)>,
    speculation: Option<Speculation>,
    /// How many guesses have been right since the last pass.
    right_guesses: usize,
    /// The same model on other devices, and the most tokens in a step for it.
    for_decoding: Option<(LanguageModel, usize)>,
    /// [`Sampling::choose`], compiled.
    chooser: Option<Boxed>,
    /// What the pager had moved when the last step began.
    traffic: u64,
    /// The prompt and the reply so far. The cache holds a prefix of them.
    tokens: Vec<u32>,
    /// The length at which the reply stops.
    stop_at: usize,
    stop_reason: StopReason,
    prompt_len: usize,
    /// For each token, whether it may come next.
    pub(super) allowed: Option<Vec<bool>>,
    /// Those of the last token.
    scores: Option<Scores>,
}

impl StopReason {
    /// Its name in JSON, such as `end_token`.
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken => "end_token",
            Self::StopString => "stop_string",
            Self::Complete => "complete",
            Self::MaxTokens => "max_tokens",
            Self::Context => "context",
        }
    }

    /// Whether the reply was cut at a limit, and so may be unfinished.
    pub fn is_cut(self) -> bool {
        matches!(self, Self::MaxTokens | Self::Context)
    }
}

impl Generator {
    /// A generator with nothing to continue yet.
    pub fn new(model: LanguageModel, sampling: Sampling) -> Self {
        Self {
            model,
            sampling,
            cache: None,
            ahead: None,
            guessed: VecDeque::new(),
            speculation: None,
            right_guesses: usize::MAX,
            for_decoding: None,
            chooser: None,
            traffic: 0,
            tokens: Vec::new(),
            stop_at: 0,
            stop_reason: StopReason::MaxTokens,
            prompt_len: 0,
            allowed: None,
            scores: None,
        }
    }

    /// The model that it runs.
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// The prompt and the reply so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Takes the cache of another generator with a clone of its model, which keeps it too. A prompt
    /// that starts like the other's text then computes only the rest.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn share_cache_of(&mut self, other: &Self) -> Result<()> {
        let is_same = Arc::ptr_eq(&self.model.architecture, &other.model.architecture);
        require!(is_same, "share_cache_of", "the generators have different models");
        (self.cache, self.ahead) = (other.cache.as_ref().and_then(Memory::shared), None);
        (self.tokens, self.prompt_len, self.stop_at) = (other.tokens.clone(), other.prompt_len, 0);
        Ok(())
    }

    /// Changes how tokens are chosen, and keeps the cache.
    pub fn set_sampling(&mut self, sampling: Sampling) {
        self.chooser.take_if(|_| !self.sampling.is_like(&sampling));
        self.sampling = sampling;
    }

    /// Has it guess several tokens ahead, and check them in one pass over the weights. The tokens stay those that it would have
    /// chosen, as far as rounding allows. A generator in a batch does not guess.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn set_speculation(&mut self, speculation: impl Into<Option<Speculation>>) {
        self.speculation = speculation.into();
    }

    /// Has a [`split`](LanguageModel::split) of its model take the steps of a reply that have at most `tokens`, which is 1 but for
    /// guesses. Prompts and batches stay with the model itself, and the cache moves between the two.
    ///
    /// So a GPU that is too small can stream the weights for a prompt, and leave them to the CPU for a single token.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn decode_with(&mut self, split: LanguageModel, tokens: usize) -> Result<()> {
        require!(
            split.is_split_of(&self.model),
            "decode_with",
            "the model must be a split of the generator's own"
        );
        self.for_decoding = Some((split, tokens));
        Ok(())
    }

    /// Starts a reply of at most `max_tokens`. Returns how many of the prompt's tokens are cached.
    pub fn start(&mut self, prompt: &[u32], max_tokens: usize) -> Result<usize> {
        require!(!prompt.is_empty(), "generate", "the prompt is empty; give it some text");
        let (limit, vocabulary) = (self.model.context_len(), self.model.vocabulary_len());
        self.model.check_context(prompt.len())?;
        self.model.generation.check_is_supported(!self.sampling.is_greedy())?;
        let biased = self.sampling.steering.biases.iter().map(|it| &it.0);
        if let Some(token) =
            prompt.iter().chain(biased).find(|&&token| token as usize >= vocabulary)
        {
            let message = format!(
                "token {token} is not among the model's {vocabulary}; use the model's own tokenizer"
            );
            return Err(ErrorKind::Model(message).into());
        }
        // The last token always runs, for its logits.
        let shared =
            self.tokens.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        let shared = shared.min(self.model.adapted_alike(&self.tokens[..self.prompt_len], prompt)?);
        if let (Some(Memory::Own(cache)), Some(_)) = (&mut self.cache, self.ahead.take()) {
            cache.advance();
        }
        self.cache.iter_mut().try_for_each(|cache| cache.rewind(shared, prompt.len()))?;
        (self.tokens, self.prompt_len) = (prompt.to_vec(), prompt.len());
        self.guessed.clear();
        self.allowed = None;
        let (allowed, full) = (prompt.len().saturating_add(max_tokens), limit.saturating_add(1));
        (self.stop_at, self.stop_reason) = match allowed <= full {
            true => (allowed, StopReason::MaxTokens),
            false => (full, StopReason::Context),
        };
        Ok(self.cache.as_ref().map_or(0, Memory::len))
    }

    /// Whether the reply has no more tokens.
    pub fn is_done(&self) -> bool {
        self.tokens.len() >= self.stop_at
    }

    pub(super) fn stop(&mut self, reason: StopReason) {
        (self.stop_at, self.stop_reason) = (0, reason);
    }

    pub(super) fn take_scores(&mut self) -> Option<Scores> {
        self.scores.take()
    }

    /// Why the reply has no more tokens, once it [is done](Self::is_done).
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.is_done().then_some(self.stop_reason)
    }

    /// The next token of the reply, or `None` once it has a [reason to stop](StopReason). The first
    /// call runs the prompt.
    ///
    /// If the device was lost, and the cache with it, that is computed again on the new one.
    pub async fn next_token(&mut self) -> Result<Option<u32>> {
        // It keeps clear of `next_tokens`, so that a page downloads no code for batches.
        if self.is_done() {
            return Ok(None);
        }
        match self.advance().await {
            Err(error) if matches!(error.kind(), ErrorKind::Lost(_)) => self.advance().await,
            token => token,
        }
        .map(Some)
    }

    /// The [`next_token`](Self::next_token) of each of several generators with clones of one model.
    /// They run as one batch, so a weight that is paged in serves them all, and prompts that start alike share
    /// that part's work and memory. For draws that differ,
    /// give each a [fork](Sampling::fork) of one `Sampling`.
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

    /// Takes one step alone, and keeps its token.
    async fn advance(&mut self) -> Result<u32> {
        self.hasten_if_at_prompt().await;
        let choice = self.step_alone().await?;
        Ok(accept(&mut [self], vec![choice]).await?[0])
    }

    /// Someone is waiting for a reply's first token, so no kernel is tuned before it.
    async fn hasten_if_at_prompt(&self) {
        if self.tokens.len() == self.prompt_len {
            for device in self.model.block_devices().iter().chain([self.model.device()]) {
                device.hasten().await;
            }
        }
    }

    fn constrained(&self, logits: Tensor) -> Result<Tensor> {
        let settings = &self.model.generation;
        let progress = Progress {
            tokens: &self.tokens,
            prompt_len: self.prompt_len,
            is_last: self.tokens.len() + 1 == self.stop_at,
            end_tokens: &settings.end_tokens,
            repetition_penalty: self.sampling.steering.repetition_penalty,
        };
        let logits = settings.constraints.apply(logits, &progress)?;
        self.sampling.steering.apply(logits, &progress, self.allowed.as_deref())
    }

    /// The token that follows these logits, and the same as the next step takes it.
    async fn choose(&mut self, logits: Tensor, uniform: f64) -> Result<(Tensor, Tensor)> {
        let logits = self.constrained(logits)?;
        let chooser = self.chooser.get_or_insert_with(|| {
            let (sampling, usual) = (self.sampling.clone(), self.model.generation.narrowing);
            compile(Box::new(move |inputs: &[Tensor]| {
                let token = sampling.choose(&inputs[0], (&inputs[1]).into(), usual)?;
                // The -1 of corrupt logits is reported once it is read, and is no bad index till then.
                Ok(vec![token.clamp_min(0)?.reshape([1, 1])?, token])
            }))
        });
        let mut results = chooser.call_with(vec![logits], &[uniform.into()]).await?;
        Ok((results.remove(1), results.remove(0)))
    }

    /// Whether its steps take their tokens on the device. While a model is paged, the host must know a
    /// token to bring in just its row of the embedding, and a step that is run in vain costs much.
    fn keeps_tokens_on_device(&mut self) -> bool {
        let Stats { paged_in, paged_out, .. } = self.model.device().stats();
        let before = std::mem::replace(&mut self.traffic, paged_in + paged_out);
        (before == self.traffic && self.tokens.len() > self.prompt_len)
            && self.model.device().info().kind != DeviceKind::Cpu
            && !(HAS_AIDS && (self.speculation.is_some() || self.for_decoding.is_some()))
    }

    /// The model that runs the next so many tokens.
    fn model_for(&self, count: usize) -> &LanguageModel {
        match &self.for_decoding {
            Some((split, most))
                if HAS_AIDS && count <= *most && self.tokens.len() > self.prompt_len =>
            {
                split
            }
            _ => &self.model,
        }
    }

    /// Tokens that may come next, if the cache lacks only the last one.
    async fn guesses(&mut self, cache: &KvCache) -> Result<Vec<u32>> {
        let (len, vocabulary) = (self.tokens.len(), self.model.vocabulary_len());
        let is_decoding = HAS_AIDS && len > self.prompt_len && cache.len() + 1 == len;
        let Some(Speculation(guesser)) = self.speculation.as_mut().filter(|_| is_decoding) else {
            return Ok(Vec::new());
        };
        let count = GUESSES[usize::from(self.right_guesses >= 2)].min(self.stop_at - len - 1);
        if cache.plan.is_long(len + count) != cache.is_long() {
            return Ok(Vec::new());
        }
        let mut guesses = guesser.guess(&self.tokens, count, &self.sampling).await?;
        if !guesses.is_empty() {
            // Each number of rows is a program of its own.
            guesses.resize(count, 0);
            guesses.iter_mut().for_each(|it| *it = (*it).min(vocabulary as u32 - 1));
            self.right_guesses = 0;
        }
        Ok(guesses)
    }

    /// Runs the last token and the guesses. Gives the logits after that token, and each guess with those after it.
    async fn check(
        &self,
        guesses: Vec<u32>,
        cache: &mut KvCache,
    ) -> Result<(Tensor, VecDeque<(u32, Tensor)>)> {
        let (model, len) = (self.model_for(1 + guesses.len()), self.tokens.len());
        let ids = self.tokens[len - 1..].iter().chain(&guesses).map(|it| it.cast_signed());
        let ids = Tensor::from_vec(ids.collect(), [1, 1 + guesses.len()], model.device())?;
        cache.move_to(model.block_devices())?;
        cache.reserve(1 + guesses.len(), len + guesses.len()).await?;
        let logits =
            model.architecture.logits(&model.hidden_states(&ids, Some(cache))?.select(0, 0)?)?;
        eval(&cache.tensors().chain([&logits]).collect::<Vec<_>>()).await?;
        cache.truncate(len);
        let mut rows = logits.to(self.model.device())?.split(1, 0)?.into_iter();
        Ok((
            rows.next().expect("there is a row for the token"),
            guesses.into_iter().zip(rows).collect(),
        ))
    }

    /// A step with no other generator beside it. It gives the token and the state of the draws after it.
    async fn step_alone(&mut self) -> Result<Choice> {
        let on_device = self.keeps_tokens_on_device();
        let mut guessed = std::mem::take(&mut self.guessed);
        let (logits, mut cache) = match (self.ahead.take(), self.cache.take()) {
            (Some(logits), Some(Memory::Own(mut cache))) => {
                cache.advance();
                (logits, cache)
            }
            (_, cache) => {
                let mut cache = Memory::into_own(cache, &self.model).await?;
                cache.rewind(self.tokens.len())?;
                let logits;
                (logits, guessed) = match self.guesses(&cache).await? {
                    guesses if HAS_AIDS && !guesses.is_empty() => {
                        self.check(guesses, &mut cache).await?
                    }
                    _ => (self.catch_up(&mut cache, on_device).await?, VecDeque::new()),
                };
                (logits, cache)
            }
        };
        let mut sampling = self.sampling.clone();
        let row = logits.select(0, 0)?;
        drop(logits);
        let scored = sampling.scored.map(|_| row.clone());
        let (token, fed) = self.choose(row, sampling.next_uniform()).await?;
        let (token, mut ahead) = (token.read_later().await?, None);
        let len = self.tokens.len();
        if on_device && len + 1 < self.stop_at && cache.has_room() && self.model.replays(&cache) {
            cache.reserve(1, len + 1).await?;
            ahead = Some(self.model.architecture.decode(fed, &mut cache).await?);
            cache.truncate(len);
        }
        let token = token.item::<i32>().await?;
        if let Some((_, logits)) =
            guessed.pop_front().filter(|it| HAS_AIDS && it.0.cast_signed() == token)
        {
            (ahead, self.guessed, self.right_guesses) =
                (Some(logits), guessed, self.right_guesses + 1);
        }
        Ok(Choice { token, sampling, cache: Memory::Own(cache), ahead, scored })
    }

    /// Runs the tokens that the cache lacks, and gives the logits after them, as [1, vocabulary].
    async fn catch_up(&self, cache: &mut KvCache, on_device: bool) -> Result<Tensor> {
        let len = self.tokens.len();
        let model = self.model_for(len - cache.len());
        let device = model.device();
        if HAS_AIDS {
            cache.move_to(model.block_devices())?;
        }
        model.run_up_to_invocation(&self.tokens[..self.prompt_len], cache).await?;
        let ids: Vec<_> = self.tokens[cache.len()..].iter().map(|it| it.cast_signed()).collect();
        if let (&[id], true) = (&ids[..], len > self.prompt_len && model.replays(cache)) {
            cache.reserve(1, len).await?;
            let token = match on_device {
                // So it shares its program with the steps that are run ahead.
                true => Tensor::full([1, 1], id, DType::I32, device)?,
                false => Tensor::from_vec(ids, [1, 1], device)?,
            };
            return model.architecture.decode(token, cache).await?.to(self.model.device());
        }
        let last = (ids.len() - 1) / model.prompt_chunk_len() * model.prompt_chunk_len();
        let chunks = |part: &[i32]| Tensor::from_slice(part, [1, part.len()], device);
        model.remember(&chunks(&ids[..last])?, cache, len).await?;
        cache.reserve(ids.len() - last, len).await?;
        let hidden = model
            .hidden_states(&chunks(&ids[last..])?, Some(cache))?
            .select(0, 0)?
            .narrow(0, -1, 1)?;
        let logits = model.architecture.logits(&hidden)?;
        drop(hidden);
        cache.eval_states_with(&logits).await?;
        logits.to(self.model.device())
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        let settings = &self.model.generation;
        if settings.end_tokens.contains(&token) {
            self.stop(StopReason::EndToken);
        } else if settings.stop_strings.as_ref().is_some_and(|it| it.are_met_by(&self.tokens)) {
            self.stop(StopReason::StopString);
        }
    }
}

/// What a step leaves for one generator.
struct Choice {
    token: i32,
    sampling: Sampling,
    cache: Memory,
    ahead: Option<Tensor>,
    /// The model's own logits, if their log probabilities are wanted.
    scored: Option<Tensor>,
}

async fn step(active: &mut [&mut Generator]) -> Result<Vec<u32>> {
    match active {
        [] => Ok(Vec::new()),
        [alone] => Ok(vec![alone.advance().await?]),
        _ => {
            for generator in active.iter() {
                generator.hasten_if_at_prompt().await;
            }
            let choices = step_together(active).await?;
            accept(active, choices).await
        }
    }
}

/// Changes the generators only once it has all their tokens. A step that fails costs them only their caches.
async fn accept(active: &mut [&mut Generator], choices: Vec<Choice>) -> Result<Vec<u32>> {
    let tokens = choices.iter().map(|it| u32::try_from(it.token));
    let tokens = tokens.collect::<Result<Vec<_>, _>>().map_err(|_| super::not_finite())?;
    let mut all_scores = Vec::new();
    for (choice, &token) in choices.iter().zip(&tokens) {
        all_scores.push(match choice.scored.as_ref().zip(choice.sampling.scored) {
            Some((logits, count)) => Some(Scores::of(logits, token, count).await?),
            None => None,
        });
    }
    for (((generator, choice), &token), scores) in
        active.iter_mut().zip(choices).zip(&tokens).zip(all_scores)
    {
        generator.scores = scores;
        (generator.cache, generator.ahead) = (Some(choice.cache), choice.ahead);
        generator.sampling = choice.sampling;
        generator.push(token);
    }
    Ok(tokens)
}

async fn step_together(active: &mut [&mut Generator]) -> Result<Vec<Choice>> {
    active.iter_mut().for_each(|it| it.ahead = None);
    let memories = active.iter_mut().map(|it| it.cache.take()).collect();
    let sequences: Vec<_> = active
        .iter()
        .map(|it| Sequence { tokens: &it.tokens, prompt_len: it.prompt_len, stop_at: it.stop_at })
        .collect();
    let (logits, lease, pages) = batch::catch_up(&active[0].model, &sequences, memories).await?;
    let mut samplings: Vec<_> = active.iter().map(|it| it.sampling.clone()).collect();
    let rows = logits.unbind(0)?.into_iter().zip(&samplings);
    let scored: Vec<_> = rows.map(|(row, it)| it.scored.map(|_| row)).collect();
    let tokens = choose_all(active, logits, &mut samplings)?.to_vec().await?;
    lease.give_back();
    let outcomes = tokens.into_iter().zip(samplings).zip(pages).zip(scored);
    Ok(outcomes
        .map(|(((token, sampling), pages), scored)| Choice {
            scored,
            token,
            sampling,
            cache: Memory::Pooled(pages),
            ahead: None,
        })
        .collect())
}

/// A token for each row of the logits. Neighbours that choose alike do so together.
fn choose_all(
    active: &[&mut Generator],
    logits: Tensor,
    samplings: &mut [Sampling],
) -> Result<Tensor> {
    let (mut first, mut chosen) = (0, Vec::new());
    for group in active.chunk_by(|a, b| a.sampling.is_like(&b.sampling)) {
        let (mut rows, generation) =
            (logits.narrow(0, first as isize, group.len())?, &group[0].model.generation);
        let each = rows.unbind(0)?;
        let constrained = group
            .iter()
            .zip(&each)
            .map(|(it, row)| it.constrained(row.clone()))
            .collect::<Result<Vec<_>>>()?;
        if !constrained.iter().zip(&each).all(|(new, row)| new.is(row)) {
            rows = Tensor::stack(&constrained, 0)?;
        }
        let uniforms =
            samplings[first..first + group.len()].iter_mut().map(|it| it.next_uniform() as f32);
        let uniforms = Tensor::from_vec(uniforms.collect(), [group.len(), 1], logits.device())?;
        chosen.push(group[0].sampling.choose(&rows, uniforms.into(), generation.narrowing)?);
        first += group.len();
    }
    Tensor::cat(&chosen, 0)
}
