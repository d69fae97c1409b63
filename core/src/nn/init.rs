//! Starting values for parameters, from the device's generator.

use crate::{Device, Ints, Result, Tensor, base::require};

/// Uniform between `-bound` and `bound`.
pub fn uniform(shape: impl Ints, bound: f64, device: &Device) -> Result<Tensor> {
    Tensor::rand(shape, device)?.mul(2.0 * bound)?.sub(bound)
}

/// Normal with mean 0.
pub fn normal(shape: impl Ints, std: f64, device: &Device) -> Result<Tensor> {
    Tensor::randn(shape, device)?.mul(std)
}

/// Uniform with variance `gain² / fan_in`. A gain of √2 suits ReLU.
pub fn kaiming_uniform(shape: &[usize], gain: f64, device: &Device) -> Result<Tensor> {
    uniform(shape, gain * (3.0 / fans(shape)?[0]).sqrt(), device)
}

/// Normal with variance `gain² / fan_in`.
pub fn kaiming_normal(shape: &[usize], gain: f64, device: &Device) -> Result<Tensor> {
    normal(shape, gain / fans(shape)?[0].sqrt(), device)
}

/// Uniform with variance `2 gain² / (fan_in + fan_out)`.
pub fn xavier_uniform(shape: &[usize], gain: f64, device: &Device) -> Result<Tensor> {
    uniform(shape, gain * (6.0 / fans(shape)?.iter().sum::<f64>()).sqrt(), device)
}

/// Normal with variance `2 gain² / (fan_in + fan_out)`.
pub fn xavier_normal(shape: &[usize], gain: f64, device: &Device) -> Result<Tensor> {
    normal(shape, gain * (2.0 / fans(shape)?.iter().sum::<f64>()).sqrt(), device)
}

/// The inputs and outputs of one unit, for a weight [outputs, inputs, kernel..].
fn fans(shape: &[usize]) -> Result<[f64; 2]> {
    require!(shape.len() >= 2, "init", "a weight of shape {shape:?} has no fan-in");
    let taps: f64 = shape[2..].iter().map(|&size| size as f64).product();
    Ok([shape[1], shape[0]].map(|channels| (channels as f64 * taps).max(1.0)))
}

/// PyTorch's weight and bias for linear and convolution layers.
pub(super) fn weight_and_bias(
    shape: &[usize],
    outputs: usize,
    device: &Device,
) -> Result<[super::Parameter; 2]> {
    let start = |shape_of: &[usize]| {
        super::Parameter::new(uniform(shape_of, fans(shape)?[0].powf(-0.5), device)?)
    };
    Ok([start(shape)?, start(&[outputs])?])
}
