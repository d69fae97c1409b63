//! Lengths of vectors, and distances and angles between them.

use super::{
    Tensor,
    blocks::{block_sizes, in_blocks},
    dims::{MAX_INTERMEDIATE, broadcast_shapes},
    promote::{Yields, promote},
};
use crate::{DType, Result, base::require};

#[coracle_derive::ops]
impl Tensor {
    /// Divides by the `p`-norm along a dimension, or by `eps` if that is larger. PyTorch's defaults
    /// are 2, 1 and 1e-12.
    pub fn normalize(&self, p: f64, dim: isize, eps: f64) -> Result<Self> {
        self.in_full_width("normalize", |x| x.div(x.vector_norm(p, dim, true)?.clamp_min(eps)?))
    }

    /// The cosine of the angle between vectors along a dimension. A length counts as at least `eps`,
    /// for which PyTorch's default is 1e-8.
    pub fn cosine_similarity(&self, other: &Self, dim: isize, eps: f64) -> Result<Self> {
        let unit = |x: Self| {
            require!(!x.dtype().is_complex(), "cosine_similarity", "it does not take c64");
            let length = x.vector_norm(2.0, dim, true)?;
            // As in PyTorch, the gradient passes through the clamp.
            x.div(length.clamp_min(eps)?.record_stateless(&[&length], |grad, _| Ok(grad.clone())))
        };
        Self::in_common_dtype(
            "cosine_similarity",
            Yields::Float,
            [self.into(), other.into()],
            |[a, b]| unit(a)?.mul(unit(b)?)?.sum(dim, false),
        )
    }

    /// The `p`-norm distance from each row of [.., P, M] to each row of [.., R, M], as [.., P, R].
    pub fn cdist(&self, other: &Self, p: f64) -> Result<Self> {
        require!(
            self.ndim() >= 2
                && other.ndim() >= 2
                && self.shape().last() == other.shape().last()
                && p >= 0.0,
            "cdist",
            "shapes {:?} and {:?} must be [.., P, M] and [.., R, M], and p ({p}) at least 0",
            self.shape(),
            other.shape()
        );
        self.require_float("cdist")?;
        let (dtype, ndim) = (promote(self.dtype(), other.dtype()), self.ndim().max(other.ndim()));
        // As [.., P, 1, M] and [.., 1, R, M], they broadcast to the differences.
        let spread = |it: &Self, dim| {
            it.to_dtype(promote(dtype, DType::F32))?.with_ndim(ndim)?.unsqueeze(dim)
        };
        let points = [spread(self, -2)?, spread(other, -3)?];
        let pairs =
            broadcast_shapes("cdist", &points[0].shape()[..ndim], &points[1].shape()[..ndim])?;
        let width = points[0].shape()[ndim];
        let sizes = block_sizes(&pairs, width, MAX_INTERMEDIATE);
        let distances = in_blocks(&points.each_ref().map(Self::detach), &sizes, &|it, _| {
            it[0].sub(&it[1])?.vector_norm(if width == 0 { 1.0 } else { p }, -1, true)
        })?;
        let (saved, result) = (points.clone(), distances.clone());
        let distances = distances.record_jointly(&points.each_ref(), move |pull| {
            let distances = pull.result(&result);
            pull.each(|of| {
                let operands = [&saved[of], &saved[1 - of], &distances, pull.grad];
                distance_gradient(operands, p)
            })
        });
        distances.reshaped(&pairs)?.to_dtype(dtype)
    }
}

/// The gradient of the first points. Its terms are summed as they are made, and never stored.
fn distance_gradient(operands: [&Tensor; 4], p: f64) -> Result<Tensor> {
    let [own, .., grad] = operands;
    let last = own.ndim() - 1;
    let (summed, kept): (Vec<_>, Vec<_>) =
        (0..last).partition(|&axis| own.shape()[axis] != grad.shape()[axis]);
    let order = [&kept[..], &summed, &[last]].concat();
    let (operands, shape) = (operands.map(|it| it.permuted(&order)), grad.permuted(&order));
    let (outer, inner) = shape.shape().split_at(kept.len());
    let terms = inner.iter().product::<usize>().saturating_mul(own.shape()[last]);
    let sums = in_blocks(&operands, &block_sizes(outer, terms, MAX_INTERMEDIATE), &|it, _| {
        let (difference, distance) = (it[0].sub(&it[1])?, &it[2]);
        // Where there is no distance, there is no direction either.
        let share = |x: Tensor| x.div(distance.eq(0)?.where_cond(1, distance)?);
        let slope = match p {
            0.0 => difference.zeros_like(),
            1.0 => difference.sign()?,
            2.0 => share(difference)?,
            f64::INFINITY => difference.sign()?.mul(difference.abs()?.eq(distance)?)?,
            _ => {
                let size = share(difference.abs()?)?.unless_zero(0.0, |it| it.pow(p - 1.0))?;
                difference.sign()?.mul(size)?
            }
        };
        let terms = slope.mul(&it[3])?;
        if summed.is_empty() {
            Ok(terms)
        } else {
            terms.sum((kept.len()..last).collect::<Vec<_>>(), true)
        }
    })?;
    sums.reshaped(own.shape())
}
