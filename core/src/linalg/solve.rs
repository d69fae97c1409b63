//! Square systems, inverses and determinants, all from the LU factors.

use super::{
    Triangle,
    lu::{Lu, rows_in},
    operands::{epsilon, factors_of, on_reals, require_right_side, require_square, with_columns},
};
use crate::{
    Result, Tensor,
    autograd::no_grad,
    base::{Site, Violation},
};

impl Lu {
    /// `A⁻¹ B`, or with the transpose of `A`. `a` is the matrix of these factors, and gets its gradient.
    fn solve(&self, a: &Tensor, b: &Tensor, is_transposed: bool) -> Result<Tensor> {
        let solution = no_grad(|| {
            if is_transposed {
                let packed = self.packed.mt()?.contiguous()?;
                let solution =
                    Triangle::UnitUpper.solve(&packed, &Triangle::Lower.solve(&packed, b)?)?;
                return rows_in(&self.order.argsort(-1, false)?, &solution);
            }
            let packed = self.packed.contiguous()?;
            Triangle::Upper
                .solve(&packed, &Triangle::UnitLower.solve(&packed, &rows_in(&self.order, b)?)?)
        })?;
        let (factors, saved, result, shape) =
            (self.clone(), a.clone(), solution.clone(), b.shape().to_vec());
        Ok(solution.record_jointly(&[a, b], move |pull| {
            let (of_right, solution) =
                (factors.solve(&saved, pull.grad, !is_transposed)?, pull.result(&result));
            pull.each(|operand| {
                let (left, right) =
                    if is_transposed { (&solution, &of_right) } else { (&of_right, &solution) };
                match operand {
                    0 => left.matmul(&right.mt()?)?.neg()?.summed_to(saved.shape()),
                    _ => of_right.summed_to(&shape),
                }
            })
        }))
    }

    /// Whether a pivot is no more than the rounding error of the products that were taken off it. So the scale of a row
    /// or of a column does not matter.
    fn is_singular(&self) -> Result<Tensor> {
        let products = self.packed.mul(self.packed.mt()?)?.abs()?.tril(-1)?;
        let noise = products.amax(-1, false)?.mul(2.0 * epsilon(self.packed.dtype()))?;
        self.packed.main_diagonal()?.abs()?.le(noise)?.any(-1, false)
    }

    /// The factors of a matrix that differs from this one by a rounding error, and has no pivot of zero.
    fn nudged(&self) -> Result<Self> {
        let largest = self.packed.triu(0)?.abs()?.amax([-2, -1], true)?;
        let tiny = largest.eq(0)?.where_cond(1, largest)?.mul(epsilon(self.packed.dtype()))?;
        let is_zero_pivot = self.packed.eq(0)?.logical_and(&self.packed.eye_like()?)?;
        Ok(Self { packed: is_zero_pivot.where_cond(tiny, &self.packed)?, ..self.clone() })
    }

    /// Each transposed inverse, times a factor.
    fn scaled_inverse(&self, a: &Tensor, factors: &Tensor) -> Result<Tensor> {
        self.solve(a, &a.eye_like()?.mul(factors.unsqueeze(-1)?.unsqueeze(-1)?)?, true)
    }

    fn det(&self, a: &Tensor) -> Result<Tensor> {
        let (factors, saved) = (self.clone(), a.clone());
        Ok(self.packed.main_diagonal()?.prod(-1, false)?.mul(&self.parity)?.record(
            &[a],
            move |grad, _| {
                if saved.numel() == 0 {
                    return Ok(saved.zeros_like());
                }
                // A singular matrix has cofactors too.
                let regular = factors.nudged()?;
                regular.scaled_inverse(&saved, &regular.det(&saved)?.mul(grad)?)
            },
        ))
    }
}

pub(super) fn checked_solve(op: &'static str, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    require_right_side(op, a, b)?;
    on_reals(op, [a, b], |[a, b]| {
        let factors = Lu::of(&a)?;
        let solution = factors.solve(&a, &b, false)?;
        if a.numel() == 0 {
            Ok(solution)
        } else {
            solution.unless_matrix(&factors.is_singular()?, Violation::Singular)
        }
    })
}

/// The `X` for which `A X = B`. `b` holds matrices, or is a vector, or one for each matrix of `a`.
#[coracle_derive::ops]
#[track_caller]
pub fn solve(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let _site = Site::enter("solve");
    require_square("solve", a)?;
    with_columns(a, b, |b| checked_solve("solve", a, b))
}

/// The inverse. To multiply by it, [`solve`] is faster and more accurate.
#[coracle_derive::ops]
#[track_caller]
pub fn inv(a: &Tensor) -> Result<Tensor> {
    let _site = Site::enter("inv");
    require_square("inv", a)?;
    checked_solve("inv", a, &a.eye_like()?)
}

/// The determinant.
#[coracle_derive::ops]
pub fn det(a: &Tensor) -> Result<Tensor> {
    require_square("det", a)?;
    let [determinant] = factors_of("det", a, |a| Ok([Lu::of(a)?.det(a)?]))?;
    Ok(determinant)
}

/// The sign of the determinant and the logarithm of its size, which does not overflow. They are 0 and minus infinity for a
/// singular matrix.
#[coracle_derive::ops]
pub fn slogdet(a: &Tensor) -> Result<(Tensor, Tensor)> {
    require_square("slogdet", a)?;
    let both = factors_of("slogdet", a, |a| {
        let (factors, saved) = (Lu::of(a)?, a.clone());
        let pivots = factors.packed.main_diagonal()?;
        let sign = pivots.sign()?.prod(-1, false)?.mul(&factors.parity)?.ignoring(&[a]);
        let size = pivots.abs()?.log()?.sum(-1, false)?;
        Ok([sign, size.record(&[a], move |grad, _| factors.scaled_inverse(&saved, grad))])
    });
    both.map(Into::into)
}
