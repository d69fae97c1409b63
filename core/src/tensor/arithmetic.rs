//! Arithmetic that takes more than one row of the function table.

use std::f64::consts::LOG10_E;

use super::{Operand, Tensor, promote::Yields};
use crate::{
    DType, Result, Scalar,
    base::{function::Function, require},
};

fn refuse_zero(op: &'static str, dividend: &Tensor, divisor: &Operand<'_>) -> Result<()> {
    let is_zero = !dividend.dtype().is_float() && divisor.number() == Some(Scalar::Int(0));
    require!(!is_zero, op, "integers cannot be divided by zero");
    Ok(())
}

/// `fmod`, and whether rounding the quotient down differs from rounding it towards zero.
fn truncated_remainder(a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    let rest = a.fmod(b)?;
    let differs = rest.ne(0)?.logical_and(&rest.lt(0)?.ne(b.lt(0)?)?)?;
    Ok((rest, differs))
}

#[coracle_derive::ops]
impl Tensor {
    /// `1 / x`
    pub fn reciprocal(&self) -> Result<Self> {
        self.rdiv(1)
    }

    /// The logarithm to base 10.
    pub fn log10(&self) -> Result<Self> {
        Self::in_common_dtype("log10", Yields::Float, [self.into()], |[x]| x.log()?.mul(LOG10_E))
    }

    /// The inverse tangent.
    pub fn atan(&self) -> Result<Self> {
        self.atan2(1)
    }

    /// Rounds to so many decimal places, which may be negative.
    pub fn round_to(&self, decimals: i32) -> Result<Self> {
        let scale = 10f64.powi(decimals.saturating_abs());
        self.in_full_width("round", |x| {
            if decimals < 0 {
                x.div(scale)?.round()?.mul(scale)
            } else {
                x.mul(scale)?.round()?.div(scale)
            }
        })
    }

    /// `x - trunc(x)`
    pub fn frac(&self) -> Result<Self> {
        self.sub(self.trunc()?)
    }

    /// `div` with PyTorch's `rounding_mode="trunc"`. Here and in the other divisions that round, an
    /// integer over a tensor's element that is zero gives zero.
    pub fn div_trunc<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        let other = other.into();
        refuse_zero("div_trunc", self, &other)?;
        Self::map("div_trunc", Function::TruncDiv, Yields::Same, &[self.into(), other])
    }

    /// The remainder with the sign of `self`.
    pub fn fmod<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        let other = other.into();
        refuse_zero("fmod", self, &other)?;
        Self::map("fmod", Function::Fmod, Yields::Same, &[self.into(), other])
    }

    /// The remainder with the sign of `other`.
    pub fn remainder<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        let other = other.into();
        refuse_zero("remainder", self, &other)?;
        Self::in_common_dtype("remainder", Yields::Same, [self.into(), other], |[a, b]| {
            let (rest, differs) = truncated_remainder(&a, &b)?;
            differs.where_cond(rest.add(b)?, &rest)
        })
    }

    /// Division that rounds down: `div` with PyTorch's `rounding_mode="floor"`.
    pub fn floor_divide<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        let other = other.into();
        refuse_zero("floor_divide", self, &other)?;
        Self::in_common_dtype("floor_divide", Yields::Same, [self.into(), other], |operands| {
            let [a, b] = [operands[0].detach(), operands[1].detach()];
            let (rest, differs) = truncated_remainder(&a, &b)?;
            if !a.dtype().is_float() {
                return a.div_trunc(b)?.sub(differs);
            }
            let quotient = a.sub(rest)?.div(&b)?.round()?.sub(differs)?;
            Ok(b.eq(0)?.where_cond(a.div(&b)?, quotient)?.ignoring(&[&operands[0], &operands[1]]))
        })
    }

    /// `log(e^self + e^other)`, with no overflow.
    pub fn logaddexp<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self::in_common_dtype("logaddexp", Yields::Float, [self.into(), other.into()], |[a, b]| {
            // Two infinities of one sign have no difference.
            let gap = a.eq(&b)?.where_cond(0, a.sub(&b)?.abs()?)?;
            let sum = a.maximum(&b)?.add(gap.neg()?.exp()?.log1p()?)?;
            let difference = a.sub(&b)?;
            Ok(sum.record(&[&a, &b], move |grad, operand| {
                grad.mul(difference.mul([1, -1][operand])?.sigmoid()?)
            }))
        })
    }

    /// `self + weight * (end - self)`, exact at both ends.
    pub fn lerp<'a>(&self, end: &'a Self, weight: impl Into<Operand<'a>>) -> Result<Self> {
        self.require_float("lerp")?;
        Self::in_common_dtype(
            "lerp",
            Yields::Same,
            [self.into(), end.into(), weight.into()],
            |[start, end, weight]| {
                let is_near_start = weight.abs()?.lt(0.5)?;
                let step =
                    is_near_start.where_cond(&weight, weight.sub(1)?)?.mul(end.sub(&start)?)?;
                is_near_start.where_cond(start, end)?.add(step)
            },
        )
    }

    /// At least `min`.
    pub fn clamp_min<'a>(&self, min: impl Into<Operand<'a>>) -> Result<Self> {
        Self::in_common_dtype("clamp", Yields::Same, [self.into(), min.into()], |[x, min]| {
            x.lt(&min)?.logical_or(&min.isnan()?)?.where_cond(min, x)
        })
    }

    /// At most `max`.
    pub fn clamp_max<'a>(&self, max: impl Into<Operand<'a>>) -> Result<Self> {
        Self::in_common_dtype("clamp", Yields::Same, [self.into(), max.into()], |[x, max]| {
            x.gt(&max)?.logical_or(&max.isnan()?)?.where_cond(max, x)
        })
    }

    /// At least `min`, and then at most `max`.
    pub fn clamp<'a>(
        &self,
        min: impl Into<Operand<'a>>,
        max: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        Self::in_common_dtype(
            "clamp",
            Yields::Same,
            [self.into(), min.into(), max.into()],
            |[x, min, max]| {
                // As in PyTorch, a minimum that equals the maximum gets no gradient.
                let min = if min.requires_grad() {
                    min.lt(&max)?.where_cond(&min, min.detach())?
                } else {
                    min
                };
                x.clamp_min(min)?.clamp_max(max)
            },
        )
    }

    /// Replaces NaN and the infinities. Those default to the dtype's largest and smallest numbers.
    pub fn nan_to_num(&self, nan: f64, posinf: Option<f64>, neginf: Option<f64>) -> Result<Self> {
        let largest: f64 = match self.dtype().computed() {
            DType::C64 if crate::base::HAS_COMPLEX => {
                return self.view_as_real()?.nan_to_num(nan, posinf, neginf)?.view_as_complex();
            }
            DType::F64 => f64::MAX,
            DType::F32 | DType::C64 => f32::MAX.into(),
            DType::F16 => half::f16::MAX.into(),
            DType::BF16 => half::bf16::MAX.into(),
            _ => return Ok(self.clone()),
        };
        let infinite = self
            .gt(0)?
            .where_cond(self.full_like(posinf.unwrap_or(largest))?, neginf.unwrap_or(-largest))?;
        let replacement = self.isnan()?.where_cond(nan, infinite)?.cast_like(self)?;
        self.isfinite()?.where_cond(self, replacement)
    }
}
