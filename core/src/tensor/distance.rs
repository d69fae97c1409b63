//! Lengths of vectors, and distances and angles between them.

use super::{Tensor, promote::Yields};
use crate::{
    Result,
    error::{Shown, require},
};

impl Tensor {
    /// Divides by the `p`-norm along a dimension, or by `eps` if that is larger. PyTorch's defaults
    /// are 2, 1 and 1e-12.
    pub fn normalize(&self, p: f64, dim: isize, eps: f64) -> Result<Self> {
        self.in_f32("normalize", |x| x.div(x.vector_norm(p, dim, true)?.clamp_min(eps)?))
    }

    /// The cosine of the angle between vectors along a dimension. A length counts as at least `eps`,
    /// for which PyTorch's default is 1e-8.
    pub fn cosine_similarity(&self, other: &Self, dim: isize, eps: f64) -> Result<Self> {
        let unit = |x: Self| {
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
            other.shape(),
            p = Shown(p)
        );
        self.require_float("cdist")?;
        let operands = [self.unsqueeze(-2)?.into(), other.unsqueeze(-3)?.into()];
        Self::in_common_dtype("cdist", Yields::Same, operands, |[a, b]| {
            a.sub(b)?.vector_norm(if a.size(-1)? == 0 { 1.0 } else { p }, -1, false)
        })
    }
}
