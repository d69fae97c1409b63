//! Complex functions whose plain formulas overflow or lose digits.
//! `shaders/wgsl/parts/complex.wgsl` has the same for the GPU.

use super::c64;

/// Scaled by the divisor's larger part, so that no square overflows.
pub(super) fn div(a: c64, b: c64) -> c64 {
    let scale = b.re.abs().max(b.im.abs());
    if scale == 0.0 {
        return a / scale;
    }
    let unit = b / scale;
    a * unit.conj() / unit.norm_sqr() / scale
}

/// The root with no negative real part.
pub(super) fn sqrt(a: c64) -> c64 {
    let larger = (0.5 * a.norm() + 0.5 * a.re.abs()).sqrt();
    let smaller = if larger == 0.0 { 0.0 } else { 0.5 * a.im.abs() / larger };
    let (re, im) = if a.re < 0.0 { (smaller, larger) } else { (larger, smaller) };
    c64::new(re, im.copysign(a.im))
}

/// Small whole exponents are multiplied out, so that exact results stay exact.
pub(super) fn pow(base: c64, exponent: c64) -> c64 {
    if exponent.im == 0.0 && exponent.re.fract() == 0.0 && exponent.re.abs() <= 32.0 {
        let factor = if exponent.re < 0.0 { div(c64::ONE, base) } else { base };
        return factor.powu(exponent.re.abs() as u32);
    }
    if base == c64::ZERO && exponent.re > 0.0 { base } else { (exponent * base.ln()).exp() }
}

pub(super) fn tanh(a: c64) -> c64 {
    if a.re.abs() > 20.0 { a.re.signum().into() } else { div(a.sinh(), a.cosh()) }
}
