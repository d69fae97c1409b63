//! PyTorch's short names for common cases of other ops.

use super::{Ints, Tensor};
use crate::{Result, base::require};

#[coracle_derive::ops]
impl Tensor {
    /// The transpose of a matrix. A tensor with fewer dimensions stays as it is.
    pub fn t(&self) -> Result<Self> {
        let shape = self.shape();
        require!(
            shape.len() <= 2,
            "t",
            "shape {shape:?} has more than two dimensions; use transpose"
        );
        self.transpose(0, -1)
    }

    /// The conjugate transpose of the last two dimensions.
    pub fn adjoint(&self) -> Result<Self> {
        self.axis("adjoint", -2)?;
        self.transpose(-2, -1)?.conj()
    }

    /// The same as [`reshape`](Self::reshape). Tensors never change, so a copy and a view are alike.
    pub fn view(&self, shape: impl Ints) -> Result<Self> {
        self.reshape(shape)
    }

    /// The largest of all elements. [`max_dim`](Self::max_dim) takes a dimension.
    pub fn max(&self) -> Result<Self> {
        self.amax((), false)
    }

    /// The smallest of all elements. [`min_dim`](Self::min_dim) takes a dimension.
    pub fn min(&self) -> Result<Self> {
        self.amin((), false)
    }

    /// The root of the sum of all squares. [`vector_norm`](Self::vector_norm) has other norms.
    pub fn norm(&self) -> Result<Self> {
        self.vector_norm(2.0, (), false)
    }

    /// Whether every element [is close](Self::isclose). PyTorch's tolerances are 1e-5 and 1e-8.
    pub async fn allclose(
        &self,
        other: &Self,
        rtol: f64,
        atol: f64,
        equal_nan: bool,
    ) -> Result<bool> {
        self.isclose(other, rtol, atol, equal_nan)?.all((), false)?.item().await
    }
}
