//! What a caller's settings do to the logits before a token is chosen, and what it learns of them.

use super::constraints::{BANNED, Progress};
use crate::{DType, Result, Tensor};

/// The settings of a [`Sampling`](super::Sampling) that look at the text so far, or at single tokens.
#[derive(Clone, Debug, Default)]
pub(super) struct Steering {
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub biases: Vec<(u32, f32)>,
}

impl Steering {
    /// From 1-d logits to those to choose from. It adds no op for a setting that is off.
    pub fn apply(
        &self,
        logits: Tensor,
        reply: &Progress<'_>,
        allowed: Option<&[bool]>,
    ) -> Result<Tensor> {
        let (mut logits, count) = (logits.clone(), logits.numel());
        if self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 || !self.biases.is_empty()
        {
            let (mut changes, mut is_seen) = (vec![0f32; count], vec![false; count]);
            for &token in &reply.tokens[reply.prompt_len..] {
                let is_new = !std::mem::replace(&mut is_seen[token as usize], true);
                changes[token as usize] -=
                    self.frequency_penalty + if is_new { self.presence_penalty } else { 0.0 };
            }
            for &(token, bias) in &self.biases {
                changes.get_mut(token as usize).into_iter().for_each(|it| *it += bias);
            }
            logits = logits.add(Tensor::from_vec(changes, logits.shape(), logits.device())?)?;
        }
        let Some(allowed) = allowed else { return Ok(logits) };
        // A guide prevails over the model's own bans.
        let raised = logits.lt(BANNED / 2.0)?.where_cond(BANNED / 2.0, &logits)?;
        Tensor::from_slice(allowed, logits.shape(), logits.device())?.where_cond(raised, BANNED)
    }
}

/// The model's own log probabilities at one step, before the temperature, any penalty and any guide.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scores {
    /// That of the token which was chosen.
    pub chosen: f32,
    /// The likeliest tokens with theirs, from the first on.
    pub likeliest: Vec<(u32, f32)>,
}

impl Scores {
    pub(super) async fn of(logits: &Tensor, token: u32, count: usize) -> Result<Self> {
        let all = logits.to_dtype(DType::F32)?.log_softmax(-1)?.to_vec::<f32>().await?;
        let mut likeliest: Vec<(u32, f32)> = Vec::new();
        for (token, &score) in (0..).zip(&all) {
            let place = likeliest.partition_point(|it| it.1 >= score);
            if place < count {
                likeliest.insert(place, (token, score));
                likeliest.truncate(count);
            }
        }
        Ok(Self { chosen: all[token as usize], likeliest })
    }
}
