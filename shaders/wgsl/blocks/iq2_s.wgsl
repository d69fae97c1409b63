// 82 bytes: an f16 factor, and for each group of eight the low byte of its entry of the code book; then their signs,
// then the two high bits of the entries, and the nibble of a scale for each half of a run.

fn BUFFER_codes(block: u32, run: u32, quad: u32) -> u32 {
    let group = run * 4u + (quad >> 1u);
    let high = (BUFFER_byte(block * 41u, 66u + run) >> (quad & 6u)) & 3u;
    let entry = iq2_s_entry(BUFFER_byte(block * 41u, 2u + group) | (high << 8u));
    return iq2_codes(entry, BUFFER_byte(block * 41u, 34u + group), quad);
}

fn BUFFER_scaling(block: u32, run: u32, part: u32) -> vec2<f32> {
    return BUFFER_odd_scale(block * 41u, 74u + run, part) * vec2(0.125, -8.0);
}
