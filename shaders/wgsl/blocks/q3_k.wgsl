// 110 bytes for eight runs: 32 of which each run has one bit for its third bits, 64 of pairs as in Q2_K, 12 with
// six bits for the scale of each half of a run, and an f16 factor. 4 is zero, and among the scales 32.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let block = (pair >> 2u) * 55u;
    let low = (BUFFER_half(0u, block + 48u + (pair & 1u) * 2u + odd) >> ((pair & 2u) * 2u)) & 0x0f0fu;
    let high = (BUFFER_half(0u, block + 52u + odd) >> ((pair & 3u) * 2u)) & 0x0303u;
    let codes = (vec2(low | (high << 4u)) >> vec2((quad & 4u) * 2u, 8u)) & vec2(0xffu);
    let scales = decode_factors_f16(BUFFER_half(0u, block + 54u)).x * (vec2<f32>(codes) - 32.0);
    let scalings = array(scales.x * vec2(1.0, -4.0), scales.y * vec2(1.0, -4.0));
    return Run(array(BUFFER_codes(pair, odd, quad), BUFFER_codes(pair, odd, quad + 4u)), scalings);
}

fn BUFFER_codes(pair: u32, odd: u32, quad: u32) -> vec4<u32> {
    let block = (pair >> 2u) * 55u;
    let pairs = BUFFER_words(8u + (pair & 2u) * 4u + quad, block) >> vec4((pair & 1u) * 4u + odd * 2u);
    let thirds = BUFFER_words(quad, block) >> vec4((pair & 3u) * 2u + odd);
    return (pairs & vec4(0x03030303u)) | ((thirds & vec4(0x01010101u)) << vec4(2u));
}
