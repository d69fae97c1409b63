// 110 bytes: an f16 factor, and for each quad the low byte of its entry of the code book; then their high bits,
// all signs, and the nibble of a scale for each run. The magnitudes are 1, 3 .. 15. 16 is zero.

fn BUFFER_codes(block: u32, run: u32, quad: u32) -> u32 {
    let high = (BUFFER_byte(block * 55u, 66u + run) >> quad) & 1u;
    let levels = iq3_levels(iq3_s_entry(BUFFER_byte(block * 55u, 2u + run * 8u + quad) | (high << 8u)));
    return with_signs(2u * levels + 0x01010101u, BUFFER_byte(block * 55u, 74u + run * 4u + (quad >> 1u)), quad, 16u);
}

fn BUFFER_scaling(block: u32, run: u32, part: u32) -> vec2<f32> {
    return BUFFER_odd_scale(block * 55u, 106u + (run >> 1u), run & 1u) * vec2(1.0, -16.0);
}
