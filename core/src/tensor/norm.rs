//! Normalisation over the last dimensions.

use super::{Ints, Tensor, dims::shape_from, promote::promote};
use crate::{DType, Result, error::require, graph::Op};

impl Tensor {
    /// Scales the last dimensions, which must be `normalized_shape`, to a mean square of 1, and
    /// multiplies by `weight`.
    pub fn rms_norm(
        &self,
        normalized_shape: impl Ints,
        weight: Option<&Self>,
        eps: f32,
    ) -> Result<Self> {
        self.normalize_last("rms_norm", &normalized_shape, false, [weight, None], eps)
    }

    /// Brings the last dimensions, which must be `normalized_shape`, to mean 0 and variance 1,
    /// multiplies by `weight` and adds `bias`.
    pub fn layer_norm(
        &self,
        normalized_shape: impl Ints,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Result<Self> {
        self.normalize_last("layer_norm", &normalized_shape, true, [weight, bias], eps)
    }

    fn normalize_last(
        &self,
        op: &'static str,
        last: &dyn Ints,
        centered: bool,
        [weight, bias]: [Option<&Self>; 2],
        eps: f32,
    ) -> Result<Self> {
        self.require_float(op)?;
        let last = shape_from(op, last)?;
        require!(
            self.shape().ends_with(&last),
            op,
            "shape {:?} does not end in {last:?}",
            self.shape()
        );
        let mut dtype = self.dtype();
        for parameter in weight.into_iter().chain(bias) {
            let shape = parameter.shape();
            require!(
                shape == &last[..],
                op,
                "the weight or bias has shape {shape:?}, and must have {last:?}"
            );
            dtype = promote(op, dtype, parameter.dtype())?;
        }
        let mut result = self.standardize(op, last.iter().product(), centered, eps)?;
        if let Some(weight) = weight {
            result = result.mul(weight)?;
        }
        if let Some(bias) = bias {
            result = result.add(bias)?;
        }
        result.to_dtype(dtype)
    }

    /// Normalises each run of `len` elements, into f32.
    fn standardize(&self, op: &'static str, len: usize, centered: bool, eps: f32) -> Result<Self> {
        let target = self.device.target();
        if self.numel() == 0 || (target.fusion && len <= target.max_serial_steps) {
            return Self::compute(
                op,
                Op::Norm { len, centered },
                &[self],
                &[eps.to_bits()],
                self.shape(),
                DType::F32,
            );
        }
        let rows = self.to_dtype(DType::F32)?.reshaped(&[self.numel() / len, len])?;
        let rows = if centered { rows.sub(rows.mean(1, true)?)? } else { rows };
        rows.mul(rows.square()?.mean(1, true)?.add(eps)?.rsqrt()?)?.reshaped(self.shape())
    }
}
