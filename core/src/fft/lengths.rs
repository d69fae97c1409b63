//! Transforms along the last dimension. One that no kernel takes whole is made of shorter ones, which page.

use super::kernels::{self, Direction, MAX_IN_WORKGROUP};
use crate::{DType, PadMode, Result, Tensor};

/// A GPU's kernel spends so many steps on each result for a prime factor, at most.
const MAX_RADIX: usize = 127;

/// The transform of complex signals, times `scale`.
pub(super) fn complex(signals: &Tensor, direction: Direction, scale: f64) -> Result<Tensor> {
    let spectra = of_any_length(&signals.detach(), direction, scale)?;
    Ok(spectra.record(&[signals], move |grad, _| complex(grad, direction.reversed(), scale)))
}

/// The first `n / 2 + 1` frequencies of real signals, times `scale`.
pub(super) fn real(signals: &Tensor, scale: f64) -> Result<Tensor> {
    let len = signals.size(-1)?;
    if !(signals.is_on_cpu() && signals.has_room_for(2 * len)) {
        return complex(&signals.to_dtype(DType::C64)?, Direction::Forward, scale)?.narrow(
            -1,
            0,
            len / 2 + 1,
        );
    }
    Ok(kernels::real(signals, scale)?.record(&[signals], move |grad, _| {
        complex(&resized(grad, -1, len)?, Direction::Inverse, scale)?.real()
    }))
}

/// Cut short, or with zeros after it.
pub(super) fn resized(x: &Tensor, dim: isize, len: usize) -> Result<Tensor> {
    let last = x.transpose(dim, -1)?;
    last.pad([0, len as i64 - last.size(-1)? as i64], PadMode::Constant(0.0))?.transpose(dim, -1)
}

/// The largest factor that is not above the square root.
fn balanced_factor(len: usize) -> usize {
    (1..=len.isqrt()).rev().find(|&it| len.is_multiple_of(it)).unwrap_or(1)
}

fn has_small_factors(len: usize) -> bool {
    (2..=MAX_RADIX).fold(len, |mut rest, factor| {
        while rest.is_multiple_of(factor) {
            rest /= factor;
        }
        rest
    }) == 1
}

fn of_any_length(signals: &Tensor, direction: Direction, scale: f64) -> Result<Tensor> {
    let len = signals.size(-1)?;
    let suits_kernel = signals.is_on_cpu() || (len <= MAX_IN_WORKGROUP && has_small_factors(len));
    if len <= MAX_RADIX || (suits_kernel && signals.has_room_for(len)) {
        return kernels::complex(signals, direction, scale);
    }
    match balanced_factor(len) {
        1 => as_convolution(signals, direction, scale),
        rows => as_matrix(signals, rows, direction, scale),
    }
}

/// The roots of unity of order `len` to these powers, which are below `len`.
fn roots(powers: &Tensor, len: usize, direction: Direction) -> Result<Tensor> {
    // Angles nearer to zero have smaller rounding errors.
    let nearest = powers.gt(len as i64 / 2)?.where_cond(powers.sub(len as i64)?, powers)?;
    let angles = nearest.mul(direction.angle(len))?;
    Tensor::complex(&angles.cos()?, &angles.sin()?)
}

/// Cooley and Tukey's way: the signal as a matrix, transformed along its columns and then along its rows.
fn as_matrix(signals: &Tensor, rows: usize, direction: Direction, scale: f64) -> Result<Tensor> {
    let (len, device) = (signals.size(-1)?, signals.device());
    let columns = of_any_length(
        &signals.unflatten(-1, [rows, len / rows])?.transpose(-2, -1)?,
        direction,
        1.0,
    )?;
    let powers = Tensor::arange(rows, device)?.outer(&Tensor::arange(len / rows, device)?)?;
    let turned = columns.transpose(-2, -1)?.mul(roots(&powers, len, direction)?)?;
    of_any_length(&turned, direction, scale)?.transpose(-2, -1)?.flatten(-2, -1)
}

/// Bluestein's way, for a prime: a convolution with a chirp, by transforms whose length is a power of two.
fn as_convolution(signals: &Tensor, direction: Direction, scale: f64) -> Result<Tensor> {
    let len = signals.size(-1)?;
    let padded = (2 * len - 1).next_power_of_two();
    let squares = Tensor::arange(len, signals.device())?.to_dtype(DType::I64)?.square()?;
    let chirp = roots(&squares.fmod(2 * len as i64)?, 2 * len, direction)?;
    let wrapped = [resized(&chirp, 0, padded - len + 1)?, chirp.narrow(0, 1, len - 1)?.flip(0)?];
    let filter = of_any_length(&Tensor::cat(&wrapped, 0)?.conj()?, Direction::Forward, 1.0)?;
    let spectra =
        of_any_length(&resized(&signals.mul(&chirp)?, -1, padded)?, Direction::Forward, 1.0)?;
    of_any_length(&spectra.mul(filter)?, Direction::Inverse, scale / padded as f64)?
        .narrow(-1, 0, len)?
        .mul(chirp)
}
