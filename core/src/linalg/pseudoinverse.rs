//! What depends on a matrix's rank: singular values that are small enough count as zero.

use super::{
    kernels::Extent,
    operands::{epsilon, on_reals, recorded, require_matrices, require_right_side, with_columns},
    spectra::{singular_factors, svdvals},
};
use crate::{
    Result, Tensor,
    base::{Site, require},
};

/// A singular value counts if it is above both `atol`, and `rtol` times the largest.
///
/// By default `atol` is zero, and `rtol` is the dtype's epsilon times the longer side. With an `atol` alone, `rtol` is zero.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Cutoff {
    atol: f64,
    rtol: Option<f64>,
}

impl Cutoff {
    /// The absolute bound.
    pub fn atol(self, atol: f64) -> Self {
        Self { atol, ..self }
    }

    /// The relative bound.
    pub fn rtol(self, rtol: f64) -> Self {
        Self { rtol: Some(rtol), ..self }
    }

    /// Which of the sorted singular values of `a` count.
    fn passes(self, op: &'static str, a: &Tensor, values: &Tensor) -> Result<Tensor> {
        let usual = epsilon(a.dtype()) * a.sides()[0].max(a.sides()[1]) as f64;
        let rtol = self.rtol.unwrap_or(if self.atol > 0.0 { 0.0 } else { usual });
        require!(self.atol >= 0.0 && rtol >= 0.0, op, "a tolerance must be 0 or more");
        values.gt(values.slice(-1, 0, 1, 1)?.mul(rtol)?.maximum(self.atol)?)
    }
}

fn pseudoinverse(op: &'static str, given: &Tensor, cutoff: Cutoff) -> Result<Tensor> {
    on_reals(op, [given], |[a]| {
        let [values, left, right] = singular_factors(&a, Extent::Thin)?;
        let inverses = cutoff.passes(op, given, &values)?.where_cond(values.reciprocal()?, 0)?;
        let inverse = right.mt()?.mul(inverses.unsqueeze(-2)?)?.matmul(&left.mt()?)?;
        let [inverse, _] = recorded(&a, &[inverse, a.clone()], pullback);
        Ok(inverse)
    })
}

/// Golub and Pereyra's, for a rank that stays the same. The matrix itself is the second factor.
fn pullback([inverse, a]: &[Tensor; 2], which: usize, grad: &Tensor) -> Result<Tensor> {
    if which == 1 {
        return Ok(grad.clone());
    }
    // Its squares are then those of the shorter side.
    if a.sides()[0] < a.sides()[1] {
        return pullback(&[inverse.mt()?, a.mt()?], 0, &grad.mt()?)?.mt();
    }
    let inner = inverse.matmul(&grad.mt()?)?;
    let outside = grad.mt()?.sub(a.matmul(&inner)?)?.matmul(&inverse.matmul(&inverse.mt()?)?)?;
    let within = inner.sub(inner.matmul(&inverse.matmul(a)?)?)?.sub(inner.mt()?)?;
    inverse.mt()?.matmul(&within)?.add(outside)
}

/// The Moore-Penrose inverse.
#[coracle_derive::ops]
#[track_caller]
pub fn pinv(a: &Tensor, cutoff: Cutoff) -> Result<Tensor> {
    let _site = Site::enter("pinv");
    require_matrices("pinv", a)?;
    pseudoinverse("pinv", a, cutoff)
}

/// Of the `X` that bring `A X` nearest to `B`, the one of least norm. `b` is as for [`solve`](super::solve).
#[coracle_derive::ops]
#[track_caller]
pub fn lstsq(a: &Tensor, b: &Tensor, cutoff: Cutoff) -> Result<Tensor> {
    const OP: &str = "lstsq";
    let _site = Site::enter(OP);
    require_matrices(OP, a)?;
    with_columns(a, b, |b| {
        require_right_side(OP, a, b)?;
        let dtype = crate::tensor::promote::promote(a.dtype(), b.dtype());
        let inverse = pseudoinverse(OP, &a.to_dtype(dtype.widened())?, cutoff)?;
        crate::tensor::autocast::exactly(|| inverse.matmul(b))?.to_dtype(dtype)
    })
}

/// How many singular values count, as `i64`.
#[coracle_derive::ops]
#[track_caller]
pub fn matrix_rank(a: &Tensor, cutoff: Cutoff) -> Result<Tensor> {
    const OP: &str = "matrix_rank";
    let _site = Site::enter(OP);
    require_matrices(OP, a)?;
    cutoff.passes(OP, a, &svdvals(&a.detach().widened()?)?)?.sum(-1, false)
}
