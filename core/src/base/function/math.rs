//! Float functions with no calls or branches, so that loops over them vectorise.
//! `shaders/wgsl/parts/math.wgsl` has the same formulas for the GPU.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

/// Evaluates a polynomial whose coefficients start with the constant term.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for at in (0..N - 1).rev() {
        sum = sum * x + coefficients[at];
    }
    sum
}

/// Unlike `f32::max`, it passes a NaN on.
#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

/// Unlike `f32::min`, it passes a NaN on.
#[inline(always)]
pub fn minimum(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

/// e^x = 2^n e^r, with r small enough for the Taylor series.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts. The first is short enough that its product with n is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    // Processors are slow on subnormal results, so the whole range of them gives zero.
    let underflows = x < -87.3;
    let x = if underflows {
        0.0
    } else if x > 89.0 {
        89.0
    } else {
        x
    };
    let shifted = x * LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = x - n * LN_2.0 - n * LN_2.1;
    let series = polynomial(
        r,
        [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0],
    );
    // 2^n is applied in halves, because n can be 128.
    let n = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed();
    let power = |n: i32| f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23);
    if underflows { 0.0 } else { series * power(n >> 1) * power(n.wrapping_sub(n >> 1)) }
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let series = x * polynomial(x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0]);
    let decay = exp(-2.0 * x.abs());
    if x.abs() < 0.125 { series } else { ((1.0 - decay) / (1.0 + decay)).copysign(x) }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let decay = exp(-x.abs());
    (if x >= 0.0 { 1.0 } else { decay }) / (1.0 + decay)
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let size = x.abs();
    let square = size * size;
    let series = polynomial(square, [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0]);
    let t = 1.0 / (1.0 + 0.327_591_1 * size);
    let tail =
        t * polynomial(t, [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4]);
    let far = 1.0 - tail * exp(-square);
    (if size < 0.4 { FRAC_2_SQRT_PI * size * series } else { far }).copysign(x)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn approximations_are_close_to_f64() {
        type Case = (&'static str, fn(f32) -> f32, fn(f64) -> f64);
        let cases: [Case; 4] = [
            ("exp", exp, f64::exp),
            ("tanh", tanh, f64::tanh),
            ("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
            ("erf", erf, libm::erf),
        ];
        for (name, ours, exact) in cases {
            for x in (-87_000..88_700).map(|step| step as f32 / 1000.0) {
                let (got, want) = (f64::from(ours(x)), exact(x.into()));
                assert!((got - want).abs() <= 1.5e-6 * want.abs(), "{name}({x}): {got}, {want}");
            }
            for x in [f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30] {
                assert_eq!(ours(x), exact(x.into()) as f32, "{name}({x})");
            }
            assert!(ours(f32::NAN).is_nan(), "{name}");
        }
    }
}
