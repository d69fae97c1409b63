//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Tensor;
use crate::Result;

impl Tensor {
    /// `max(x, 0)`
    pub fn relu(&self) -> Result<Self> {
        self.maximum(0)
    }

    /// `x * sigmoid(x)`
    pub fn silu(&self) -> Result<Self> {
        self.in_f32("silu", |x| x.mul(x.sigmoid()?))
    }

    /// `x` times the normal distribution function of `x`.
    pub fn gelu(&self) -> Result<Self> {
        self.in_f32("gelu", |x| x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?.mul(x.mul(0.5)?))
    }

    /// [`gelu`](Self::gelu) with PyTorch's `approximate="tanh"`.
    pub fn gelu_tanh(&self) -> Result<Self> {
        self.in_f32("gelu", |x| {
            let cubic = x.square()?.mul(0.044715)?.add(1)?.mul(&x)?;
            // (1 + tanh(y)) / 2 is sigmoid(2y).
            cubic.mul(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?.sigmoid()?.mul(x)
        })
    }

    /// Exponentials that sum to 1 along a dimension.
    pub fn softmax(&self, dim: isize) -> Result<Self> {
        self.in_f32("softmax", |x| {
            if x.axes("softmax", &dim).map(|_| x.numel())? == 0 {
                return Ok(x);
            }
            let weights = x.sub(x.amax(dim, true)?)?.exp()?;
            weights.div(weights.sum(dim, true)?)
        })
    }
}
