// What the block formats share.

// For each half of a run, its codes as unsigned bytes, and the (scale, offset) that make them values.
struct Run {
    codes: array<vec4<u32>, 2>,
    scalings: array<vec2<f32>, 2>,
}

fn evenly_scaled(first: vec4<u32>, second: vec4<u32>, scaling: vec2<f32>) -> Run {
    return Run(array(first, second), array(scaling, scaling));
}

fn bytes_as_floats(word: u32) -> vec4<f32> {
    return vec4<f32>(vec4<i32>((vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu)));
}

// The low nibble of each byte, or with `is_high` 1 the high one.
fn nibbles(words: vec4<u32>, is_high: u32) -> vec4<u32> {
    return (words >> vec4(is_high * 4u)) & vec4(0x0f0f0f0fu);
}

// The formats of 32 have the first half in the low nibbles of 16 bytes, and any fifth bits in one word.
fn from_nibbles(words: vec4<u32>, fifths: u32, quad: u32, scaling: vec2<f32>) -> Run {
    let first = nibbles(words, quad >> 2u) | spread(fifths >> (quad * 4u));
    return evenly_scaled(first, nibbles(words, 1u) | spread(fifths >> 16u), scaling);
}

// Moves 16 bits to bit 4 of 16 bytes.
fn spread(bits: u32) -> vec4<u32> {
    return (((vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) * 0x02040810u) & vec4(0x10101010u);
}

// `head` is the first four words of a Q4_K or Q5_K block: two f16 factors, and then 6 bits for the
// scale and 6 for the offset of each run. The first four runs have theirs in the low bits of a byte
// of `head.y` and `head.z`. The others have the top bits of those, above a nibble of `head.w`.
fn six_bit_scaling(head: vec4<u32>, pair: u32, odd: u32) -> vec2<f32> {
    // These hold the bytes of both runs of the pair.
    let bytes = head.yzw >> vec3((pair & 1u) * 16u);
    let late = ((vec2(bytes.z) >> vec2(0u, 4u)) & vec2(0x0f0fu)) | ((bytes.xy >> vec2(2u)) & vec2(0x3030u));
    let codes = (select(bytes.xy & vec2(0x3f3fu), late, (pair & 2u) != 0u) >> vec2(odd * 8u)) & vec2(0xffu);
    return decode_factors_f16(head.x) * vec2<f32>(vec2<i32>(codes)) * vec2(1.0, -1.0);
}

// The uneven levels that IQ4 has for the nibble in each byte. 128 is zero.
fn iq4_levels(words: vec4<u32>) -> vec4<u32> {
    var codes = vec4(0u);
    for (var byte = 0u; byte < 4u; byte++) { // unrolled
        let nibble = words >> vec4(byte * 8u);
        let is_second = (nibble & vec4(4u)) != vec4(0u);
        let low = select(vec4(0x3f2d1801u), vec4(0x766a5d4fu), is_second);
        let high = select(vec4(0xa6998d81u), vec4(0xf1d9c5b5u), is_second);
        let four = select(low, high, (nibble & vec4(8u)) != vec4(0u));
        codes |= ((four >> ((nibble & vec4(3u)) * 8u)) & vec4(0xffu)) << vec4(byte * 8u);
    }
    return codes;
}

fn from_iq4(words: vec4<u32>, quad: u32, scale: f32) -> Run {
    return evenly_scaled(iq4_levels(nibbles(words, quad >> 2u)), iq4_levels(nibbles(words, 1u)), scale * vec2(1.0, -128.0));
}

// The eighth sign makes the number of minuses even.
fn with_eighth_sign(signs: u32) -> u32 {
    return (signs & 127u) | ((countOneBits(signs & 127u) & 1u) << 7u);
}

// Four codes, which lie below `zero` where the signs of this quad's group say so.
fn with_signs(magnitudes: u32, signs: u32, quad: u32, zero: u32) -> u32 {
    let is_negative = ((((signs >> ((quad & 1u) * 4u)) & 15u) * 0x00204081u) & 0x01010101u) * 255u;
    return zero * 0x01010101u + magnitudes - 2u * (magnitudes & is_negative);
}

// An entry of IQ2 has two bits for each of two quads' magnitudes, which are 8, 25 or 43. 64 is zero.
fn iq2_codes(entry: u32, signs: u32, quad: u32) -> u32 {
    let bits = (entry >> ((quad & 1u) * 8u)) & 0xffu;
    let levels = (bits | (bits << 6u) | (bits << 12u) | (bits << 18u)) & 0x03030303u;
    return with_signs(17u * levels + 0x08080808u + ((levels >> 1u) & 0x01010101u), signs, quad, 64u);
}

// An entry of IQ3 has a nibble for the level of each magnitude of a quad.
fn iq3_levels(entry: u32) -> u32 {
    let pairs = (entry | (entry << 8u)) & 0x00ff00ffu;
    return (pairs | (pairs << 4u)) & 0x07070707u;
}
