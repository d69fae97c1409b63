//! Activations as bytes.

use crate::base::{function::math::minimum, quantised::RUN};

/// A run whose values are about `scale * code`.
#[derive(Clone, Copy, Default)]
pub(in crate::executor::cpu) struct Rounded {
    /// Signed bytes from -127 to 127, four to a word.
    pub codes: [u32; RUN / 4],
    pub scale: f32,
    /// The sums of the rounded values, which the weights' offsets multiply: of each half, and of both.
    pub half_sums: [f32; 2],
    pub sum: f32,
}

impl Rounded {
    /// If a value is not finite, neither is the scale.
    #[inline(always)]
    pub fn new(values: &[f32; RUN]) -> Self {
        // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        // As bits, magnitudes keep their order, and a NaN is the largest.
        let largest = values.iter().fold(0, |most, it| most.max(it.abs().to_bits()));
        let inverse = minimum(127.0 / f32::from_bits(largest), 1.0 / f32::MIN_POSITIVE);
        let mut codes = [0i8; RUN];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        let scale = 1.0 / inverse;
        let sum = |half: &[i8]| half.iter().map(|&it| i32::from(it)).sum::<i32>() as f32 * scale;
        let half_sums = [sum(&codes[..RUN / 2]), sum(&codes[RUN / 2..])];
        Self { codes: bytemuck::cast(codes), scale, half_sums, sum: half_sums[0] + half_sums[1] }
    }
}
