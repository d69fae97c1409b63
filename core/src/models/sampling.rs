//! Choosing a token from logits.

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
    /// Always the likeliest token, found on the device.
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

    /// Chooses from 1-d logits.
    pub(super) async fn choose(&mut self, logits: Tensor) -> Result<u32> {
        let token = if self.temperature == 0.0 {
            let best =
                logits.amax(0, false)?.isfinite()?.where_cond(logits.argmax(0, false)?, -1)?;
            drop(logits);
            u32::try_from(best.item::<i32>().await?).ok()
        } else {
            self.draw(&logits.to_vec().await?)
        };
        token.ok_or_else(super::not_finite)
    }

    fn draw(&mut self, logits: &[f32]) -> Option<u32> {
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let mut candidates: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        let highest = logits.iter().copied().reduce(f32::max).filter(|it| it.is_finite())?;
        if logits.iter().any(|logit| logit.is_nan()) {
            return None;
        }
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, likelier);
            candidates.truncate(self.top_k);
        }
        if self.top_k > 0 || self.top_p < 1.0 {
            candidates.sort_unstable_by(likelier);
        }
        let mut total = 0.0;
        let running_totals = candidates.iter().map(|&(_, logit)| {
            total += (f64::from(logit - highest) / self.temperature).exp();
            total
        });
        let running_totals: Vec<f64> = running_totals.collect();
        let last = running_totals.partition_point(|&so_far| so_far < self.top_p * total);
        let target = self.uniform() * running_totals[last];
        Some(candidates[running_totals[..last].partition_point(|&so_far| so_far <= target)].0)
    }

    /// A number in [0, 1).
    fn uniform(&mut self) -> f64 {
        (self.state.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::Sampling;

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let at = |temperature| Sampling::with_temperature(temperature, 7).unwrap();
        for (mut sampling, weights) in [
            (at(1.0), [1, 4, 0, 2, 3]),
            (at(0.5), [1, 16, 0, 4, 9]),
            (at(1.0).top_k(3), [0, 4, 0, 2, 3]),
            (at(1.0).top_k(99), [1, 4, 0, 2, 3]),
            (at(1.0).top_p(0.6).unwrap(), [0, 4, 0, 0, 3]),
            (at(1.0).top_p(0.0).unwrap(), [0, 1, 0, 0, 0]),
            (at(1.0).top_k(2).top_p(0.55).unwrap(), [0, 1, 0, 0, 0]),
        ] {
            let mut counts = [0; 5];
            (0..20_000).for_each(|_| counts[sampling.draw(&logits).unwrap() as usize] += 1);
            for (count, weight) in counts.into_iter().zip(weights) {
                let expected = 20_000 * weight / weights.iter().sum::<i32>();
                assert!(
                    i32::abs(count - expected) <= expected.min(250),
                    "{sampling:?}: {counts:?}"
                );
            }
        }
        assert_eq!(at(1.0).draw(&[0.0, f32::NAN]), None);
    }
}
