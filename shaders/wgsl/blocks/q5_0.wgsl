// 22 bytes: an f16 scale, the 32 fifth bits, and nibbles as in Q4_0. 16 is zero.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let head = BUFFER_words(run * 11u);
    let scaling = decode_f16(head.x) * vec2(1.0, -16.0);
    return from_nibbles(BUFFER_words(run * 11u + 3u + (quad & 3u) * 2u), (head.x >> 16u) | (head.y << 16u), quad, scaling);
}
