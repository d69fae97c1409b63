// 18 bytes: an f16 scale, and 16 bytes whose low nibbles are the first half of the run. 8 is zero.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let scaling = decode_factors_f16(BUFFER_half(pair * 9u, odd * 9u)).x * vec2(1.0, -8.0);
    return from_nibbles(BUFFER_words(pair * 9u, odd * 9u + 1u + (quad & 3u) * 2u), 0u, quad, scaling);
}
