//! Normalisation over the last dimensions.

use super::{Ints, Tensor, dims::shape_from, promote::promote, tape::is_recording};
use crate::{
    DType, Result,
    base::{IS_NATIVE, require},
    ir::graph::{Op, Scaling},
};

#[coracle_derive::ops]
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
        let mut dtype = self.dtype().computed();
        for parameter in weight.into_iter().chain(bias) {
            let shape = parameter.shape();
            require!(
                shape == &last[..],
                op,
                "the weight or bias has shape {shape:?}, and must have {last:?}"
            );
            dtype = promote(dtype, parameter.dtype());
        }
        let len = last.iter().product();
        let mut result = self.standardized_times(op, len, centered, eps, weight)?;
        if let Some(bias) = bias {
            result = result.add(bias)?;
        }
        result.to_dtype(dtype)
    }

    /// Brings each of `num_groups` groups of channels in [N, C, ..] to mean 0 and variance 1. The
    /// weight and bias have one element for each channel.
    pub fn group_norm(
        &self,
        num_groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Result<Self> {
        const OP: &str = "group_norm";
        require!(
            self.ndim() >= 2 && num_groups > 0 && self.shape()[1].is_multiple_of(num_groups),
            OP,
            "shape {:?} must be [N, C, ..], where {num_groups} divides C",
            self.shape()
        );
        self.in_full_width(OP, |x| {
            let len = x.shape()[1..].iter().product::<usize>() / num_groups;
            self.standardized_times(OP, len, true, eps, Some(&x.per_channel(OP, weight, 1)?))?
                .add(x.per_channel(OP, bias, 0)?)
        })
    }

    /// Brings each channel of each example in [N, C, ..] to mean 0 and variance 1.
    pub fn instance_norm(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Result<Self> {
        let shape = self.shape();
        require!(
            shape.len() >= 3,
            "instance_norm",
            "shape {shape:?} must be [N, C] and more sizes"
        );
        self.group_norm(shape[1].max(1), weight, bias, eps)
    }

    /// One float for each position of dimension 1, shaped to broadcast over the others.
    pub(super) fn per_channel(
        &self,
        op: &'static str,
        values: Option<&Self>,
        default: i32,
    ) -> Result<Self> {
        let channels = self.shape()[1];
        let values = values
            .cloned()
            .map_or_else(|| Self::full(channels, default, DType::F32, &self.0.device), Ok)?;
        let shape = values.shape();
        require!(
            shape == [channels],
            op,
            "{channels} channels need a tensor of shape [{channels}], not {shape:?}"
        );
        values
            .to_dtype(promote(DType::F32, promote(self.dtype(), values.dtype())))?
            .along(1, self.ndim())
    }

    /// The weight's gradient normalises once more, so that only this tensor is saved, in its own dtype.
    fn standardized_times(
        &self,
        op: &'static str,
        len: usize,
        centered: bool,
        eps: f32,
        weight: Option<&Self>,
    ) -> Result<Self> {
        let plain = self.standardize(op, len, centered, eps)?;
        let Some(weight) = weight else { return Ok(plain) };
        let saved = [self.clone(), weight.clone()];
        Ok(plain.detach().mul(weight.detach())?.record(&[&plain, weight], move |grad, operand| {
            match operand {
                0 => grad.mul(&saved[1]),
                _ => grad
                    .mul(saved[0].standardize(op, len, centered, eps)?)?
                    .summed_to(saved[1].shape()),
            }
        }))
    }

    /// Normalises each run of `len` elements, into f32 or f64.
    fn standardize(&self, op: &'static str, len: usize, centered: bool, eps: f32) -> Result<Self> {
        if self.numel() == 0 {
            return self.widened();
        }
        let rows = [self.numel() / len, len];
        let deviations_and_scale = move |x: &Self| {
            let x = x.widened()?.reshaped(&rows)?;
            let x = if centered { x.centred(&1)?.1 } else { x };
            Result::<_>::Ok((x.square()?.mean(1, true)?.add(x.setting(eps))?.rsqrt()?, x))
        };
        let target = self.0.device.target();
        if !target.fusion || self.dtype() == DType::F64 || len > target.max_serial_steps {
            let (scale, deviations) = deviations_and_scale(self)?;
            return deviations.mul(scale)?.reshaped(self.shape());
        }
        let scaling = if centered { Scaling::Standard } else { Scaling::RootMeanSquare };
        let norm = Op::Norm { len, scaling };
        let result = Self::compute(op, norm, &[self], &[eps.to_bits()], self.shape(), DType::F32)?;
        let input = self.clone();
        Ok(result.record(&[self], move |grad, _| {
            if IS_NATIVE && !is_recording() {
                return Self::compute(
                    op,
                    Op::Norm { len, scaling },
                    &[grad, &input],
                    &[eps.to_bits()],
                    input.shape(),
                    DType::F32,
                );
            }
            let (grad, (scale, deviations)) =
                (grad.reshaped(&rows)?, deviations_and_scale(&input)?);
            let result = deviations.mul(&scale)?;
            let mut kept = grad.sub(result.mul(grad.mul(&result)?.mean(1, true)?)?)?;
            if centered {
                kept = kept.sub(grad.mean(1, true)?)?;
            }
            kept.mul(scale)?.reshaped(input.shape())
        }))
    }
}
