// 144 bytes for eight runs: the head that `six_bit_scaling` reads, and 32 bytes for each pair of runs,
// of which the first has the low nibbles.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let block = (pair >> 2u) * 36u;
    let at = block + 4u + (pair & 3u) * 8u + quad;
    let scaling = six_bit_scaling(BUFFER_aligned(block), pair, odd);
    return evenly_scaled(nibbles(BUFFER_aligned(at), odd), nibbles(BUFFER_aligned(at + 4u), odd), scaling);
}
