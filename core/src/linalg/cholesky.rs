//! The Cholesky factor of a positive definite matrix.

use super::{
    Triangle,
    kernels::{Kernel, first_block, takes_whole},
    operands::{on_reals, recorded, require_square},
    triangular::checked_solve,
};
use crate::{
    Result, Tensor,
    base::{Site, Violation},
};

/// The lower triangle `L` for which `L Lᴴ = A`. It reads only the lower triangle of `a`, and its gradient is symmetric.
#[coracle_derive::ops]
#[track_caller]
pub fn cholesky(a: &Tensor) -> Result<Tensor> {
    const OP: &str = "cholesky";
    let _site = Site::enter(OP);
    require_square(OP, a)?;
    on_reals(OP, [&a.with_real_diagonal()?], |[a]| {
        let lower = in_blocks(&a.detach())?;
        let diagonal = lower.main_diagonal()?;
        let is_definite = diagonal.gt(0)?.logical_and(&diagonal.isfinite()?)?.all(-1, false)?;
        let [lower] = recorded(
            &a,
            &[lower.unless_matrix(&is_definite.logical_not()?, Violation::Indefinite)?],
            pullback,
        );
        Ok(lower)
    })
}

fn in_blocks(a: &Tensor) -> Result<Tensor> {
    if takes_whole(a) || a.numel() == 0 {
        return Kernel::Cholesky.apply(&[a]);
    }
    let first = first_block(a.sides()[0]);
    let [top, bottom] = a.cut(-2, first)?;
    let ([corner, beside], [below, rest]) = (top.cut(-1, first)?, bottom.cut(-1, first)?);
    let corner = in_blocks(&corner)?;
    let below = Triangle::Lower.solve(&corner, &below.mt()?)?.mt()?;
    let rest = in_blocks(&rest.sub(below.matmul(&below.mt()?)?)?)?;
    Tensor::cat(
        &[Tensor::cat(&[corner, beside.zeros_like()], -1)?, Tensor::cat(&[below, rest], -1)?],
        -2,
    )
}

fn pullback([lower]: &[Tensor; 1], _: usize, grad: &Tensor) -> Result<Tensor> {
    let inner = lower.mt()?.matmul(grad)?;
    let symmetric = inner.tril(0)?.add(inner.tril(-1)?.mt()?)?.mul(0.5)?;
    Triangle::Lower.solve_from_right(lower, &Triangle::Upper.solve(&lower.mt()?, &symmetric)?)
}

/// The `X` for which `L Lᴴ X = B`, where `lower` is what [`cholesky`] gave. The order of the two is PyTorch's.
#[coracle_derive::ops]
#[track_caller]
pub fn cholesky_solve(b: &Tensor, lower: &Tensor) -> Result<Tensor> {
    const OP: &str = "cholesky_solve";
    let _site = Site::enter(OP);
    let factor = lower.detach();
    let half = checked_solve(OP, &factor, b, Triangle::Lower)?;
    let solution = checked_solve(OP, &factor.adjoint()?, &half, Triangle::Upper)?;
    let (saved, result, shape) = (lower.clone(), solution.detach(), b.shape().to_vec());
    // As in PyTorch, the factor's gradient fills both triangles.
    Ok(solution.record_jointly(&[b, lower], move |pull| {
        let of_right = cholesky_solve(pull.grad, &saved)?;
        pull.each(|operand| {
            if operand == 0 {
                return of_right.summed_to(&shape);
            }
            let outer = of_right.matmul(&pull.result(&result).adjoint()?)?;
            outer.add(outer.adjoint()?)?.matmul(&saved.tril(0)?)?.neg()?.summed_to(saved.shape())
        })
    }))
}
