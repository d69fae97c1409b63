// 98 bytes: an f16 factor, an entry of the code book for each quad, and for each run 28 signs and the nibble of a scale.
// The magnitudes are 4, 12 .. 52, and 62. 64 is zero.

fn BUFFER_codes(block: u32, run: u32, quad: u32) -> u32 {
    let levels = iq3_levels(iq3_xxs_entry(BUFFER_byte(block * 49u, 2u + run * 8u + quad)));
    let magnitudes = 8u * levels + 0x04040404u + (((levels + 0x01010101u) >> 2u) & 0x02020202u);
    return with_signs(magnitudes, BUFFER_signs(block * 49u, 33u + run * 2u, quad >> 1u), quad, 64u);
}

fn BUFFER_scaling(block: u32, run: u32, part: u32) -> vec2<f32> {
    return BUFFER_odd_scale(block * 49u, 69u + run * 4u, 1u) * vec2(0.25, -16.0);
}
