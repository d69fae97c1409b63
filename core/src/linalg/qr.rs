//! An orthogonal matrix times an upper triangle.

use super::{
    Triangle,
    kernels::{Kernel, SMALL, unpacked},
    operands::{factors_of, recorded, require_matrices},
};
use crate::{Result, Tensor, base::require};

/// How many columns `Q` has, for a matrix with more rows than columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QrMode {
    /// As many as the matrix.
    #[default]
    Reduced,
    /// As many as it has rows. The factors then have no gradient.
    Complete,
}

/// `Q` with orthonormal columns and the upper triangle `R`, for which `Q R = A`.
#[coracle_derive::ops]
pub fn qr(a: &Tensor, mode: QrMode) -> Result<(Tensor, Tensor)> {
    require_matrices("qr", a)?;
    factors_of("qr", a, |a| Ok(recorded(a, &factorised(&a.detach(), mode)?, pullback)))
        .map(Into::into)
}

pub(super) fn factorised(a: &Tensor, mode: QrMode) -> Result<[Tensor; 2]> {
    let ([rows, columns], is_complete) = (a.sides(), mode == QrMode::Complete);
    let width = if is_complete { rows } else { rows.min(columns) };
    if a.numel() == 0 {
        let orthogonal =
            Tensor::zeros([a.batch(), &[rows, width]].concat(), a.dtype(), a.device())?;
        return Ok([orthogonal.add(orthogonal.eye_like()?)?, a.narrow(-2, 0, width)?]);
    }
    if a.is_on_cpu() || rows.max(columns) > SMALL {
        return unpacked(
            &Kernel::Qr { is_complete }.apply_on_host(a)?,
            [&[rows, width], &[width, columns]],
        );
    }
    let [upper, transposed] =
        Kernel::Reflections.apply(&[a])?.narrow(-2, 0, width)?.cut(-1, columns)?;
    Ok([transposed.mt()?, upper])
}

/// Of a wide matrix, the columns beyond the square are only turned by `Q`.
fn pullback([q, r]: &[Tensor; 2], which: usize, grad: &Tensor) -> Result<Tensor> {
    let [width, columns] = r.sides();
    require!(
        width <= columns,
        "qr",
        "the complete factors of a tall matrix have no gradient; take the reduced ones"
    );
    let [square, beside] = r.cut(-1, width)?;
    let (of_q, [of_square, of_beside]) = match which {
        0 => (grad.clone(), r.zeros_like().cut(-1, width)?),
        _ => (q.zeros_like(), grad.cut(-1, width)?),
    };
    let of_q = of_q.add(q.matmul(&beside)?.matmul(&of_beside.mt()?)?)?;
    let inner = square.matmul(&of_square.mt()?)?.sub(of_q.mt()?.matmul(q)?)?;
    let symmetric = inner.tril(0)?.add(inner.tril(-1)?.mt()?)?;
    let of_first =
        Triangle::Lower.solve_from_right(&square.mt()?, &of_q.add(q.matmul(&symmetric)?)?)?;
    Tensor::cat(&[of_first, q.matmul(&of_beside)?], -1)
}
