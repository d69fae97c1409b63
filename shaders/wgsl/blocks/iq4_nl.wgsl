// 18 bytes as in Q4_0, but the nibbles stand for uneven levels.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let scale = decode_factors_f16(BUFFER_half(pair * 9u, odd * 9u)).x;
    return from_iq4(BUFFER_words(pair * 9u, odd * 9u + 1u + (quad & 3u) * 2u), quad, scale);
}
