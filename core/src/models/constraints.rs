//! What a model's settings do to the logits before a token is chosen: transformers' logits
//! processors, in its order.

use serde::Deserialize;
use serde_json::Value;

use super::generation::token_ids;
use crate::{Result, Tensor};

/// The logit of a token that must not come. Some drivers assume that nothing is infinite.
pub(super) const BANNED: f32 = f32::MIN;

/// The keys have the names of generation_config.json. In a model without an encoder, those for one
/// apply to the prompt.
#[derive(Clone, Deserialize)]
pub(super) struct Constraints {
    sequence_bias: Option<Vec<(Vec<u32>, f32)>>,
    encoder_repetition_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    /// In a GGUF file, the penalty is for so many of the last tokens.
    penalty_last_n: Option<usize>,
    no_repeat_ngram_size: Option<usize>,
    encoder_no_repeat_ngram_size: Option<usize>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    min_length: Option<usize>,
    min_new_tokens: Option<usize>,
    #[serde(default)]
    forced_bos_token_id: Value,
    #[serde(default)]
    forced_eos_token_id: Value,
    exponential_decay_length_penalty: Option<(usize, f64)>,
    #[serde(default)]
    suppress_tokens: Value,
    #[serde(default)]
    begin_suppress_tokens: Value,
}

/// A reply that is about to get its next token.
pub(super) struct Progress<'a> {
    /// The prompt, and the reply so far.
    pub tokens: &'a [u32],
    pub prompt_len: usize,
    /// Its length allows no token after this one.
    pub is_last: bool,
    pub end_tokens: &'a [u32],
    /// The caller's, which prevails over the model's.
    pub repetition_penalty: Option<f32>,
}

/// The last token of `sequence`, if the text ends with the others.
fn completing(sequence: &[u32], text: &[u32]) -> Option<u32> {
    let (&last, start) = sequence.split_last()?;
    (sequence.len() <= text.len() && text.ends_with(start)).then_some(last)
}

/// True at each of `tokens`, in the shape of the logits.
fn mask(tokens: &[u32], logits: &Tensor) -> Result<Tensor> {
    let mut marks = vec![false; logits.numel()];
    for &token in tokens {
        marks.get_mut(token as usize).into_iter().for_each(|it| *it = true);
    }
    Tensor::from_vec(marks, logits.shape(), logits.device())
}

fn penalised(logits: Tensor, tokens: &[u32], penalty: Option<f32>) -> Result<Tensor> {
    let Some(penalty) = penalty.filter(|&it| it != 1.0) else { return Ok(logits) };
    let lowered = logits.lt(0)?.where_cond(logits.mul(penalty)?, logits.div(penalty)?)?;
    mask(tokens, &logits)?.where_cond(lowered, &logits)
}

impl Constraints {
    pub fn check(&self) -> Result<(), String> {
        let penalties = [
            ("repetition_penalty", self.repetition_penalty),
            ("encoder_repetition_penalty", self.encoder_repetition_penalty),
        ];
        match penalties.into_iter().find(|(_, it)| it.is_some_and(|it| it <= 0.0)) {
            Some((key, _)) => Err(format!("{key} must be positive")),
            None => Ok(()),
        }
    }

    /// From 1-d logits to those to choose from. It adds no op for a setting that is off.
    pub fn apply(&self, logits: Tensor, reply: &Progress<'_>) -> Result<Tensor> {
        let Progress { tokens, prompt_len, end_tokens, .. } = *reply;
        let mut logits = self.biased(logits, tokens)?;
        let reward = self.encoder_repetition_penalty.map(f32::recip);
        logits = penalised(logits, &tokens[..prompt_len], reward)?;
        let recent = tokens.len().saturating_sub(self.penalty_last_n.unwrap_or(usize::MAX));
        logits = penalised(
            logits,
            &tokens[recent..],
            reply.repetition_penalty.or(self.repetition_penalty),
        )?;

        if let Some((start, factor)) = self.exponential_decay_length_penalty {
            let steps = (tokens.len() - prompt_len).saturating_sub(start);
            let growth = (factor.powf(steps as f64) - 1.0).min(1e30);
            let raised = logits.add(logits.abs()?.mul(growth)?)?;
            logits = mask(end_tokens, &logits)?.where_cond(raised, &logits)?;
        }
        let mut banned = self.suppressed(reply);
        let forced = self.forced(reply);
        if forced.is_empty() {
            banned.extend(self.ruled_out(reply));
        } else {
            logits = mask(&forced, &logits)?.where_cond(0.0, logits.full_like(BANNED)?)?;
        }
        if banned.is_empty() {
            Ok(logits)
        } else {
            logits.masked_fill(&mask(&banned, &logits)?, BANNED)
        }
    }

    fn biased(&self, logits: Tensor, tokens: &[u32]) -> Result<Tensor> {
        let Some(sequences) = &self.sequence_bias else { return Ok(logits) };
        let mut biases = vec![0f32; logits.numel()];
        for (sequence, bias) in sequences {
            let place = completing(sequence, tokens).and_then(|it| biases.get_mut(it as usize));
            place.into_iter().for_each(|it| *it += bias);
        }
        logits.add(Tensor::from_vec(biases, logits.shape(), logits.device())?)
    }

    /// The tokens that would repeat an n-gram, complete a bad word, or end the reply too soon.
    fn ruled_out(&self, reply: &Progress<'_>) -> Vec<u32> {
        let Progress { tokens, prompt_len, end_tokens, .. } = *reply;
        let mut banned = Vec::new();
        for (size, source) in [
            (self.no_repeat_ngram_size, tokens),
            (self.encoder_no_repeat_ngram_size, &tokens[..prompt_len]),
        ] {
            if let Some(size @ 1..) = size {
                banned.extend(source.windows(size).filter_map(|it| completing(it, tokens)));
            }
        }
        for word in self.bad_words_ids.iter().flatten() {
            let is_end = matches!(word[..], [token] if end_tokens.contains(&token));
            banned.extend(completing(word, tokens).filter(|_| !is_end));
        }
        let least = self.min_new_tokens.map(|it| it.saturating_add(prompt_len)).or(self.min_length);
        if least.is_some_and(|it| tokens.len() < it) {
            banned.extend(end_tokens);
        }
        banned
    }

    /// The only tokens that may come, or none if the choice is free.
    fn forced(&self, reply: &Progress<'_>) -> Vec<u32> {
        match token_ids(&self.forced_eos_token_id) {
            last if reply.is_last && !last.is_empty() => last,
            _ if reply.tokens.len() == 1 => token_ids(&self.forced_bos_token_id),
            _ => Vec::new(),
        }
    }

    fn suppressed(&self, reply: &Progress<'_>) -> Vec<u32> {
        let mut banned = token_ids(&self.suppress_tokens);
        let is_start_forced = reply.prompt_len == 1 && !self.forced_bos_token_id.is_null();
        if reply.tokens.len() == reply.prompt_len + usize::from(is_start_forced) {
            banned.extend(token_ids(&self.begin_suppress_tokens));
        }
        banned
    }
}
