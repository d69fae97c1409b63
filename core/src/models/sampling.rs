//! Choosing a token from logits, on the device: only the token is read back.

use super::{generation::Narrowing, steering::Steering};
use crate::{Operand, Result, RngState, Tensor, require};

/// How the next token is chosen. The same seed gives the same choices from the same logits.
///
/// Draws are narrowed by the `top_k`, `top_p` and `min_p` of the model's files, unless they are set here.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    narrowing: Narrowing,
    state: RngState,
    pub(super) steering: Steering,
    /// How many of the likeliest tokens are reported, if log probabilities are.
    pub(super) scored: Option<usize>,
}

const MOST_SCORED: usize = 20;

fn within(name: &str, value: f64, [least, most]: [f64; 2]) -> Result<f64> {
    require!(
        (least..=most).contains(&value),
        "sampling",
        "{name} is {value}, and must be from {least} to {most}"
    );
    Ok(value)
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        let (narrowing, state, steering) = Default::default();
        Self { temperature: 0.0, narrowing, state, steering, scored: None }
    }

    /// Draws from `softmax(logits / temperature)`. A temperature of 0 is greedy.
    pub fn with_temperature(temperature: f64, seed: u64) -> Result<Self> {
        let is_valid = temperature >= 0.0 && temperature.is_finite();
        require!(is_valid, "sampling", "the temperature is {temperature}, and must be 0 or more");
        Ok(Self { temperature, state: RngState { seed, draws: 0 }, ..Self::greedy() })
    }

    /// Draws only from the `k` likeliest tokens. 0 means all.
    pub fn top_k(mut self, k: usize) -> Self {
        self.narrowing.top_k = Some(k as f64);
        self
    }

    /// Draws only from the fewest tokens whose probabilities reach `p`, after `top_k`.
    pub fn top_p(mut self, p: f64) -> Result<Self> {
        self.narrowing.top_p = Some(within("top-p", p, [0.0, 1.0])?);
        Ok(self)
    }

    /// Draws only from the tokens that are at least `p` times as likely as the likeliest.
    pub fn min_p(mut self, p: f64) -> Result<Self> {
        self.narrowing.min_p = Some(within("min-p", p, [0.0, 1.0])?);
        Ok(self)
    }

    /// Divides the logit of each token in the prompt or the reply, or multiplies it if it is negative, as
    /// transformers does. 1 is off. It takes the place of the penalty in the model's files.
    pub fn repetition_penalty(mut self, penalty: f64) -> Result<Self> {
        self.steering.repetition_penalty =
            Some(within("the repetition penalty", penalty, [0.01, 100.0])? as f32);
        Ok(self)
    }

    /// Takes so much, from -2 to 2, off the logit of each token that the reply has already.
    pub fn presence_penalty(mut self, penalty: f64) -> Result<Self> {
        self.steering.presence_penalty =
            within("the presence penalty", penalty, [-2.0, 2.0])? as f32;
        Ok(self)
    }

    /// The same for each time that the reply has it.
    pub fn frequency_penalty(mut self, penalty: f64) -> Result<Self> {
        self.steering.frequency_penalty =
            within("the frequency penalty", penalty, [-2.0, 2.0])? as f32;
        Ok(self)
    }

    /// Adds to the logit of a token. -100 all but bans it, and 100 all but forces it.
    pub fn logit_bias(mut self, token: u32, bias: f64) -> Result<Self> {
        self.steering.biases.push((token, within("a logit bias", bias, [-100.0, 100.0])? as f32));
        Ok(self)
    }

    /// Has each [piece](super::Piece) of a reply tell its token's log probability, and those of the
    /// `likeliest` tokens, which are at most 20.
    pub fn log_probabilities(self, likeliest: usize) -> Result<Self> {
        within("the number of log probabilities", likeliest as f64, [0.0, MOST_SCORED as f64])?;
        Ok(Self { scored: Some(likeliest), ..self })
    }

    /// The same way of choosing, with draws of its own for each `number`. Give each prompt of a batch
    /// one, or equal prompts get equal replies. Number 0 has the draws of `self`.
    pub fn fork(&self, number: u64) -> Self {
        let mut forked = self.clone();
        if number > 0 {
            // Mixing twice keeps the new seed from being one of the old seed's draws.
            let seed = RngState { seed: self.state.seed, draws: number }.next_u64();
            forked.state.seed = RngState { seed, draws: 0 }.next_u64();
        }
        forked
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// The number in [0, 1) that the next choice takes.
    pub(super) fn next_uniform(&mut self) -> f64 {
        if self.is_greedy() {
            0.0
        } else {
            (self.state.next_u64() >> 40) as f64 / f64::from(1 << 24)
        }
    }

    /// Whether the two choose alike from the same logits, but for their draws.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        (self.temperature, self.narrowing) == (other.temperature, other.narrowing)
    }

    /// Chooses along the last dimension. It gives -1 where the logits are corrupt. `usual` is the model's own narrowing.
    pub(super) fn choose(
        &self,
        logits: &Tensor,
        uniform: Operand<'_>,
        usual: Narrowing,
    ) -> Result<Tensor> {
        let highest = logits.amax(-1, true)?;
        let token = if self.is_greedy() {
            logits.argmax(-1, false)?
        } else {
            self.draw(&logits.sub(&highest)?, uniform, usual)?
        };
        highest.squeeze(-1)?.isfinite()?.where_cond(token, -1)
    }

    /// The highest of each row of `logits` is 0, and `uniform` is in [0, 1). Only the `top_k` are ever sorted.
    fn draw(&self, logits: &Tensor, uniform: Operand<'_>, usual: Narrowing) -> Result<Tensor> {
        let count = logits.size(-1)?;
        let top_k = self.narrowing.top_k.or(usual.top_k).filter(|&it| it >= 1.0);
        let kept = top_k.map_or(count, |it| count.min(it as usize));
        let (logits, tokens) = match kept < count {
            true => logits.topk(kept, -1, true)?,
            false => (logits.clone(), Tensor::arange(count, logits.device())?),
        };
        // The likeliest token has a weight of 1.
        let mut weights = logits.mul(self.temperature.recip().clamp(1e-30, 1e30))?.exp()?;
        if let Some(top_p) = self.narrowing.top_p.or(usual.top_p).filter(|&it| it < 1.0) {
            weights = weights.nucleus(top_p.max(0.0))?.where_cond(&weights, 0)?;
        }
        if let Some(min_p) = self.narrowing.min_p.or(usual.min_p).filter(|&it| it > 0.0) {
            weights = weights.ge(min_p.min(1.0))?.where_cond(&weights, 0)?;
        }
        // Rounding in the running sum must not give a token with no weight a chance.
        let running = weights.gt(0)?.where_cond(weights.cumsum(-1)?, -1)?;
        let total = running.amax(-1, true)?;
        let is_past = running.gt(total.mul(uniform)?)?.logical_or(&running.ge(&total)?)?;
        let places = Tensor::arange(kept, logits.device())?;
        let place = is_past.where_cond(&places, i32::MAX)?.amin(-1, true)?;
        places.eq(place)?.where_cond(tokens, -1)?.amax(-1, false)
    }
}

