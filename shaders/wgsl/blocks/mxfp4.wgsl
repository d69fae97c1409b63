// 17 bytes: the exponent of a power of two, and nibbles as in Q4_0. Each has a sign, and three bits for one of
// 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The codes are twice those, and 16 is zero.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let exponent = BUFFER_byte(pair * 17u, odd * 17u);
    let scale = bitcast<f32>(select((exponent - 1u) << 23u, 0x200000u << (exponent & 1u), exponent < 2u));
    // The first run's nibbles start at an odd byte, and the second's at an even one.
    let byte = (pair & 1u) * 2u + odd * 17u + 1u;
    let at = ((pair * 17u) >> 1u) + (byte >> 2u) + (quad & 3u);
    let low = BUFFER_aligned(at);
    let high = vec4(low.yzw, BUFFER[at + 3u + min(byte & 3u, 1u)]);
    let shift = (byte & 3u) * 8u;
    let words = (low >> vec4(shift)) | ((high << vec4(8u)) << vec4(24u - shift));
    return evenly_scaled(BUFFER_codes(nibbles(words, quad >> 2u)), BUFFER_codes(nibbles(words, 1u)), scale * vec2(1.0, -16.0));
}

fn BUFFER_codes(bytes: vec4<u32>) -> vec4<u32> {
    let ones = vec4(0x01010101u);
    let levels = bytes & (ones * 7u);
    let past_four = levels & (((bytes >> vec4(2u)) & ones) * 3u);
    let magnitudes = levels + past_four + (((levels + ones) >> vec4(2u)) & (ones * 2u));
    return ones * 16u + magnitudes - 2u * (magnitudes & (((bytes >> vec4(3u)) & ones) * 15u));
}
