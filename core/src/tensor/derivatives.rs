//! The derivative of every row of the function table.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};

use super::{
    Tensor,
    tape::{Pull, Rule},
};
use crate::{
    DType, Result,
    base::{Lane, function::Function},
};

/// What a derivative reads. Whatever is saved stays in memory until the backward pass.
enum Reads {
    Nothing,
    Result,
    Operands,
    /// For each operand, just the others.
    OtherOperands,
    Condition,
    Everything,
}

fn reads(function: Function) -> Reads {
    use Function as F;
    match function {
        F::Identity | F::Neg | F::Add | F::Sub => Reads::Nothing,
        F::Floor | F::Ceil | F::Trunc | F::Round | F::Sign | F::TruncDiv => Reads::Nothing,
        F::Exp | F::Exp2 | F::Sqrt | F::Rsqrt | F::Tanh | F::Sigmoid | F::Tan | F::Relu => {
            Reads::Result
        }
        F::Mul => Reads::OtherOperands,
        F::Select | F::IfPositive => Reads::Condition,
        F::Pow | F::Hypot => Reads::Everything,
        _ => Reads::Operands,
    }
}

/// The gradient of operand `of` in `y = function(a, b)`, where `g` is that of `y`. A value that the
/// function does not read stands for nothing.
fn gradient(function: Function, of: usize, [a, b, y, g]: [&Tensor; 4]) -> Result<Tensor> {
    use Function as F;
    let (own, other) = if of == 0 { (a, b) } else { (b, a) };
    let bell = || a.square()?.neg()?.exp()?.mul(FRAC_2_SQRT_PI);
    let one_less_square = |x: &Tensor| x.rsub(1)?.mul(x.add(1)?);
    let shared_on_ties = |loses: Tensor| loses.where_cond(0, a.eq(b)?.where_cond(g.mul(0.5)?, g)?);
    let if_positive =
        |x: &Tensor| Tensor::apply("relu", F::IfPositive, &[&x.detach(), g], Lane::F32, DType::F32);
    match (function, of) {
        (F::Identity | F::Add, _) | (F::Sub | F::Fmod, 0) => Ok(g.clone()),
        (F::Neg | F::Sub, _) => g.neg(),
        (F::Floor | F::Ceil | F::Trunc | F::Round | F::Sign | F::TruncDiv, _) => {
            Ok(g.zeros_like().ignoring(&[g]))
        }
        (F::Abs, _) => g.mul(a.sign()?),
        (F::Relu, _) => if_positive(y),
        (F::IfPositive, _) => if_positive(a),
        (F::Exp, _) => g.mul(y),
        (F::Exp2, _) => g.mul(y)?.mul(LN_2),
        (F::Expm1, _) => g.mul(a.exp()?),
        (F::Log, _) => g.div(a),
        (F::Log2, _) => g.div(a.mul(LN_2)?),
        (F::Log1p, _) => g.div(a.add(1)?),
        (F::Sqrt, _) => g.div(y.mul(2)?),
        (F::Rsqrt, _) => g.mul(y.square()?.mul(y)?.mul(-0.5)?),
        (F::Tanh, _) => g.mul(one_less_square(y)?),
        (F::Sigmoid, _) => g.mul(y.rsub(1)?.mul(y)?),
        (F::Erf, _) => g.mul(bell()?),
        (F::Erfc, _) => g.mul(bell()?)?.neg(),
        (F::Sin, _) => g.mul(a.cos()?),
        (F::Cos, _) => g.mul(a.sin()?)?.neg(),
        (F::Tan, _) => g.mul(y.square()?.add(1)?),
        (F::Asin, _) => g.mul(one_less_square(a)?.rsqrt()?),
        (F::Acos, _) => g.mul(one_less_square(a)?.rsqrt()?)?.neg(),
        (F::Sinh, _) => g.mul(a.cosh()?),
        (F::Cosh, _) => g.mul(a.sinh()?),
        (F::Asinh, _) => g.div(a.hypot(1)?),
        (F::Acosh, _) => g.mul(a.sub(1)?.mul(a.add(1)?)?.rsqrt()?),
        (F::Atanh, _) => g.div(one_less_square(a)?),
        (F::Mul, _) => g.mul(other),
        (F::Div, 0) => g.div(b),
        (F::Div, _) => g.mul(a.div(b)?.div(b)?)?.neg(),
        (F::Fmod, _) => g.mul(a.div_trunc(b)?)?.neg(),
        (F::Pow, 0) => g.mul(b)?.mul(a.pow(b.eq(0)?.where_cond(0, b.sub(1)?)?)?),
        (F::Pow, _) => g.mul(y)?.mul(a.eq(0)?.logical_and(&b.ge(0)?)?.where_cond(1, a)?.log()?),
        (F::Atan2, _) => {
            let radius = a.hypot(b)?;
            let radius = radius.eq(0)?.where_cond(1, &radius)?;
            g.mul(if of == 0 { b.clone() } else { a.neg()? })?.div(&radius)?.div(&radius)
        }
        (F::Hypot, _) => g.mul(own.div(y)?),
        (F::Maximum, _) => shared_on_ties(own.lt(other)?),
        (F::Minimum, _) => shared_on_ties(own.gt(other)?),
        (F::Select, 1) => a.where_cond(g, 0),
        (F::Select, _) => a.where_cond(0, g),
        (
            F::Eq
            | F::Ne
            | F::Lt
            | F::Le
            | F::And
            | F::Or
            | F::Xor
            | F::Shl
            | F::Shr
            | F::IsFinite
            | F::IsInfinite
            | F::MulHigh
            | F::Threefry,
            _,
        ) => {
            unreachable!("only floats are recorded")
        }
    }
}

pub(super) fn rule(function: Function, operands: &[&Tensor], result: &Tensor) -> Rule {
    let reads = reads(function);
    let save = |position: usize| {
        let is_read = match reads {
            Reads::Operands | Reads::Everything => true,
            Reads::OtherOperands => operands[1 - position].requires_grad(),
            Reads::Condition => position == 0,
            Reads::Nothing | Reads::Result => false,
        };
        operands.get(position).filter(|_| is_read).map(|&operand| operand.clone())
    };
    let (a, b) = (save(0), save(1));
    let y = matches!(reads, Reads::Result | Reads::Everything).then(|| result.detach());
    let pullback = Box::new(move |pull: &Pull<'_>| {
        // In f32, so that a 16-bit gradient is rounded once.
        let widen = |it: &Tensor| {
            if it.dtype().is_float() { it.to_dtype(DType::F32) } else { Ok(it.clone()) }
        };
        let (g, y) = (widen(pull.grad)?, y.as_ref().map(|y| pull.result(y)));
        let [a, b, y] = [&a, &b, &y].map(|saved| widen(saved.as_ref().unwrap_or(&g)));
        let values = [&a?, &b?, &y?, &g];
        pull.each(|of| gradient(function, of, values))
    });
    if matches!(reads, Reads::Nothing) { Rule::Stateless(pullback) } else { Rule::Saving(pullback) }
}
