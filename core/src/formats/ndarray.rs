//! Conversions to and from the `ndarray` crate.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::{Device, Element, Result, Tensor};

impl Tensor {
    /// Copies an array or a view, whatever its strides.
    pub fn from_ndarray<T: Element, S: Data<Elem = T>, D: Dimension>(
        array: &ArrayBase<S, D>,
        device: &Device,
    ) -> Result<Self> {
        Self::from_vec(array.iter().copied().collect(), array.shape(), device)
    }

    /// Reads it into an array of any type that holds each element exactly.
    pub async fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec().await?)
            .expect("the elements fill the shape"))
    }
}
