//! How a gradient changes a parameter. Each rule but Muon is elementwise, so it fuses into one kernel that
//! overwrites the parameter and its state.

use crate::{Result, Tensor, base::require, nn::Parameter};

/// The numbers of a rule that change from step to step. A compiled step takes them as arguments.
pub(crate) type Factors<T> = [T; 5];

/// What an update takes besides the parameter, its gradient and its state.
pub(crate) struct Terms<'a> {
    pub factors: Factors<Tensor>,
    /// While this is false on the device, the update changes nothing.
    pub is_taken: Option<&'a Tensor>,
}

impl Terms<'_> {
    /// It is applied to each result as that is made, so that all stay in one kernel.
    pub fn if_taken(&self, new: Tensor, old: &Tensor) -> Result<Tensor> {
        self.is_taken.map_or_else(|| Ok(new.clone()), |it| it.where_cond(&new, old))
    }
}

/// What each rule defines.
pub(super) trait Method {
    fn lr(&self) -> f64;

    fn check(&self, parameters: &[Parameter]) -> Result<()>;

    /// PyTorch's names for the tensors of a parameter's state.
    fn state_names(&self) -> &'static [&'static str];

    /// For a parameter's update with this number, from 1.
    fn factors(&self, lr: f64, steps: u64) -> Factors<f64>;

    /// The next value, from the value and its gradient.
    fn update(
        &self,
        operands: [&Tensor; 2],
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor>;
}

pub(super) fn check_settings(amounts: &[f64], is_sound: bool) -> Result<()> {
    require!(
        is_sound && amounts.iter().all(|it| (0.0..f64::INFINITY).contains(it)),
        "optimizer",
        "no setting can be negative, betas must be below 1, and Nesterov needs momentum with no dampening"
    );
    Ok(())
}

/// Stochastic gradient descent.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// The share of the velocity that each step keeps.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The share of each gradient that does not reach the velocity.
    pub fn dampening(self, dampening: f64) -> Self {
        Self { dampening, ..self }
    }

    /// Nesterov's momentum.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The multiple of the parameter that is added to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Method for Sgd {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn check(&self, _: &[Parameter]) -> Result<()> {
        check_settings(
            &[self.momentum, self.weight_decay],
            !self.nesterov || (self.momentum > 0.0 && self.dampening == 0.0),
        )
    }

    fn state_names(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum_buffer"] }
    }

    /// The first gradient becomes the velocity as it is.
    fn factors(&self, lr: f64, steps: u64) -> Factors<f64> {
        [lr, if steps > 1 { 1.0 - self.dampening } else { 1.0 }, self.momentum, 0.0, 0.0]
    }

    fn update(
        &self,
        [value, grad]: [&Tensor; 2],
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        let [lr, share, momentum, ..] = &terms.factors;
        let mut direction = with_decay(grad, value, self.weight_decay)?;
        if let [velocity] = state {
            let new = velocity.mul(momentum)?.add(direction.mul(share)?)?;
            *velocity = terms.if_taken(new, velocity)?;
            direction = if self.nesterov {
                direction.add(velocity.mul(momentum)?)?
            } else {
                velocity.clone()
            };
        }
        terms.if_taken(value.sub(direction.mul(lr)?)?, value)
    }
}

pub(super) fn with_decay(grad: &Tensor, value: &Tensor, weight_decay: f64) -> Result<Tensor> {
    if weight_decay == 0.0 { Ok(grad.clone()) } else { grad.add(value.mul(weight_decay)?) }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Moments {
    lr: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    is_decoupled: bool,
    amsgrad: bool,
}

impl Method for Moments {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn check(&self, _: &[Parameter]) -> Result<()> {
        check_settings(
            &[self.eps, self.weight_decay],
            self.betas.iter().all(|beta| (0.0..1.0).contains(beta)),
        )
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][..2 + usize::from(self.amsgrad)]
    }

    fn factors(&self, lr: f64, steps: u64) -> Factors<f64> {
        let [first_share, second_share] =
            self.betas.map(|beta| 1.0 - beta.powi(steps.try_into().unwrap_or(i32::MAX)));
        let (kept_share, beta) = (1.0 - lr * self.weight_decay, self.betas[0]);
        [lr / first_share, second_share.sqrt().recip(), kept_share, beta, 1.0 - beta]
    }

    fn update(
        &self,
        [value, grad]: [&Tensor; 2],
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        let [rate, correction, kept_share, old_share, new_share] = &terms.factors;
        let grad =
            with_decay(grad, value, if self.is_decoupled { 0.0 } else { self.weight_decay })?;
        let (mean, beta) = (state[0].mul(old_share)?.add(grad.mul(new_share)?)?, self.betas[1]);
        state[0] = terms.if_taken(mean, &state[0])?;
        let square = state[1].mul(beta)?.add(grad.square()?.mul(1.0 - beta)?)?;
        state[1] = terms.if_taken(square, &state[1])?;
        if let [_, square, largest] = state {
            *largest = terms.if_taken(largest.maximum(&*square)?, largest)?;
        }
        let spread = state[state.len() - 1].sqrt()?.mul(correction)?.add(self.eps)?;
        let kept = if self.is_decoupled { value.mul(kept_share)? } else { value.clone() };
        terms.if_taken(kept.sub(state[0].mul(rate)?.div(spread)?)?, value)
    }
}

