//! Special functions. They are written in simpler ops, with more terms for f64, and fuse as any others do.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, TAU};

use super::{Operand, Tensor, promote::Yields};
use crate::{DType, Result};

const EULER_GAMMA: f64 = 0.577_215_664_901_532_9;

/// The Bernoulli numbers B₂, B₄ and so on.
const BERNOULLI: [f64; 8] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
];

/// How far a dtype's series go.
struct Effort {
    /// From here on an asymptotic series is accurate, with so many terms.
    far: i32,
    far_terms: usize,
    near_terms: i32,
}

fn effort(x: &Tensor) -> Effort {
    match x.dtype() {
        DType::F64 => Effort { far: 10, far_terms: 8, near_terms: 26 },
        _ => Effort { far: 5, far_terms: 3, near_terms: 11 },
    }
}

/// The coefficients start with the constant term.
fn polynomial(x: &Tensor, coefficients: impl DoubleEndedIterator<Item = f64>) -> Result<Tensor> {
    coefficients.rev().try_fold(x.zeros_like(), |sum, coefficient| sum.mul(x)?.add(coefficient))
}

/// ζ(k) - 1, with the tail of its sum by the Euler-Maclaurin formula.
fn zeta_less_one(k: i32) -> f64 {
    const END: i32 = 200;
    let (power, end) = (f64::from(k), f64::from(END));
    let third = power * (power + 1.0) * (power + 2.0) / (720.0 * end.powi(3));
    let tail = end.powi(-k) * (end / (power - 1.0) + 0.5 + power / (12.0 * end) - third);
    (2..END).rev().fold(tail, |sum, n| sum + f64::from(n).powi(-k))
}

/// log Γ(x) for a positive `x`. Near 1 and 2, where it is zero, it keeps its digits.
fn positive_lgamma(x: &Tensor) -> Result<Tensor> {
    let Effort { far, far_terms, near_terms } = effort(x);
    let stirling = (0..far_terms).map(|at| BERNOULLI[at] / ((2 * at + 2) * (2 * at + 1)) as f64);
    let rest =
        polynomial(&x.square()?.reciprocal()?, stirling)?.div(x)?.add(0.5 * TAU.ln() - 0.5)?;
    let large = x.sub(0.5)?.mul(x.log()?.sub(1)?)?.add(rest)?;

    // Γ(whole + t) is Γ(2 + t) times or over a few factors.
    let whole = x.round()?;
    let t = x.sub(&whole)?;
    let taylor = (2..=near_terms).map(|k| zeta_less_one(k) * (-1f64).powi(k) / f64::from(k));
    let near_two = polynomial(&t, [1.0 - EULER_GAMMA].into_iter().chain(taylor))?.mul(&t)?;
    let above = (2..far).try_fold(t.ones_like(), |product, k| {
        whole.gt(k)?.where_cond(product.mul(t.add(k)?)?, product)
    })?;
    let below =
        whole.lt(2)?.where_cond(t.log1p()?, 0)?.add(whole.lt(1)?.where_cond(t.log()?, 0)?)?;
    x.lt(far)?.where_cond(near_two.add(above.log()?)?.sub(below)?, large)
}

/// ψ(x) for a positive `x`, from the series at a point further on.
fn positive_digamma(x: &Tensor) -> Result<Tensor> {
    let Effort { far, far_terms, .. } = effort(x);
    let (further, terms) =
        (x.add(far)?, (0..far_terms).map(|at| BERNOULLI[at] / (2 * at + 2) as f64));
    let inverse = further.reciprocal()?;
    let rest = polynomial(&inverse.square()?, terms)?.mul(&inverse)?.add(0.5)?.mul(inverse)?;
    (0..far).rev().try_fold(further.log()?.sub(rest)?, |sum, k| sum.sub(x.add(k)?.reciprocal()?))
}

/// π times the distance from the nearest whole number, which keeps the digits that π x would lose.
fn reduced_angle(x: &Tensor) -> Result<Tensor> {
    x.sub(x.round()?)?.mul(PI)
}

#[coracle_derive::ops]
impl Tensor {
    /// The logarithm of the size of the gamma function.
    pub fn lgamma(&self) -> Result<Self> {
        Self::in_common_dtype("lgamma", Yields::Float, [self.into()], |[given]| {
            let x = given.detach();
            let of_size = positive_lgamma(&x.abs()?)?;
            let reflected = reduced_angle(&x)?
                .sin()?
                .abs()?
                .log()?
                .add(x.abs()?.log()?)?
                .add(&of_size)?
                .rsub(PI.ln())?;
            let value =
                x.isinf()?.where_cond(f64::INFINITY, x.lt(0)?.where_cond(reflected, of_size)?)?;
            let saved = given.clone();
            Ok(value.record(&[&given], move |grad, _| grad.mul(saved.digamma()?)))
        })
    }

