// 18 bytes: an f16 scale, and 16 bytes whose low nibbles are the first half of the run. 8 is zero.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let scaling = decode_f16(BUFFER_half(run * 9u)) * vec2(1.0, -8.0);
    return from_nibbles(BUFFER_words(run * 9u + 1u + (quad & 3u) * 2u), 0u, quad, scaling);
}
