// Scales by powers of two, which bring data into the range of f16 and lose no bit.

// A kernel that converts as it goes first tries this power, which suits the weights and the keys of most
// models. It notes the largest magnitude, and starts over in the rare case that another is needed.
const USUAL_POWER = 5;

// The exponent is from -126 to 127.
fn two_to_the(power: i32) -> f32 {
    return bitcast<f32>(u32(power + 127) << 23u);
}

fn largest_of(magnitudes: vec4<f32>) -> f32 {
    return max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
}

// The one that puts a magnitude between 2^14 and 2^15. Zeros need none.
fn power_for_f16(largest: f32) -> i32 {
    let exponent = i32((bitcast<u32>(largest) >> 23u) & 0xffu);
    return select(min(141 - exponent, 126), 0, exponent == 0);
}

// The usual one, unless it overflows or leaves the largest below 2^-8. Down to there, the subnormal numbers
// of f16 cost the others nothing that matters.
fn power_after_trying(largest: f32) -> i32 {
    let best = power_for_f16(largest);
    let will_do = largest == 0.0 || (best >= USUAL_POWER && best <= USUAL_POWER + 22);
    return select(best, USUAL_POWER, will_do);
}

// Takes off the sum of two exponents. That goes in two even steps, since the whole may be out of range.
fn unscaled(value: f32, power: i32) -> f32 {
    return value * two_to_the(-(power >> 1u)) * two_to_the((power >> 1u) - power);
}
