// 20 bytes: an f16 scale, an f16 offset, and nibbles as in Q4_0.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let at = pair * 10u + odd * 5u;
    return from_nibbles(BUFFER_aligned(at + 1u + (quad & 3u)), 0u, quad, decode_factors_f16(BUFFER[at]));
}