macro_rules! adams {
    ($($(#[$doc:meta])* $name:ident: $is_decoupled:literal, $weight_decay:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[must_use]
        pub struct $name(Moments);

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", $weight_decay, ".")]
            pub fn new(lr: f64) -> Self {
                let (weight_decay, is_decoupled) = ($weight_decay, $is_decoupled);
                Self(Moments { lr, betas: [0.9, 0.999], eps: 1e-8, weight_decay, is_decoupled, amsgrad: false })
            }

            /// The shares of the averages of the gradient and of its square that each step keeps.
            pub fn betas(self, first: f64, second: f64) -> Self {
                Self(Moments { betas: [first, second], ..self.0 })
            }

            /// What is added to the divisor.
            pub fn eps(self, eps: f64) -> Self {
                Self(Moments { eps, ..self.0 })
            }

            /// How strongly parameters are drawn to zero.
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self(Moments { weight_decay, ..self.0 })
            }

            /// Divides by the largest average of the square so far, in place of the latest.
            pub fn amsgrad(self, amsgrad: bool) -> Self {
                Self(Moments { amsgrad, ..self.0 })
            }
        }

        impl From<$name> for Rule {
            fn from(rule: $name) -> Self {
                Self(Kind::Adam(rule.0))
            }
        }
    )*};
}

adams! {
    /// Adam, whose weight decay is added to the gradient.
    Adam: false, 0.0;
    /// Adam with a weight decay that shrinks the parameter directly.
    AdamW: true, 0.01;
}

/// Any rule, such as [`Sgd`] or [`AdamW`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule(pub(super) Kind);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Sgd(Sgd),
    Adam(Moments),
    #[cfg(feature = "optimizers")]
    RmsProp(super::RmsProp),
    #[cfg(feature = "optimizers")]
    Adagrad(super::Adagrad),
    #[cfg(feature = "optimizers")]
    Muon(super::Muon),
}

impl From<Sgd> for Rule {
    fn from(rule: Sgd) -> Self {
        Self(Kind::Sgd(rule))
    }
}

impl Rule {
    fn method(&self) -> &dyn Method {
        match &self.0 {
            Kind::Sgd(it) => it,
            Kind::Adam(it) => it,
            #[cfg(feature = "optimizers")]
            Kind::RmsProp(it) => it,
            #[cfg(feature = "optimizers")]
            Kind::Adagrad(it) => it,
            #[cfg(feature = "optimizers")]
            Kind::Muon(it) => it,
        }
    }

    pub(super) fn lr(&self) -> f64 {
        self.method().lr()
    }

    pub(super) fn check(&self, parameters: &[Parameter]) -> Result<()> {
        self.method().check(parameters)
    }

    pub(crate) fn state_names(&self) -> &'static [&'static str] {
        self.method().state_names()
    }

    /// What a traced update depends on: the rule, less the settings that schedulers change and that
    /// reach it only as factors.
    #[cfg(feature = "compile")]
    pub(crate) fn form(mut self) -> Self {
        match &mut self.0 {
            Kind::Sgd(it) => (it.lr, it.momentum) = (0.0, (it.momentum != 0.0).into()),
            Kind::Adam(it) => {
                (it.lr, it.betas[0]) = (0.0, 0.0);
                it.weight_decay = if it.is_decoupled { 0.0 } else { it.weight_decay };
            }
            #[cfg(feature = "optimizers")]
            _ => {}
        }
        self
    }

    pub(super) fn factors(&self, lr: f64, steps: u64) -> Factors<f64> {
        self.method().factors(lr, steps)
    }

    /// The parameter's next value, in its lane. `state` has a tensor for each name, and starts as zeros.
    pub(crate) fn update(
        &self,
        value: &Tensor,
        grad: &Tensor,
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        if value.dtype().is_computed_complex() {
            return self.update_parts(value, grad, state, terms);
        }
        // As the end of the gradient's own kernel, the update could not work in place.
        grad.node().keep_unfused();
        let operands = [&value.detach().widened()?, &grad.widened()?];
        self.method().update(operands, state, terms)
    }

    /// As in PyTorch, the two parts of a complex number are two parameters.
    fn update_parts(
        &self,
        value: &Tensor,
        grad: &Tensor,
        state: &mut [Tensor],
        terms: &Terms<'_>,
    ) -> Result<Tensor> {
        let mut parts = state.iter().map(Tensor::view_as_real).collect::<Result<Vec<_>>>()?;
        let next =
            self.update(&value.detach().view_as_real()?, &grad.view_as_real()?, &mut parts, terms)?;
        for (whole, parts) in state.iter_mut().zip(parts) {
            *whole = parts.view_as_complex()?;
        }
        next.view_as_complex()
    }
}
