// 22 bytes: an f16 scale, the 32 fifth bits, and nibbles as in Q4_0. 16 is zero.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let head = BUFFER_words(pair * 11u, odd * 11u);
    let scaling = decode_factors_f16(head.x).x * vec2(1.0, -16.0);
    let words = BUFFER_words(pair * 11u, odd * 11u + 3u + (quad & 3u) * 2u);
    return from_nibbles(words, (head.x >> 16u) | (head.y << 16u), quad, scaling);
}
