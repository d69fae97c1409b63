//! Powers and exponentials of square matrices. Both are made of products, and get their gradients from those.

use super::{operands::require_square, solve::checked_solve};
use crate::{
    DType, Result, Tensor,
    base::{Site, Violation},
    tensor::autocast::exactly,
};

/// The product of `n` copies of a matrix, or of its inverse if `n` is negative.
#[coracle_derive::ops]
#[track_caller]
pub fn matrix_power(a: &Tensor, n: i64) -> Result<Tensor> {
    const OP: &str = "matrix_power";
    let _site = Site::enter(OP);
    // Only an inverse needs floats.
    require_square(
        OP,
        &if n < 0 { a.clone() } else { Tensor::zeros(a.shape(), DType::F32, a.device())? },
    )?;
    if n == 0 {
        return Ok(a.eye_like()?.expand(a.shape())?.ignoring(&[a]));
    }
    let base = if n < 0 { checked_solve(OP, a, &a.eye_like()?)? } else { a.clone() };
    let count = n.unsigned_abs();
    (0..count.ilog2()).rev().try_fold(base.clone(), |power, bit| {
        let square = power.matmul(&power)?;
        if count >> bit & 1 == 1 { square.matmul(&base) } else { Ok(square) }
    })
}

/// `e^A - I` by its Taylor series, as a polynomial in `A⁴` whose coefficients are cubics in `A`.
fn series(a: &Tensor, quartets: usize) -> Result<Tensor> {
    let square = a.matmul(a)?;
    let powers = [a.clone(), square.clone(), square.matmul(a)?, square.matmul(&square)?];
    let quartet = |first: usize| {
        let term =
            |at: usize| powers[at].div((1..=first + at + 1).map(|it| it as f64).product::<f64>());
        (0..3).rev().try_fold(term(3)?, |sum, at| sum.add(term(at)?))
    };
    (0..quartets - 1).rev().try_fold(quartet(4 * quartets - 4)?, |sum, at| {
        powers[3].matmul(&sum)?.add(quartet(4 * at)?)
    })
}

/// The exponential. The sizes in each column must add up to at most 2^20, or 2^32 in f64.
#[coracle_derive::ops]
#[track_caller]
pub fn matrix_exp(a: &Tensor) -> Result<Tensor> {
    const OP: &str = "matrix_exp";
    let _site = Site::enter(OP);
    require_square(OP, a)?;
    if a.numel() == 0 {
        return Ok(a.clone());
    }
    let (quartets, most_halvings) = if a.dtype() == DType::F64 { (5, 32) } else { (3, 20) };
    let norms = a.detach().widened()?.abs()?.sum(-2, true)?.amax(-1, true)?;
    // Each matrix is halved until its norm is at most 1, and its exponential is squared as often. The graph cannot
    // depend on the data, so it has every squaring, and a matrix that needs no more passes zeros through them.
    let is_halved = |round: i32| norms.gt(2f64.powi(round));
    let scale = (0..most_halvings).try_fold(norms.ones_like(), |scale, round| {
        is_halved(round)?.where_cond(scale.mul(0.5)?, scale)
    })?;
    let exponential = exactly(|| {
        let first = series(&a.widened()?.mul(scale)?, quartets)?.add(a.eye_like()?)?;
        (0..most_halvings).try_fold(first, |power, round| {
            let base = is_halved(round)?.where_cond(&power, 0)?;
            is_halved(round)?.where_cond(base.matmul(&base)?, power)
        })
    })?;
    exponential
        .unless_matrix(&is_halved(most_halvings)?.reshape(a.batch())?, Violation::TooLarge)?
        .cast_like(a)
}
