//! Records the gradients that the table of scalar functions gives.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};

use super::{
    Tensor,
    tape::{Pull, Rule},
};
use crate::{
    DType, Result,
    base::{Lane, function::Function},
};

/// The gradient of one operand.
struct Gradient {
    /// The places of the values that it names.
    reads: &'static [usize],
    /// A value that it does not read stands for nothing.
    compute: fn([&Tensor; 4]) -> Result<Tensor>,
}

#[rustfmt::skip]
macro_rules! place {
    (a) => { 0 };
    (b) => { 1 };
    (y) => { 2 };
    (g) => { 3 };
}

macro_rules! functions {
    ($($arity:ident {$(
        $($(#[$doc:meta])+ $method:ident $operands:tt -> $yields:ident;)*
        $name:ident $code:tt => [$(|$($value:ident),+| $gradient:expr),* $(,)?]
    )+})+) => {
        fn gradients(function: Function) -> &'static [Gradient] {
            match function {
                $($(Function::$name => &[$(Gradient {
                    reads: &[$(place!($value)),+],
                    compute: |values| {
                        $(let $value = values[place!($value)];)+
                        $gradient
                    },
                }),*],)+)+
            }
        }
    };
}

include!("../base/function/table.rs");

fn zero(g: &Tensor) -> Result<Tensor> {
    Ok(g.zeros_like().ignoring(&[g]))
}

/// The slope of the error function.
fn bell(x: &Tensor) -> Result<Tensor> {
    x.square()?.neg()?.exp()?.mul(FRAC_2_SQRT_PI)
}

fn one_less_square(x: &Tensor) -> Result<Tensor> {
    x.rsub(1)?.mul(x.add(1)?)
}

fn if_positive(x: &Tensor, g: &Tensor) -> Result<Tensor> {
    Tensor::apply("relu", Function::IfPositive, &[&x.detach(), g], Lane::F32, DType::F32)
}

/// Zero where `x < other`, half of `g` where they are equal, and all of it elsewhere.
fn unless_below(x: &Tensor, other: &Tensor, g: &Tensor) -> Result<Tensor> {
    x.lt(other)?.where_cond(0, x.eq(other)?.where_cond(g.mul(0.5)?, g)?)
}

/// `x / (a² + b²)`, or `x` at the origin.
fn per_squared_radius(x: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let radius = a.hypot(b)?;
    let radius = radius.eq(0)?.where_cond(1, &radius)?;
    x.div(&radius)?.div(&radius)
}

pub(super) fn rule(function: Function, operands: &[&Tensor], result: &Tensor) -> Rule {
    let gradients = gradients(function);
    let is_read = |place: usize| {
        let mut all = gradients.iter().zip(operands);
        all.any(|(gradient, of)| of.requires_grad() && gradient.reads.contains(&place))
    };
    let [a, b] = [place!(a), place!(b)].map(|at| is_read(at).then(|| operands[at].clone()));
    let y = is_read(place!(y)).then(|| result.detach());
    let pullback = Box::new(move |pull: &Pull<'_>| {
        // In f32, so that a 16-bit gradient is rounded once.
        let widen = |it: &Tensor| {
            if it.dtype().is_float() { it.to_dtype(DType::F32) } else { Ok(it.clone()) }
        };
        let (g, y) = (widen(pull.grad)?, y.as_ref().map(|y| pull.result(y)));
        let [a, b, y] = [&a, &b, &y].map(|saved| widen(saved.as_ref().unwrap_or(&g)));
        let values = [&a?, &b?, &y?, &g];
        pull.each(|of| (gradients[of].compute)(values))
    });
    let is_stateless = gradients.iter().all(|it| it.reads == [place!(g)]);
    if is_stateless { Rule::Stateless(pullback) } else { Rule::Saving(pullback) }
}
