// 24 bytes: an f16 scale, an f16 offset, the 32 fifth bits, and nibbles as in Q4_0.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let head = BUFFER_aligned(run * 6u);
    return from_nibbles(BUFFER_aligned(run * 6u + 2u + (quad & 3u)), head.y, quad, decode_both_f16(head.x));
}
