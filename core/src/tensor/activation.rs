//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{Tensor, tape::is_recording};
use crate::{
    DType, Result, Shareable,
    base::{IS_NATIVE, require},
    ir::graph::{Op, Scaling},
};

#[coracle_derive::ops]
impl Tensor {
    /// Runs a composite function in f32. For the gradient of a 16-bit tensor it runs again, so that nothing wider is saved.
    fn activated(
        &self,
        op: &'static str,
        function: impl Fn(Self) -> Result<Self> + Shareable + 'static,
    ) -> Result<Self> {
        match IS_NATIVE && self.requires_grad() && self.dtype() != self.dtype().widened() {
            true => Self::recomputed(std::slice::from_ref(self), move |it| {
                it[0].in_full_width(op, &function)
            }),
            false => self.in_full_width(op, function),
        }
    }

    /// `x * sigmoid(x)`
    pub fn silu(&self) -> Result<Self> {
        self.activated("silu", |x| x.mul(x.sigmoid()?))
    }

    /// `x` times the normal distribution function of `x`.
    pub fn gelu(&self) -> Result<Self> {
        self.activated("gelu", |x| x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?.mul(x.mul(0.5)?))
    }

    /// [`gelu`](Self::gelu) with PyTorch's `approximate="tanh"`.
    pub fn gelu_tanh(&self) -> Result<Self> {
        self.activated("gelu", |x| {
            let cubic = x.square()?.mul(0.044715)?.add(1)?.mul(&x)?;
            // (1 + tanh(y)) / 2 is sigmoid(2y).
            cubic.mul(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?.sigmoid()?.mul(x)
        })
    }

    /// `x` where it is positive, and `negative_slope * x` elsewhere. PyTorch's default is 0.01.
    pub fn leaky_relu(&self, negative_slope: f64) -> Result<Self> {
        self.activated("leaky_relu", move |x| x.gt(0)?.where_cond(&x, x.mul(negative_slope)?))
    }

    /// [`leaky_relu`](Self::leaky_relu) with one slope, or one for each position of dimension 1.
    pub fn prelu(&self, weight: &Self) -> Result<Self> {
        let channels = self.shape().get(1).copied().unwrap_or(1);
        require!(
            weight.ndim() <= 1 && [1, channels].contains(&weight.numel()),
            "prelu",
            "the weight has shape {:?}, and needs 1 or {channels} elements",
            weight.shape()
        );
        self.gt(0)?.where_cond(self, self.mul(weight.along(1, self.ndim())?)?)
    }

    /// `x` where it is positive, and `alpha * (e^x - 1)` elsewhere.
    pub fn elu(&self, alpha: f64) -> Result<Self> {
        self.activated("elu", move |x| {
            x.gt(0)?.where_cond(&x, x.clamp_max(0)?.expm1()?.mul(alpha)?)
        })
    }

    /// `log(1 + e^(beta * x)) / beta`, or `x` where `beta * x > threshold`. PyTorch's defaults are 1
    /// and 20.
    pub fn softplus(&self, beta: f64, threshold: f64) -> Result<Self> {
        self.activated("softplus", move |x| {
            let scaled = x.mul(beta)?;
            scaled.gt(threshold)?.where_cond(x, scaled.logaddexp(0)?.div(beta)?)
        })
    }

    /// `log(sigmoid(x))`
    pub fn logsigmoid(&self) -> Result<Self> {
        self.activated("logsigmoid", |x| x.neg()?.logaddexp(0)?.neg())
    }

    /// `x * tanh(softplus(x))`
    pub fn mish(&self) -> Result<Self> {
        self.activated("mish", |x| x.logaddexp(0)?.tanh()?.mul(x))
    }

    /// Clamps between two numbers. At either of them the gradient is zero.
    pub fn hardtanh(&self, min: f64, max: f64) -> Result<Self> {
        require!(min <= max, "hardtanh", "the minimum {min} is above the maximum {max}");
        self.masked_fill(&self.le(min)?, min)?.masked_fill(&self.ge(max)?, max)
    }

    /// `x / 6 + 1 / 2`, clamped between 0 and 1.
    pub fn hardsigmoid(&self) -> Result<Self> {
        self.activated("hardsigmoid", |x| x.hardtanh(-3.0, 3.0)?.add(3)?.div(6))
    }

    /// `x * hardsigmoid(x)`
    pub fn hardswish(&self) -> Result<Self> {
        self.activated("hardswish", |x| x.hardsigmoid()?.mul(x))
    }

    /// The first half of a dimension, times the sigmoid of the second.
    pub fn glu(&self, dim: isize) -> Result<Self> {
        let axis = self.axis("glu", dim)?;
        let half = self.shape()[axis] / 2;
        require!(
            2 * half == self.shape()[axis],
            "glu",
            "dimension {dim} of shape {:?} is odd",
            self.shape()
        );
        self.in_full_width("glu", |x| {
            x.sliced(axis, 0, half, 1).mul(x.sliced(axis, half, half, 1).sigmoid()?)
        })
    }

    /// Exponentials that sum to 1 along a dimension.
    pub fn softmax(&self, dim: isize) -> Result<Self> {
        self.as_wide_operand()?.in_full_width("softmax", |x| {
            let (target, len) = (x.device().target(), x.shape().last().copied().unwrap_or(0));
            let is_last = x.axes("softmax", &dim)?.first().is_some_and(|it| it + 1 == x.ndim());
            let has_kernel = (is_last && x.dtype() == DType::F32)
                && target.fusion
                && (1..=target.max_serial_steps).contains(&len);
            let by_kernel = move |operands: &[&Self]| {
                Self::compute(
                    "softmax",
                    Op::Norm { len, scaling: Scaling::Softmax },
                    operands,
                    &[0],
                    operands[0].shape(),
                    DType::F32,
                )
            };
            let result = if has_kernel {
                by_kernel(&[&x])?
            } else {
                let weights = x.detach().below_maximum("softmax", dim)?.exp()?;
                weights.div(weights.sum(dim, true)?)?
            };
            let saved = result.clone();
            Ok(result.record_jointly(&[&x], move |pull| {
                let (grad, result) = (pull.grad, pull.result(&saved));
                pull.each(|_| match IS_NATIVE && has_kernel && !is_recording() {
                    true => by_kernel(&[grad, &result]),
                    false => grad.sub(grad.mul(&result)?.sum(dim, true)?)?.mul(&result),
                })
            }))
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), accurate where that is tiny.
    pub fn log_softmax(&self, dim: isize) -> Result<Self> {
        self.as_wide_operand()?.in_full_width("log_softmax", |x| {
            let shifted = x.below_maximum("log_softmax", dim)?;
            shifted.sub(shifted.exp()?.sum(dim, true)?.log()?)
        })
    }

    /// The [`log_softmax`](Self::log_softmax) of dimension 1 at these valid classes, in f32. Neither it nor its gradient, which is
    /// one kernel, stores anything as large as this tensor.
    pub(super) fn log_softmax_at(&self, class: &Self) -> Result<Self> {
        let logits = self.detach();
        let highest = logits.widened()?.amax(1, true)?;
        let log_total = logits.sub(&highest)?.exp()?.sum(1, true)?.log()?;
        let picked = logits.pick(1, class)?.sub(&highest)?.sub(&log_total)?;
        let (saved, class) = ([self.clone()], class.clone());
        Ok(picked.record_jointly(&[self], move |pull| {
            if is_recording() {
                return pull.through(&saved, |it| it[0].widened()?.log_softmax(1)?.pick(1, &class));
            }
            let probabilities = saved[0].sub(&highest)?.sub(&log_total)?.exp()?;
            let is_own = Self::positions(probabilities.shape(), 1, class.device())?.eq(&class)?;
            pull.each(|_| is_own.sub(&probabilities)?.mul(pull.grad))
        }))
    }

    /// Shifted so that no exponential overflows. The shift cancels, and so needs no gradient.
    fn below_maximum(&self, op: &'static str, dim: isize) -> Result<Self> {
        self.axes(op, &dim)?;
        if self.numel() == 0 { Ok(self.clone()) } else { self.sub(self.detach().amax(dim, true)?) }
    }
}
