// 24 bytes: an f16 scale, an f16 offset, the 32 fifth bits, and nibbles as in Q4_0.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let at = pair * 12u + odd * 6u;
    let head = BUFFER_aligned(at);
    return from_nibbles(BUFFER_aligned(at + 2u + (quad & 3u)), head.y, quad, decode_factors_f16(head.x));
}