    /// The slope of [`lgamma`](Self::lgamma).
    pub fn digamma(&self) -> Result<Self> {
        Self::in_common_dtype("digamma", Yields::Float, [self.into()], |[x]| {
            let is_negative = x.lt(0)?;
            let angle = reduced_angle(&is_negative.where_cond(&x, 0.5)?)?;
            let reflection =
                angle.eq(0)?.where_cond(f64::NAN, angle.cos()?.div(angle.sin()?)?.mul(PI)?)?;
            positive_digamma(&is_negative.where_cond(x.rsub(1)?, &x)?)?
                .sub(is_negative.where_cond(reflection, 0)?)
        })
    }

    /// The inverse of [`erf`](Self::erf).
    pub fn erfinv(&self) -> Result<Self> {
        Self::in_common_dtype("erfinv", Yields::Float, [self.into()], |[given]| {
            // Winitzki's guess is within 0.2%, and each step of Halley's method triples the digits.
            const A: f64 = 0.147;
            let size = given.detach().abs()?;
            let logarithm = size.neg()?.log1p()?.add(size.log1p()?)?;
            let middle = logarithm.mul(0.5)?.add(2.0 / (PI * A))?;
            let guess = middle.square()?.sub(logarithm.div(A)?)?.sqrt()?.sub(middle)?.sqrt()?;
            let mut root = size.lt(0.1)?.where_cond(size.div(FRAC_2_SQRT_PI)?, guess)?;
            for _ in 0..if given.dtype() == DType::F64 { 3 } else { 2 } {
                let excess = size
                    .lt(0.4)?
                    .where_cond(root.erf()?.sub(&size)?, size.rsub(1)?.sub(root.erfc()?)?)?;
                let step = excess.mul(root.square()?.exp()?)?.div(FRAC_2_SQRT_PI)?;
                root = root.sub(step.div(step.mul(&root)?.add(1)?)?)?;
            }
            let value = size.eq(1)?.where_cond(f64::INFINITY, root)?.copysign(given.detach())?;
            Ok(value.clone().record_jointly(&[&given], move |pull| {
                pull.each(|_| {
                    pull.result(&value).square()?.exp()?.mul(pull.grad)?.div(FRAC_2_SQRT_PI)
                })
            }))
        })
    }

    /// `sin(πx) / (πx)`, which is 1 at zero.
    pub fn sinc(&self) -> Result<Self> {
        Self::in_common_dtype("sinc", Yields::Float, [self.into()], |[x]| {
            // Near zero the quotient's gradient would lose its digits.
            let is_near = x.abs()?.lt(0.1)?;
            let (near, far) = (is_near.where_cond(&x, 0)?.mul(PI)?, is_near.where_cond(1, &x)?);
            let series =
                (0..7).map(|k| (-1f64).powi(k) / (1..=2 * k + 1).map(f64::from).product::<f64>());
            let sign = far.round()?.fmod(2)?.abs()?.mul(-2)?.add(1)?.detach();
            let quotient = reduced_angle(&far)?.sin()?.mul(sign)?.div(far.mul(PI)?)?;
            is_near.where_cond(polynomial(&near.square()?, series)?, quotient)
        })
    }

    /// `self * log(other)`, or 0 where this tensor is 0 and `other` is not NaN.
    pub fn xlogy<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self::in_common_dtype("xlogy", Yields::Float, [self.into(), other.into()], |[x, y]| {
            let has_no_logarithm = y.le(0)?.logical_or(&y.isinf()?)?;
            x.mul(x.eq(0)?.logical_and(&has_no_logarithm)?.where_cond(1, y)?.log()?)
        })
    }

    /// The inverse of [`sigmoid`](Self::sigmoid). With an `eps`, the elements are first clamped to be that far from 0 and 1.
    pub fn logit(&self, eps: Option<f64>) -> Result<Self> {
        Self::in_common_dtype("logit", Yields::Float, [self.into()], |[x]| {
            let x = eps.map_or(Ok(x.clone()), |eps| x.clamp(eps, 1.0 - eps))?;
            x.div(x.rsub(1)?)?.log()
        })
    }

    /// The sizes of these elements, with the signs of `other`. A zero has a sign too.
    pub fn copysign<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
        Self::in_common_dtype(
            "copysign",
            Yields::Float,
            [self.into(), other.into()],
            |[x, other]| {
                // No comparison tells the two zeros apart, but their angles do.
                let is_negative = other.atan2(-1)?.lt(0)?;
                Ok(is_negative.where_cond(x.abs()?.neg()?, x.abs()?)?.ignoring(&[&other]))
            },
        )
    }
}
