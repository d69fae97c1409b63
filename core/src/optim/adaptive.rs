//! Rules that divide each gradient by how large it has been.

use super::rules::{Factors, Kind, Method, Rule, Terms, check_settings, with_decay};
use crate::{Result, Tensor, nn::Parameter};

/// PyTorch's `RMSprop`, which divides by the root of a running mean of squares.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct RmsProp {
    lr: f64,
    alpha: f64,
    eps: f64,
    weight_decay: f64,
    momentum: f64,
    centered: bool,
}

impl RmsProp {
    /// With an `alpha` of 0.99, an `eps` of 1e-8, and no momentum or weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, alpha: 0.99, eps: 1e-8, weight_decay: 0.0, momentum: 0.0, centered: false }
    }

    /// The share of the running means that each step keeps.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// What is added to the divisor.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The multiple of the parameter that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The share of the velocity that each step keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Divides by the spread of the gradient around its own running mean.
    pub fn centered(self, centered: bool) -> Self {
        Self { centered, ..self }
    }
}

impl From<RmsProp> for Rule {
    fn from(rule: RmsProp) -> Self {
        Self(Kind::RmsProp(rule))
    }
}

impl Method for RmsProp {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn check(&self, _: &[Parameter]) -> Result<()> {
        check_settings(
            &[self.alpha, 1.0 - self.alpha, self.eps, self.weight_decay, self.momentum],
            true,
        )
    }

    fn state_names(&self) -> &'static [&'static str] {
        match (self.centered, self.momentum > 0.0) {
            (false, false) => &["square_avg"],
            (false, true) => &["square_avg", "momentum_buffer"],
            (true, false) => &["square_avg", "grad_avg"],
            (true, true) => &["square_avg", "grad_avg", "momentum_buffer"],
        }
    }

    fn factors(&self, lr: f64, _: u64) -> Factors<f64> {
        [lr, 0.0, 0.0, 0.0, 0.0]
    }

    fn update(
        &self,
        [value, grad]: [&Tensor; 2],
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        let grad = with_decay(grad, value, self.weight_decay)?;
        let (means, velocity) = state.split_at_mut(1 + usize::from(self.centered));
        for (mean, new) in means.iter_mut().zip([grad.square()?, grad.clone()]) {
            *mean = terms.if_taken(mean.mul(self.alpha)?.add(new.mul(1.0 - self.alpha)?)?, mean)?;
        }
        // Rounding can leave the variance of a steady gradient below zero.
        let variance = if self.centered {
            means[0].sub(means[1].square()?)?.relu()?
        } else {
            means[0].clone()
        };
        let mut direction = grad.div(variance.sqrt()?.add(self.eps)?)?;
        if let [velocity] = velocity {
            *velocity = terms.if_taken(velocity.mul(self.momentum)?.add(direction)?, velocity)?;
            direction = velocity.clone();
        }
        terms.if_taken(value.sub(direction.mul(&terms.factors[0])?)?, value)
    }
}

/// Adagrad, which divides by the root of the sum of all squares so far.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Adagrad {
    lr: f64,
    lr_decay: f64,
    weight_decay: f64,
    initial_accumulator_value: f64,
    eps: f64,
}

impl Adagrad {
    /// With an `eps` of 1e-10, and zero for all else.
    pub fn new(lr: f64) -> Self {
        Self { lr, lr_decay: 0.0, weight_decay: 0.0, initial_accumulator_value: 0.0, eps: 1e-10 }
    }

    /// After `n` steps the learning rate is divided by `1 + n * lr_decay`.
    pub fn lr_decay(self, lr_decay: f64) -> Self {
        Self { lr_decay, ..self }
    }

    /// The multiple of the parameter that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// What the sum starts from.
    pub fn initial_accumulator_value(self, initial_accumulator_value: f64) -> Self {
        Self { initial_accumulator_value, ..self }
    }

    /// What is added to the divisor.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }
}

impl From<Adagrad> for Rule {
    fn from(rule: Adagrad) -> Self {
        Self(Kind::Adagrad(rule))
    }
}

impl Method for Adagrad {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn check(&self, _: &[Parameter]) -> Result<()> {
        check_settings(
            &[self.lr_decay, self.weight_decay, self.initial_accumulator_value, self.eps],
            true,
        )
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["sum"]
    }

    fn factors(&self, lr: f64, steps: u64) -> Factors<f64> {
        [
            lr / (1.0 + (steps - 1) as f64 * self.lr_decay),
            if steps == 1 { self.initial_accumulator_value } else { 0.0 },
            0.0,
            0.0,
            0.0,
        ]
    }

    fn update(
        &self,
        [value, grad]: [&Tensor; 2],
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        let ([rate, start, ..], sum, grad) =
            (&terms.factors, &mut state[0], with_decay(grad, value, self.weight_decay)?);
        *sum = terms.if_taken(sum.add(start)?.add(grad.square()?)?, sum)?;
        terms.if_taken(value.sub(grad.mul(rate)?.div(sum.sqrt()?.add(self.eps)?)?)?, value)
    }
}
