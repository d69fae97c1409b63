//! The frequencies of a spectrum and their order, and windows.

use std::f64::consts::TAU;

use crate::{DType, Device, Ints, Result, Tensor, tensor::collect};

fn shifted(op: &'static str, x: &Tensor, dims: &dyn Ints, sign: i64) -> Result<Tensor> {
    let axes = if collect(dims).is_empty() { (0..x.ndim()).collect() } else { x.axes(op, dims)? };
    axes.into_iter()
        .try_fold(x.clone(), |x, axis| x.roll(sign * (x.shape()[axis] / 2) as i64, axis))
}

/// Moves the frequency of zero to the middle of some dimensions, or with `()` of all.
#[coracle_derive::ops]
pub fn fftshift(x: &Tensor, dims: impl Ints) -> Result<Tensor> {
    shifted("fftshift", x, &dims, 1)
}

/// The inverse of [`fftshift`].
#[coracle_derive::ops]
pub fn ifftshift(x: &Tensor, dims: impl Ints) -> Result<Tensor> {
    shifted("ifftshift", x, &dims, -1)
}

/// The frequency of each result of [`fft`](super::fft), for `n` samples that are `spacing` apart.
#[coracle_derive::ops]
pub fn fftfreq(n: usize, spacing: f64, device: &Device) -> Result<Tensor> {
    let places = Tensor::arange(n, device)?;
    places
        .lt(n.div_ceil(2) as i64)?
        .where_cond(&places, places.sub(n as i64)?)?
        .div(n as f64 * spacing)
}

/// The same for [`rfft`](super::rfft).
#[coracle_derive::ops]
pub fn rfftfreq(n: usize, spacing: f64, device: &Device) -> Result<Tensor> {
    Tensor::arange(n / 2 + 1, device)?.div(n as f64 * spacing)
}

fn raised_cosine(len: usize, periodic: bool, mean: f64, device: &Device) -> Result<Tensor> {
    if len <= 1 {
        return Tensor::ones(len, DType::F32, device);
    }
    let period = len - usize::from(!periodic);
    Tensor::arange(len, device)?.mul(TAU / period as f64)?.cos()?.mul(mean - 1.0)?.add(mean)
}

/// Hann's window. One that is `periodic`, as [`stft`](super::stft) wants it, leaves out the zero at its end.
#[coracle_derive::ops]
pub fn hann_window(len: usize, periodic: bool, device: &Device) -> Result<Tensor> {
    raised_cosine(len, periodic, 0.5, device)
}

/// Hamming's window, likewise.
#[coracle_derive::ops]
pub fn hamming_window(len: usize, periodic: bool, device: &Device) -> Result<Tensor> {
    raised_cosine(len, periodic, 0.54, device)
}
