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

fn decode_f16(bits: u32) -> f32 {
    return unpack2x16float(bits).x;
}

fn decode_quad_f32(words: vec4<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(words);
}

fn decode_quad_bf16(words: vec2<u32>) -> vec4<f32> {
    let high = words & vec2(0xffff0000u);
    return bitcast<vec4<f32>>(vec4(words.x << 16u, high.x, words.y << 16u, high.y));
}

fn decode_quad_f16(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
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
