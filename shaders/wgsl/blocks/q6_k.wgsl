// 210 bytes for eight runs: 128 of low nibbles, 64 of high pairs of bits, a signed scale for each half
// of a run, and an f16 factor. 32 is zero. Four runs share 64 bytes of nibbles, where the first two have
// the low ones, and 32 bytes of pairs.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let block = (pair >> 2u) * 105u;
    let bytes = vec2(BUFFER_half(0u, block + 96u + (pair & 3u) * 2u + odd)) << vec2(24u - (quad & 4u) * 2u, 16u);
    let scales = decode_factors_f16(BUFFER_half(0u, block + 104u)).x * vec2<f32>(bitcast<vec2<i32>>(bytes) >> vec2(24u));
    let scalings = array(scales.x * vec2(1.0, -32.0), scales.y * vec2(1.0, -32.0));
    return Run(array(BUFFER_codes(pair, odd, quad), BUFFER_codes(pair, odd, quad + 4u)), scalings);
}

fn BUFFER_codes(pair: u32, odd: u32, quad: u32) -> vec4<u32> {
    let block = (pair >> 2u) * 105u;
    let low = BUFFER_words((pair & 2u) * 8u + odd * 8u + quad, block);
    let pairs = (BUFFER_words(32u + (pair & 2u) * 4u + quad, block) >> vec4((pair & 1u) * 4u + odd * 2u)) & vec4(0x03030303u);
    return nibbles(low, pair & 1u) | (pairs << vec4(4u));
}
