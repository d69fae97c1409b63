// 144 bytes for eight runs: the head that `six_bit_scaling` reads, and 32 bytes for each pair of runs,
// of which the first has the low nibbles.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let block = (run >> 3u) * 36u;
    let at = block + 4u + (run & 6u) * 4u + quad;
    let scaling = six_bit_scaling(BUFFER_aligned(block), run);
    return evenly_scaled(nibbles(BUFFER_aligned(at), run & 1u), nibbles(BUFFER_aligned(at + 4u), run & 1u), scaling);
}
