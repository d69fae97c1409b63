// 66 bytes: an f16 factor, and for each run four entries of the code book, 28 signs and the nibble of a scale.

fn BUFFER_codes(block: u32, run: u32, quad: u32) -> u32 {
    let entry = iq2_xxs_entry(BUFFER_byte(block * 33u, 2u + run * 8u + (quad >> 1u)));
    return iq2_codes(entry, BUFFER_signs(block * 33u, 3u + run * 4u, quad >> 1u), quad);
}

fn BUFFER_scaling(block: u32, run: u32, part: u32) -> vec2<f32> {
    return BUFFER_odd_scale(block * 33u, 9u + run * 8u, 1u) * vec2(0.125, -8.0);
}