#[cfg(test)]
mod tests {
    use super::{Narrowing, Sampling};
    use crate::{Device, Tensor};

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let on_cpu =
            |values: &[f32]| Tensor::from_slice(values, values.len(), &Device::cpu()).unwrap();
        let read = |token: Tensor| pollster::block_on(token.item::<i32>()).unwrap();
        let logits = on_cpu(&[0.25f32, 1.0, 0.0, 0.5, 0.75].map(f32::ln));
        let at = |temperature| Sampling::with_temperature(temperature, 7).unwrap();
        let free = Narrowing::default();
        let by_model = [
            (at(1.0), Narrowing { top_k: Some(2.0), ..free }, [0, 4, 0, 0, 3]),
            (at(1.0).top_k(0), Narrowing { top_k: Some(2.0), ..free }, [1, 4, 0, 2, 3]),
            (at(1.0), Narrowing { min_p: Some(0.4), ..free }, [0, 4, 0, 2, 3]),
            (at(1.0), Narrowing { top_p: Some(0.8), min_p: Some(0.6), ..free }, [0, 4, 0, 0, 3]),
        ];
        let by_caller = [
            (at(1.0), [1, 4, 0, 2, 3]),
            (at(0.5), [1, 16, 0, 4, 9]),
            (at(1e-300), [0, 1, 0, 0, 0]),
            (at(1e300), [1, 1, 0, 1, 1]),
            (at(1.0).top_k(3), [0, 4, 0, 2, 3]),
            (at(1.0).top_k(99), [1, 4, 0, 2, 3]),
            (at(1.0).top_p(0.6).unwrap(), [0, 4, 0, 0, 3]),
            (at(1.0).top_p(0.0).unwrap(), [0, 1, 0, 0, 0]),
            (at(1.0).top_k(2).top_p(0.55).unwrap(), [0, 1, 0, 0, 0]),
        ];
        let by_caller = by_caller.map(|(sampling, weights)| (sampling, free, weights));
        for (mut sampling, usual, weights) in by_caller.into_iter().chain(by_model) {
            // Evenly spread numbers give each token exactly its share.
            let (mut counts, total) = ([0; 5], weights.iter().sum::<i32>());
            for step in 0..10 * total {
                let uniform = (f64::from(step) + 0.5) / f64::from(10 * total);
                counts[read(sampling.draw(&logits, uniform.into(), usual).unwrap()) as usize] += 1;
            }
            assert_eq!(counts, weights.map(|it| 10 * it), "{sampling:?}");

            let mut counts = [0; 5];
            for _ in 0..20_000 {
                let uniform = sampling.next_uniform().into();
                counts[read(sampling.choose(&logits, uniform, usual).unwrap()) as usize] += 1;
            }
            for (count, expected) in counts.into_iter().zip(weights.map(|it| 20_000 * it / total)) {
                assert!(
                    i32::abs(count - expected) <= expected.min(250),
                    "{sampling:?}: {counts:?}"
                );
            }
        }
        assert_eq!(
            read(at(1.0).top_k(1).choose(&on_cpu(&[0.0, f32::NAN]), 0.5.into(), free).unwrap()),
            -1
        );
    }
}
