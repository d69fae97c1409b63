//! Square systems, inverses and determinants, all from the LU factors.

use super::{
    Triangle,
    lu::{Lu, rows_in},
    operands::{epsilon, factors_of, on_reals, require_right_side, require_square, with_columns},
    svd,
};
use crate::{
    Result, Tensor,
    autograd::no_grad,
    base::{Site, Violation},
    tensor::autocast::exactly,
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

    /// The factors of a matrix that differs from this one by far less than a rounding error, and has no pivot of zero.
    fn nudged(&self) -> Result<Self> {
        let sizes = self.packed.main_diagonal()?.abs()?;
        let smallest =
            sizes.eq(0)?.where_cond(f64::INFINITY, sizes)?.amin(-1, true)?.unsqueeze(-1)?;
        let tiny =
            smallest.isinf()?.where_cond(1, smallest)?.mul(epsilon(self.packed.dtype()).powi(2))?;
        let is_zero_pivot = self.packed.eq(0)?.logical_and(&self.packed.eye_like()?)?;
        Ok(Self { packed: is_zero_pivot.where_cond(tiny, &self.packed)?, ..self.clone() })
    }

    /// Each transposed inverse, times a factor.
    fn scaled_inverse(&self, a: &Tensor, factors: &Tensor) -> Result<Tensor> {
        self.solve(a, &a.eye_like()?.mul(factors.unsqueeze(-1)?.unsqueeze(-1)?)?, true)
    }

    fn plain_det(&self) -> Result<Tensor> {
        self.packed.main_diagonal()?.prod(-1, false)?.mul(&self.parity)
    }

    fn det(&self, a: &Tensor) -> Result<Tensor> {
        let (factors, saved) = (self.clone(), a.clone());
        Ok(unless_unknown(a, self.plain_det()?)?.record(&[a], move |grad, _| match saved.numel() {
            0 => Ok(saved.zeros_like()),
            _ => factors.cofactors(&saved)?.mul(grad.unsqueeze(-1)?.unsqueeze(-1)?),
        }))
    }

    /// A singular matrix has them too.
    fn cofactors(&self, a: &Tensor) -> Result<Tensor> {
        let (regular, saved) = (self.nudged()?, a.clone());
        let cofactors = regular.scaled_inverse(&a.detach(), &regular.plain_det()?)?;
        Ok(cofactors.record(&[a], move |grad, _| exactly(|| change_of_cofactors(&saved, grad))))
    }
}

/// As the matrix moves along a direction. Through the inverse, two large terms would cancel near a singular matrix. In the
/// bases of its singular vectors, each term is a product of all singular values but two.
fn change_of_cofactors(a: &Tensor, direction: &Tensor) -> Result<Tensor> {
    let (left, values, right) = svd(a, false)?;
    let sign = Lu::of(&left.matmul(&right)?)?.plain_det()?.sign()?.unsqueeze(-1)?.unsqueeze(-1)?;
    let is_own = a.eye_like()?.ne(0)?;
    let is_left_out = is_own.unsqueeze(1)?.logical_or(&is_own)?;
    let products =
        is_left_out.where_cond(1, values.unsqueeze(-2)?.unsqueeze(-2)?)?.prod(-1, false)?;
    let (products, inner) =
        (is_own.where_cond(0, products)?, left.mt()?.matmul(direction)?.matmul(&right.mt()?)?);
    let diagonal = products.matmul(&inner.main_diagonal()?.unsqueeze(-1)?)?;
    let change = is_own.where_cond(diagonal, inner.mt()?.mul(products)?.neg()?)?;
    left.matmul(&change)?.matmul(&right)?.mul(sign)
}

/// Elimination passes over a column of zeros, and any NaN beside it.
fn unless_unknown(a: &Tensor, number: Tensor) -> Result<Tensor> {
    a.isnan()?.any([-2, -1], false)?.where_cond(f64::NAN, number)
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
        let size = unless_unknown(a, pivots.abs()?.log()?.sum(-1, false)?)?;
        Ok([sign, size.record(&[a], move |grad, _| factors.scaled_inverse(&saved, grad))])
    });
    both.map(Into::into)
}
