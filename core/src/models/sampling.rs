//! Choosing a token from logits, on the device: only the token is read back.

use crate::{Result, RngState, Tensor, error::require};

/// How the next token is chosen. The same seed gives the same choices from the same logits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    state: RngState,
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, state: RngState::default() }
    }

    /// Draws from `softmax(logits / temperature)`. A temperature of 0 is greedy.
    pub fn with_temperature(temperature: f64, seed: u64) -> Result<Self> {
        let is_valid = temperature >= 0.0 && temperature.is_finite();
        require!(is_valid, "sampling", "the temperature is {temperature}, and must be 0 or more");
        Ok(Self { temperature, state: RngState { seed, draws: 0 }, ..Self::greedy() })
    }

    /// Draws only from the `k` likeliest tokens. 0 means all.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Draws only from the fewest tokens whose probabilities reach `p`, after `top_k`.
    pub fn top_p(self, p: f64) -> Result<Self> {
        require!((0.0..=1.0).contains(&p), "sampling", "top-p is {p}, and must be from 0 to 1");
        Ok(Self { top_p: p, ..self })
    }

    /// Chooses from 1-d logits. It gives -1 if they are corrupt.
    pub(super) fn choose(&mut self, logits: &Tensor) -> Result<Tensor> {
        let highest = logits.amax(0, false)?;
        let token = if self.temperature == 0.0 {
            logits.argmax(0, false)?
        } else {
            let uniform = (self.state.next() >> 40) as f64 / f64::from(1 << 24);
            self.draw(&logits.sub(&highest)?, uniform)?
        };
        highest.isfinite()?.where_cond(token, -1)
    }

    /// The highest of `logits` is 0, and `uniform` is in [0, 1).
    fn draw(&self, logits: &Tensor, uniform: f64) -> Result<Tensor> {
        let count = logits.numel();
        let kept = if self.top_k == 0 { count } else { self.top_k.min(count) };
        let (logits, tokens) = match kept < count || self.top_p < 1.0 {
            true => logits.topk(kept, 0, true)?,
            false => (logits.clone(), Tensor::arange(count, logits.device())?),
        };
        let weights = logits.mul(self.temperature.recip().clamp(1e-30, 1e30))?.exp()?;
        // Rounding in the running sum must not give a token with no weight a chance.
        let running = weights.gt(0)?.where_cond(weights.cumsum(0)?, -1)?;
        let total = running.amax(0, false)?;
        let total =
            running.ge(total.mul(self.top_p)?)?.where_cond(&running, &total)?.amin(0, false)?;
        let is_past = running.gt(total.mul(uniform)?)?.logical_or(&running.ge(&total)?)?;
        let places = Tensor::arange(kept, logits.device())?;
        let place = is_past.where_cond(&places, i32::MAX)?.amin(0, false)?;
        places.eq(place)?.where_cond(tokens, -1)?.amax(0, false)
    }
}

#[cfg(test)]
mod tests {
    use super::Sampling;
    use crate::{Device, Tensor};

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let on_cpu =
            |values: &[f32]| Tensor::from_slice(values, values.len(), &Device::cpu()).unwrap();
        let read = |token: Tensor| pollster::block_on(token.item::<i32>()).unwrap();
        let logits = on_cpu(&[0.25f32, 1.0, 0.0, 0.5, 0.75].map(f32::ln));
        let at = |temperature| Sampling::with_temperature(temperature, 7).unwrap();
        for (mut sampling, weights) in [
            (at(1.0), [1, 4, 0, 2, 3]),
            (at(0.5), [1, 16, 0, 4, 9]),
            (at(1e-300), [0, 1, 0, 0, 0]),
            (at(1e300), [1, 1, 0, 1, 1]),
            (at(1.0).top_k(3), [0, 4, 0, 2, 3]),
            (at(1.0).top_k(99), [1, 4, 0, 2, 3]),
            (at(1.0).top_p(0.6).unwrap(), [0, 4, 0, 0, 3]),
            (at(1.0).top_p(0.0).unwrap(), [0, 1, 0, 0, 0]),
            (at(1.0).top_k(2).top_p(0.55).unwrap(), [0, 1, 0, 0, 0]),
        ] {
            // Evenly spread numbers give each token exactly its share.
            let (mut counts, total) = ([0; 5], weights.iter().sum::<i32>());
            for step in 0..10 * total {
                let uniform = (f64::from(step) + 0.5) / f64::from(10 * total);
                counts[read(sampling.draw(&logits, uniform).unwrap()) as usize] += 1;
            }
            assert_eq!(counts, weights.map(|it| 10 * it), "{sampling:?}");

            let mut counts = [0; 5];
            (0..20_000).for_each(|_| counts[read(sampling.choose(&logits).unwrap()) as usize] += 1);
            for (count, expected) in counts.into_iter().zip(weights.map(|it| 20_000 * it / total)) {
                assert!(
                    i32::abs(count - expected) <= expected.min(250),
                    "{sampling:?}: {counts:?}"
                );
            }
        }
        assert_eq!(read(at(1.0).top_k(1).choose(&on_cpu(&[0.0, f32::NAN])).unwrap()), -1);
    }
}
