// Circular and hyperbolic functions. The built-in ones are promised only 11 bits, and `sin` and
// `cos` only up to pi.

const PI = 3.14159265358979;
const LN_2 = 0.693147180559945;

// The fraction of a turn in an angle of at least 0.5, in units of 2^-32. It is worked out in
// integers, which no compiler reorders, from those bits of 1 / 2pi that matter at this exponent.
fn fraction_of_turn(angle: f32) -> u32 {
    var bits = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let parts = mantissa_and_exponent(angle);
    let first = clamp(parts.y, 118u, 254u) - 118u;
    let upper = vec2(bits[first / 32u], bits[first / 32u + 1u]) << vec2(first % 32u);
    let lower = (vec2(bits[first / 32u + 1u], bits[first / 32u + 2u]) >> vec2(1u)) >> vec2(31u - first % 32u);
    let window = upper | lower;
    return parts.x * window.x + high_product(parts.x, window.y);
}

// sin(angle + quarters * pi / 2)
fn sine_after_quarters(angle: f32, quarters: u32) -> f32 {
    let is_small = abs(angle) < 0.75;
    let fraction = select(fraction_of_turn(angle), 0u - fraction_of_turn(angle), angle < 0.0);
    let nearest = select((fraction + (1u << 29u)) >> 30u, 0u, is_small);
    let x = select(f32(i32(fraction - (nearest << 30u))) * (PI / 2147483648.0), angle, is_small);
    let s = x * x;
    let sine = x * (1.0 + s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s / 362880.0))));
    let cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s / 40320.0)));
    let quadrant = nearest + quarters;
    let value = select(sine, cosine, quadrant % 2u == 1u);
    return nan_if(magnitude_bits(angle) >= INFINITY_BITS, select(value, -value, quadrant % 4u >= 2u));
}

// atan2. Symmetries bring the angle below pi / 8, where the Taylor series is short.
fn angle_of(y: f32, x: f32) -> f32 {
    let is_diagonal = magnitude_bits(x) == magnitude_bits(y);
    let slope = select(min(abs(x), abs(y)) / max(abs(x), abs(y)), f32(x != 0.0), is_diagonal);
    let is_turned = slope > 0.41421356;
    let t = select(slope, (slope - 1.0) / (slope + 1.0), is_turned);
    let s = t * t;
    let high = 1.0 / 9.0 + s * (-1.0 / 11.0 + s * (1.0 / 13.0 - s / 15.0));
    var angle = t * (1.0 + s * (-1.0 / 3.0 + s * (0.2 + s * (-1.0 / 7.0 + s * high))));
    angle += select(0.0, PI / 4.0, is_turned);
    angle = select(angle, PI / 2.0 - angle, abs(y) > abs(x));
    angle = select(angle, PI - angle, is_negative(x));
    return nan_if(is_nan(x) || is_nan(y), with_sign_of(angle, y));
}

// e^x / 2, which is finite a little longer than e^x.
fn half_exp(x: f32) -> f32 {
    return select(0.5 * exp(x), exp(x - LN_2), x > 80.0);
}

fn safe_sinh(x: f32) -> f32 {
    return select(half_exp(x) - half_exp(-x), 0.5 * (expm1(x) - expm1(-x)), abs(x) < 1.0);
}

fn safe_asinh(x: f32) -> f32 {
    let near = log1p(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)));
    return with_sign_of(select(near, log(abs(x)) + LN_2, abs(x) > 1e4), x);
}

fn safe_acosh(x: f32) -> f32 {
    let near = log1p(x - 1.0 + sqrt((x - 1.0) * (x + 1.0)));
    return nan_if(x < 1.0, select(near, log(x) + LN_2, x > 1e4));
}
