//! Norms of matrices. Those of vectors are [`Tensor::vector_norm`].

use super::{operands::require_matrices, svdvals};
use crate::{Result, Tensor, base::require};

/// A norm of a matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MatrixNorm {
    /// The root of the sum of all squares.
    #[default]
    Frobenius,
    /// The sum of the singular values.
    Nuclear,
    /// The largest singular value for 2, and the largest sum of the sizes in a column for 1, or in a row for infinity.
    /// With a minus sign, each is the smallest.
    Order(f64),
}

/// A norm of each matrix.
#[coracle_derive::ops]
#[track_caller]
pub fn matrix_norm(a: &Tensor, norm: MatrixNorm) -> Result<Tensor> {
    const OP: &str = "matrix_norm";
    let _site = crate::base::Site::enter(OP);
    require_matrices(OP, a)?;
    let order = match norm {
        MatrixNorm::Frobenius => return a.vector_norm(2.0, [-2, -1], false),
        MatrixNorm::Nuclear => return svdvals(a)?.sum(-1, false),
        MatrixNorm::Order(order) => order,
    };
    require!(
        [1.0, 2.0, f64::INFINITY].contains(&order.abs()),
        OP,
        "the order is {order}, and must be ±1, ±2 or ±infinity"
    );
    let candidates = match order.abs() {
        1.0 => a.abs()?.sum(-2, false)?,
        2.0 => svdvals(a)?,
        _ => a.abs()?.sum(-1, false)?,
    };
    if order > 0.0 { candidates.amax(-1, false) } else { candidates.amin(-1, false) }
}
