// 20 bytes: an f16 scale, an f16 offset, and nibbles as in Q4_0.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    return from_nibbles(BUFFER_aligned(run * 5u + 1u + (quad & 3u)), 0u, quad, decode_both_f16(BUFFER[run * 5u]));
}
