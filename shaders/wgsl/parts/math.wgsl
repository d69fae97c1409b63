// Scalar functions that WGSL lacks, or that drivers get wrong.

// On the bits, since a compiler may fold `x != x`.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn keep_nan(x: f32, otherwise: f32) -> f32 {
    return select(otherwise, x, is_nan(x));
}

// The built-in gives NaN for large arguments on some drivers, and loses digits near zero.
fn safe_tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    let growth = exp(2.0 * clamp(x, -10.0, 10.0));
    return keep_nan(x, select((growth - 1.0) / (growth + 1.0), series, abs(x) < 0.125));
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
