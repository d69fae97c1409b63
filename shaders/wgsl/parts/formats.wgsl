// Elements narrower than a word. They are packed in u32, so they need no optional feature.

fn half_word(word: u32, address: u32) -> u32 {
    return (word >> ((address & 1u) * 16u)) & 0xffffu;
}

fn byte_of_word(word: u32, address: u32) -> u32 {
    return (word >> ((address & 3u) * 8u)) & 0xffu;
}

fn decode_bf16(bits: u32) -> f32 {
    return bitcast<f32>(bits << 16u);
}

// The low half of a word. It goes by the bits, since unpack2x16float may flush subnormal numbers, as
// most scales of Q6_K are, and need not keep infinity or NaN.
fn decode_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = (magnitude << 13u) + select(112u << 23u, 224u << 23u, magnitude >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn decode_both_f16(word: u32) -> vec2<f32> {
    return vec2(decode_f16(word), decode_f16(word >> 16u));
}

// The same in fewer steps, for the factors of a product. A subnormal number is given the lowest
// exponent, which adds 2^-14 to its size, and that is taken off again.
fn decode_factors_f16(word: u32) -> vec2<f32> {
    let is_subnormal = ~((word & 0x7c007c00u) + 0x7c007c00u) & 0x80008000u;
    let lift = is_subnormal >> 5u;
    return unpack2x16float(word | lift) - unpack2x16float((word & is_subnormal) | lift);
}

fn decode_quad_f32(words: vec4<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(words);
}

fn decode_quad_bf16(words: vec2<u32>) -> vec4<f32> {
    let high = words & vec2(0xffff0000u);
    return bitcast<vec4<f32>>(vec4(words.x << 16u, high.x, words.y << 16u, high.y));
}

fn decode_quad_f16(words: vec2<u32>) -> vec4<f32> {
    return vec4(decode_factors_f16(words.x), decode_factors_f16(words.y));
}

// Drops the low `count` bits, rounding to nearest with ties to even.
fn round_off(bits: u32, count: u32) -> u32 {
    return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

fn encode_bf16(value: f32) -> u32 {
    return select(round_off(bitcast<u32>(value), 16u), 0x7fc0u, is_nan(value));
}

// pack2x16float leaves both its rounding and its overflow to the driver.
fn encode_f16(value: f32) -> u32 {
    let sign_bit = (bitcast<u32>(value) >> 16u) & 0x8000u;
    let magnitude = bitcast<u32>(value) & 0x7fffffffu;
    let exponent = magnitude >> 23u;
    let normal = min(round_off(magnitude - (112u << 23u), 13u), 0x7c00u);
    let subnormal = round_off((magnitude & 0x7fffffu) | 0x800000u, clamp(126u - exponent, 1u, 25u));
    return select(sign_bit | select(normal, subnormal, exponent < 113u), 0x7e00u, is_nan(value));
}
