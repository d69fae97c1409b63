//! Rotary position embedding.

use super::Tensor;
use crate::{Result, base::require};

#[coracle_derive::ops]
impl Tensor {
    /// Rotary position embedding: turns each pair `(x[i], x[i + n])` of a last dimension of size
    /// `2n` by an angle. `cos` and `sin` end in `n`, and broadcast over the other dimensions.
    ///
    /// Compute the tables on the host, since a GPU's sine is accurate only for small angles.
    pub fn rope(&self, cos: &Self, sin: &Self) -> Result<Self> {
        require!(
            cos.shape() == sin.shape()
                && self.ndim() > 0
                && cos.shape().last().map(|half| 2 * half).as_ref() == self.shape().last(),
            "rope",
            "cos {:?} and sin {:?} must both end in half the last size of {:?}",
            cos.shape(),
            sin.shape(),
            self.shape()
        );
        let halves = self.unflatten(-1, [2, cos.size(-1)?])?;
        // It has the whole shape, and so is computed within the one kernel.
        let signs =
            Self::positions(halves.shape(), self.ndim() - 1, &self.0.device)?.mul(2)?.sub(1)?;
        let crossed = halves.flip(-2)?.mul(sin.unsqueeze(-2)?)?.mul(signs)?;
        let turned = halves.mul(cos.unsqueeze(-2)?)?.add(crossed)?;
        turned.flatten(-2, -1)
    }
}
