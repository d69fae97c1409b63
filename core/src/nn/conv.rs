//! Convolution layers.

use super::{Layer, Module, Parameter, init};
use crate::{
    ConvOptions, Device, Ints, Result, Tensor,
    base::require,
    tensor::{collect, sizes_for},
};

/// A convolution over `DIMS` dimensions. Use it through an alias such as [`Conv2d`].
#[derive(Debug, Module)]
pub struct Conv<const DIMS: usize, const TRANSPOSED: bool> {
    /// [outputs, inputs / groups, kernel..], or if transposed [inputs, outputs / groups, kernel..].
    pub weight: Parameter,
    /// One for each output channel.
    pub bias: Option<Parameter>,
    #[module(skip)]
    options: ConvOptions,
}

/// See [`Tensor::conv1d`].
pub type Conv1d = Conv<1, false>;
/// See [`Tensor::conv2d`].
pub type Conv2d = Conv<2, false>;
/// See [`Tensor::conv3d`].
pub type Conv3d = Conv<3, false>;
/// See [`Tensor::conv_transpose1d`].
pub type ConvTranspose1d = Conv<1, true>;
/// See [`Tensor::conv_transpose2d`].
pub type ConvTranspose2d = Conv<2, true>;
/// See [`Tensor::conv_transpose3d`].
pub type ConvTranspose3d = Conv<3, true>;

impl<const DIMS: usize, const TRANSPOSED: bool> Conv<DIMS, TRANSPOSED> {
    /// From `inputs` channels to `outputs`, with a bias.
    pub fn new(
        inputs: usize,
        outputs: usize,
        kernel_size: impl Ints,
        options: &ConvOptions,
        device: &Device,
    ) -> Result<Self> {
        const { assert!(DIMS >= 1 && DIMS <= 3) };
        let (kernel, groups) =
            (sizes_for("conv", "kernel size", &collect(&kernel_size), DIMS, 1)?, options.groups);
        let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
        require!(
            divides,
            "conv",
            "{groups} groups must divide both {inputs} and {outputs} channels"
        );
        let channels =
            if TRANSPOSED { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
        let [weight, bias] =
            init::weight_and_bias(&[&channels, &kernel[..]].concat(), outputs, device)?;
        Ok(Self { weight, bias: Some(bias), options: options.clone() })
    }

    /// PyTorch's `bias=False`.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

#[coracle_derive::ops]
impl<const DIMS: usize, const TRANSPOSED: bool> Layer for Conv<DIMS, TRANSPOSED> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::tensor);
        x.convolution(
            "conv",
            (DIMS, TRANSPOSED),
            &self.weight.tensor(),
            bias.as_ref(),
            &self.options,
        )
    }
}
