// Scalar functions that WGSL lacks, or that drivers get wrong.

const INFINITY_BITS = 0x7f800000u;

// A call keeps infinity and NaN out of constant expressions, where they are errors.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_negative(x: f32) -> bool {
    return bitcast<i32>(x) < 0;
}

fn with_sign_of(size: f32, x: f32) -> f32 {
    return from_bits(magnitude_bits(size) | (bitcast<u32>(x) & 0x80000000u));
}

// On the bits, since a compiler may fold `x != x`.
fn is_nan(x: f32) -> bool {
    return magnitude_bits(x) > INFINITY_BITS;
}

fn nan_if(condition: bool, otherwise: f32) -> f32 {
    return select(otherwise, from_bits(0x7fc00000u), condition);
}

fn keep_nan(x: f32, otherwise: f32) -> f32 {
    return select(otherwise, x, is_nan(x));
}

// The built-ins are defined only for positive finite numbers. SwiftShader gives -88 for zero.
fn safe_log(x: f32, logarithm: f32) -> f32 {
    let size = magnitude_bits(x);
    let at_ends = select(bitcast<u32>(x), INFINITY_BITS, size == 0u);
    let bits = select(at_ends, bitcast<u32>(logarithm), size - 1u < INFINITY_BITS - 1u);
    // Mesa 26 leaves infinities out when it reasons. So it takes the logarithm of a whole number for never
    // negative, and drops an `abs` after it. It cannot see through this, which sets the sign at zero.
    return nan_if(bitcast<u32>(x) > 0x80000000u, from_bits(bits | ((size - 1u) & 0x80000000u)));
}

// The built-in gives NaN for large arguments on some drivers, and loses digits near zero.
fn safe_tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    let decay = exp(-2.0 * abs(x));
    return keep_nan(x, select(with_sign_of((1.0 - decay) / (1.0 + decay), x), series, abs(x) < 0.125));
}

// The exponent is never positive, so nothing overflows.
fn sigmoid(x: f32) -> f32 {
    let decay = exp(-abs(x));
    return keep_nan(x, select(decay, 1.0, x >= 0.0) / (1.0 + decay));
}

// The Taylor series near zero, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
fn erf(x: f32) -> f32 {
    let size = min(abs(x), 6.0);
    let square = size * size;
    let series = 1.1283792 * size
        * (1.0 + square * (-1.0 / 3.0 + square * (0.1 + square * (-1.0 / 42.0 + square / 216.0))));
    let t = 1.0 / (1.0 + 0.3275911 * size);
    let tail = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.4531521 + t * 1.0614054))));
    return keep_nan(x, sign(x) * select(1.0 - tail * exp(-square), series, size < 0.4));
}

// A Chebyshev fit whose relative error stays near 1e-7 far into the tail.
fn erfc(x: f32) -> f32 {
    let size = min(abs(x), 11.0);
    let t = 1.0 / (1.0 + 0.5 * size);
    let high = 0.27886807 + t * (-1.135204 + t * (1.4885159 + t * (-0.82215223 + t * 0.17087277)));
    let fit = -1.2655122 + t * (1.0000237 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * high))));
    let tail = t * exp(fit - size * size);
    return keep_nan(x, select(tail, 2.0 - tail, x < 0.0));
}

fn expm1(x: f32) -> f32 {
    let series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x / 720.0)))));
    return select(exp(x) - 1.0, series, abs(x) < 0.25);
}

// Near zero it is 2 atanh(x / (2 + x)).
fn log1p(x: f32) -> f32 {
    let ratio = x / (2.0 + x);
    let square = ratio * ratio;
    let series = ratio * (2.0 + square * (2.0 / 3.0 + square * (0.4 + square * (2.0 / 7.0 + square * (2.0 / 9.0)))));
    return select(safe_log(1.0 + x, log(1.0 + x)), series, abs(x) < 0.375);
}

// Small whole exponents are multiplied out, so that exact results stay exact.
fn safe_pow(base: f32, exponent: f32) -> f32 {
    let is_whole = floor(exponent) == exponent;
    var size = exp2(exponent * log2(abs(base)));
    if magnitude_bits(base) == 0u || magnitude_bits(base) == INFINITY_BITS {
        size = select(0.0, from_bits(INFINITY_BITS), (base == 0.0) == (exponent < 0.0));
    }
    if is_whole && abs(exponent) <= 32.0 {
        size = 1.0;
        var square = select(abs(base), 1.0 / abs(base), exponent < 0.0);
        for (var rest = u32(abs(exponent)); rest > 0u; rest /= 2u) {
            size *= select(1.0, square, rest % 2u == 1u);
            square *= square;
        }
    }
    size = select(size, 1.0, magnitude_bits(base) == 0x3f800000u);
    let is_odd = is_whole && floor(0.5 * exponent) != 0.5 * exponent;
    let has_no_root = !is_whole && base < 0.0 && magnitude_bits(base) < INFINITY_BITS;
    let takes_nan = (is_nan(base) && exponent != 0.0) || (is_nan(exponent) && bitcast<u32>(base) != 0x3f800000u);
    return nan_if(has_no_root || takes_nan, select(size, with_sign_of(size, base), is_odd));
}

fn hypot(a: f32, b: f32) -> f32 {
    let larger = max(abs(a), abs(b));
    let ratio = min(abs(a), abs(b)) / larger;
    let size = nan_if(is_nan(a) || is_nan(b), select(larger * sqrt(1.0 + ratio * ratio), 0.0, larger == 0.0));
    return select(size, from_bits(INFINITY_BITS), magnitude_bits(a) == INFINITY_BITS || magnitude_bits(b) == INFINITY_BITS);
}

// A finite float's magnitude is x * 2^(y - 150).
fn mantissa_and_exponent(value: f32) -> vec2<u32> {
    let exponent = max(magnitude_bits(value) >> 23u, 1u);
    return vec2(magnitude_bits(value) - ((exponent - 1u) << 23u), exponent);
}

// Long division of the mantissas. `a % b` rounds the quotient, and so can be off by all of `b`.
fn exact_fmod(a: f32, b: f32) -> f32 {
    let is_undefined = magnitude_bits(a) >= INFINITY_BITS || is_nan(b) || magnitude_bits(b) == 0u;
    if is_undefined || magnitude_bits(a) < magnitude_bits(b) {
        return nan_if(is_undefined, a);
    }
    let dividend = mantissa_and_exponent(a);
    let divisor = mantissa_and_exponent(b);
    var rest = dividend.x % divisor.x;
    for (var shift = dividend.y - divisor.y; shift > 0u; shift -= min(shift, 8u)) {
        rest = (rest << min(shift, 8u)) % divisor.x;
    }
    return with_sign_of(f32(rest) * 0x1p-23f * from_bits(divisor.y << 23u), a);
}

// A GPU's division may give 1.9999999 for 6 / 3.
fn truncated_quotient(a: f32, b: f32) -> f32 {
    let rest = exact_fmod(a, b);
    let quotient = round((a - rest) / b) + rest / b;
    return trunc(select(quotient, a / b, is_nan(rest)));
}
