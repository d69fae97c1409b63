//! Learning-rate schedules.

use std::f64::consts::FRAC_PI_2;

/// A factor on the learning rate for each step. It holds no state, so a resumed run goes on where
/// it stopped.
///
/// ```
/// # use coracle::optim::Schedule;
/// let schedule = Schedule::cosine(110, 0.1).warmup(10);
/// assert_eq!([0, 9, 10, 110].map(|step| schedule.factor(step)), [0.1, 1.0, 1.0, 0.1]);
/// assert!((schedule.factor(60) - 0.55).abs() < 1e-12);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    warmup: u64,
    total_steps: u64,
    final_factor: f64,
    is_linear: bool,
}

impl Schedule {
    /// Always 1.
    pub fn constant() -> Self {
        Self::cosine(0, 1.0)
    }

    /// Falls along half a cosine from 1 to `final_factor`, and stays there after `total_steps`.
    pub fn cosine(total_steps: u64, final_factor: f64) -> Self {
        Self { warmup: 0, total_steps, final_factor, is_linear: false }
    }

    /// The same along a straight line.
    pub fn linear(total_steps: u64, final_factor: f64) -> Self {
        Self { is_linear: true, ..Self::cosine(total_steps, final_factor) }
    }

    /// First rises in a straight line to 1, over so many of the steps.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// The factor after so many steps were taken.
    pub fn factor(&self, step: u64) -> f64 {
        let Some(since) = step.checked_sub(self.warmup) else {
            return (step + 1) as f64 / self.warmup as f64;
        };
        let progress = since as f64 / self.total_steps.saturating_sub(self.warmup).max(1) as f64;
        // libm gives the same bits on every platform.
        let cosine = libm::cos(FRAC_PI_2 * progress.min(1.0));
        let left = if self.is_linear { 1.0 - progress.min(1.0) } else { cosine.powi(2) };
        self.final_factor + (1.0 - self.final_factor) * left
    }
}
