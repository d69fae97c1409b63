//! Momentum that is made orthogonal before it is applied.

use super::rules::{Factors, Kind, Method, Rule, Terms, check_settings};
use crate::{DType, Result, Tensor, autocast, base::require, nn::Parameter};

/// Those of the polynomial that pushes each singular value towards 1.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];

/// Muon, for the matrices of hidden layers. Give all other parameters a group with [`AdamW`](super::AdamW).
///
/// It is PyTorch's, but that it iterates in f32 and not in bf16.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Muon {
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    ns_steps: u8,
    match_rms_adamw: bool,
}

impl Muon {
    /// With a weight decay of 0.1, Nesterov's momentum of 0.95, and five steps of Newton and Schulz.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            ns_steps: 5,
            match_rms_adamw: false,
        }
    }

    /// How strongly parameters are drawn to zero.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The share of the velocity that each step keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Nesterov's momentum.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// How often the polynomial is applied.
    pub fn ns_steps(self, ns_steps: u8) -> Self {
        Self { ns_steps, ..self }
    }

    /// Scales updates to about the size of AdamW's, so that one learning rate suits both.
    pub fn match_rms_adamw(self, match_rms_adamw: bool) -> Self {
        Self { match_rms_adamw, ..self }
    }

    fn orthogonalised(&self, matrix: &Tensor) -> Result<Tensor> {
        if matrix.shape()[0] > matrix.shape()[1] {
            return self.orthogonalised(&matrix.t()?)?.t();
        }
        let [linear, cubic, quintic] = COEFFICIENTS;
        (0..self.ns_steps).try_fold(matrix.div(matrix.norm()?.clamp_min(1e-7)?)?, |x, _| {
            let gram = x.matmul(&x.t()?)?;
            x.addmm(&gram.addmm(&gram, &gram, cubic, quintic)?, &x, linear, 1.0)
        })
    }
}

impl From<Muon> for Rule {
    fn from(rule: Muon) -> Self {
        Self(Kind::Muon(rule))
    }
}

impl Method for Muon {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn check(&self, parameters: &[Parameter]) -> Result<()> {
        for value in parameters.iter().map(Parameter::tensor) {
            require!(
                value.ndim() == 2 && value.dtype().is_float(),
                "optimizer",
                "Muon takes real matrices alone, not {value:?}"
            );
        }
        check_settings(&[self.weight_decay, self.momentum, 1.0 - self.momentum], true)
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn factors(&self, lr: f64, _: u64) -> Factors<f64> {
        [lr, 1.0 - lr * self.weight_decay, 0.0, 0.0, 0.0]
    }

    fn update(
        &self,
        [value, grad]: [&Tensor; 2],
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        let ([lr, kept_share, ..], velocity) = (&terms.factors, &mut state[0]);
        let blended =
            |velocity: &Tensor| velocity.mul(self.momentum)?.add(grad.mul(1.0 - self.momentum)?);
        *velocity = terms.if_taken(blended(velocity)?, velocity)?;
        let direction = if self.nesterov { blended(velocity)? } else { velocity.clone() };
        let [rows, columns] = [0, 1].map(|dim| value.shape()[dim] as f64);
        let gain = if self.match_rms_adamw {
            0.2 * rows.max(columns).sqrt()
        } else {
            (rows / columns).max(1.0).sqrt()
        };
        let step = autocast(DType::F32, || self.orthogonalised(&direction))?.mul(gain)?.mul(lr)?;
        terms.if_taken(value.mul(kept_share)?.sub(step)?, value)
    }
}
