//! Records the gradients that the table of scalar functions gives.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};

use super::{
    Tensor,
    promote::promote,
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
    Tensor::apply("relu", Function::IfPositive, &[&x.detach(), g], g.dtype().lane(), g.dtype())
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

pub(super) fn rule(function: Function, lane: Lane, operands: &[&Tensor], result: &Tensor) -> Rule {
    let gradients = gradients(function);
    let is_read = |place: usize| {
        let mut all = gradients.iter().zip(operands);
        all.any(|(gradient, of)| of.requires_grad() && gradient.reads.contains(&place))
    };
    let [a, b] = [place!(a), place!(b)].map(|at| is_read(at).then(|| operands[at].clone()));
    let y = is_read(place!(y)).then(|| result.detach());
    let is_stateless = gradients.iter().all(|it| it.reads == [place!(g)]);
    let pullback = Box::new(move |pull: &Pull<'_>| {
        // In the lane, so that a 16-bit gradient is rounded once, and no part of an f64 one is computed in f32.
        let widen = |it: &Tensor| match it.dtype() {
            DType::Bool => Ok(it.clone()),
            dtype if lane.is_optional() => it.to_dtype(promote(dtype, lane.dtype())),
            dtype if dtype.is_float() => it.widened(),
            _ => Ok(it.clone()),
        };
        // A complex gradient is multiplied by the conjugate of the derivative.
        let mirrors = lane.dtype().is_computed_complex() && !is_stateless;
        let mirrored = |it: Tensor| if mirrors { it.conj() } else { Ok(it) };
        let (g, y) = (mirrored(widen(pull.grad)?)?, y.as_ref().map(|y| pull.result(y)));
        let [a, b, y] = [&a, &b, &y].map(|saved| widen(saved.as_ref().unwrap_or(&g)));
        let values = [&a?, &b?, &y?, &g];
        pull.each(|of| mirrored((gradients[of].compute)(values)?))
    });
    if is_stateless { Rule::Stateless(pullback) } else { Rule::Saving(pullback) }
}
