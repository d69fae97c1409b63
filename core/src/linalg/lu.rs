//! Gaussian elimination with partial pivoting.

use super::{
    Triangle,
    kernels::{Kernel, SMALL, first_block, unpacked},
    operands::{factors_of, recorded, require_matrices},
};
use crate::{DType, Result, Tensor};

/// A GPU eliminates so many columns of a tall matrix at once.
const PANEL: usize = 32;

/// The factors of real matrices, with no gradient.
#[derive(Clone)]
pub(super) struct Lu {
    /// `L` below the diagonal, and `U` from it on.
    pub packed: Tensor,
    /// For each row of `L U`, that of the matrix.
    pub order: Tensor,
    /// The sign of that order.
    pub parity: Tensor,
}

/// Row `i` of the result is row `order[i]` of `a`. Their batches broadcast.
pub(super) fn rows_in(order: &Tensor, a: &Tensor) -> Result<Tensor> {
    let batch = Tensor::broadcast_shapes(a.batch(), &order.shape()[..order.ndim() - 1])?;
    let all = a.expand([&batch[..], &a.sides()].concat())?;
    all.pick(batch.len(), &order.unsqueeze(-1)?.with_ndim(all.ndim())?)
}

impl Lu {
    pub fn of(a: &Tensor) -> Result<Self> {
        let (a, [rows, columns]) = (a.detach(), a.sides());
        if a.numel() == 0 {
            let order = Tensor::arange(rows, a.device())?.expand(&a.shape()[..a.ndim() - 1])?;
            return Ok(Self {
                order,
                parity: Tensor::ones(a.batch(), a.dtype(), a.device())?,
                packed: a,
            });
        }
        // The order travels as floats.
        crate::require!(rows <= 1 << f32::MANTISSA_DIGITS, "lu", "{a:?} has more than 2^24 rows");
        let is_tall = rows > SMALL;
        let is_narrow = a.is_on_cpu() || columns <= if is_tall { PANEL } else { SMALL };
        if columns == 1 || (is_narrow && a.has_room_for(rows * columns)) {
            let all = Kernel::Lu { is_tall }.apply(&[&a])?;
            let [packed, order, parity] = unpacked(&all, [&[rows, columns], &[rows], &[]])?;
            return Ok(Self { packed, order: order.to_dtype(DType::I32)?, parity });
        }
        Self::in_blocks(&a, if columns > rows { rows } else { first_block(columns) })
    }

    /// Eliminates the first columns, and then what they leave of the others.
    fn in_blocks(a: &Tensor, first: usize) -> Result<Self> {
        let [left, right] = a.cut(-1, first)?;
        let left = Self::of(&left)?;
        let ([corner, below], [beside, rest]) =
            (left.packed.cut(-2, first)?, rows_in(&left.order, &right)?.cut(-2, first)?);
        let beside = Triangle::UnitLower.solve(&corner, &beside)?;
        let rest = Self::of(&rest.sub(below.matmul(&beside)?)?)?;
        let halves = [
            Tensor::cat(&[corner, beside], -1)?,
            Tensor::cat(&[rows_in(&rest.order, &below)?, rest.packed], -1)?,
        ];
        let [early, late] = left.order.cut(-1, first)?;
        Ok(Self {
            packed: Tensor::cat(&halves, -2)?,
            order: Tensor::cat(&[early, late.pick(late.ndim() - 1, &rest.order)?], -1)?,
            parity: left.parity.mul(rest.parity)?,
        })
    }
}

/// `L` and `U`.
fn triangles(packed: &Tensor) -> Result<[Tensor; 2]> {
    let rank = packed.sides()[0].min(packed.sides()[1]);
    let lower = packed.narrow(-1, 0, rank)?;
    Ok([lower.tril(-1)?.add(lower.eye_like()?)?, packed.narrow(-2, 0, rank)?.triu(0)?])
}

/// The gradient of `L U`. What lies beyond the square is a solve with it.
fn pullback([packed]: &[Tensor; 1], _: usize, grad: &Tensor) -> Result<Tensor> {
    let rank = packed.sides()[0].min(packed.sides()[1]);
    let ([top, below], [top_grad, below_grad]) = (packed.cut(-2, rank)?, grad.cut(-2, rank)?);
    let ([square, beside], [square_grad, beside_grad]) =
        (top.cut(-1, rank)?, top_grad.cut(-1, rank)?);
    let (transposed, [lower, upper]) = (square.mt()?, triangles(&square)?);
    let of_below =
        Triangle::Lower.solve_from_right(&transposed, &below_grad.narrow(-1, 0, rank)?)?;
    let of_beside = Triangle::UnitUpper.solve(&transposed, &beside_grad)?;
    let of_lower = square_grad.sub(of_beside.matmul(&beside.mt()?)?)?.tril(-1)?;
    let of_upper = square_grad.sub(below.narrow(-1, 0, rank)?.mt()?.matmul(&of_below)?)?.triu(0)?;
    let inner =
        lower.mt()?.matmul(&of_lower)?.tril(-1)?.add(of_upper.matmul(&upper.mt()?)?.triu(0)?)?;
    let of_square = Triangle::Lower
        .solve_from_right(&transposed, &Triangle::UnitUpper.solve(&transposed, &inner)?)?;
    if beside.sides()[1] > 0 {
        Tensor::cat(&[of_square, of_beside], -1)
    } else {
        Tensor::cat(&[of_square, of_below], -2)
    }
}

/// `P`, `L` and `U` for which `P L U = A`: a permutation, a lower triangle with ones on its diagonal, and an upper one.
/// A singular matrix has them too.
#[coracle_derive::ops]
pub fn lu(a: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
    require_matrices("lu", a)?;
    let factors = factors_of("lu", a, |a| {
        let Lu { packed, order, .. } = Lu::of(a)?;
        let [packed] = recorded(&rows_in(&order, a)?, &[packed], pullback);
        let permutation =
            Tensor::arange(a.sides()[0], a.device())?.unsqueeze(1)?.eq(order.unsqueeze(-2)?)?;
        let [lower, upper] = triangles(&packed)?;
        Ok([permutation, lower, upper])
    });
    factors.map(Into::into)
}
