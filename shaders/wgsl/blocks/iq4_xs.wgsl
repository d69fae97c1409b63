// 136 bytes for eight runs: an f16 factor, the two high bits of each run's scale, their nibbles, and
// for each run 16 bytes as in IQ4_NL. Among the scales 32 is zero.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let block = (pair >> 2u) * 34u;
    let run = (pair & 3u) * 2u + odd;
    let code = ((BUFFER[block + 1u] >> (run * 4u)) & 15u) | (((BUFFER[block] >> (16u + run * 2u)) & 3u) << 4u);
    let scale = decode_factors_f16(BUFFER[block]).x * (f32(code) - 32.0);
    return from_iq4(BUFFER_aligned(block + 2u + run * 4u + (quad & 3u)), quad, scale);
}
