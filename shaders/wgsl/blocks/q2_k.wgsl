// 84 bytes for eight runs: a byte for each half of a run with the nibbles of its scale and its offset, 64 bytes of
// pairs of bits, and two f16 factors. Four runs share 32 bytes of pairs.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let block = (pair >> 2u) * 21u;
    let factors = decode_factors_f16(BUFFER[block + 20u]) * vec2(1.0, -1.0);
    let bytes = BUFFER[block + (pair & 3u)] >> (odd * 16u);
    let first = factors * vec2<f32>((vec2(bytes >> ((quad & 4u) * 2u)) >> vec2(0u, 4u)) & vec2(15u));
    let second = factors * vec2<f32>((vec2(bytes) >> vec2(8u, 12u)) & vec2(15u));
    return Run(array(BUFFER_codes(pair, odd, quad), BUFFER_codes(pair, odd, quad + 4u)), array(first, second));
}

fn BUFFER_codes(pair: u32, odd: u32, quad: u32) -> vec4<u32> {
    let words = BUFFER_aligned((pair >> 2u) * 21u + 4u + (pair & 2u) * 4u + quad);
    return (words >> vec4((pair & 1u) * 4u + odd * 2u)) & vec4(0x03030303u);
}
