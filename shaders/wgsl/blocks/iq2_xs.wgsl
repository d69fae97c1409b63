// 74 bytes: an f16 factor, 16 bits for each group of eight with its entry of the code book and seven signs, and
// the nibble of a scale for each half of a run.

fn BUFFER_codes(block: u32, run: u32, quad: u32) -> u32 {
    let both = BUFFER_half(0u, block * 37u + 1u + run * 4u + (quad >> 1u));
    return iq2_codes(iq2_xs_entry(both & 511u), with_eighth_sign(both >> 9u), quad);
}

fn BUFFER_scaling(block: u32, run: u32, part: u32) -> vec2<f32> {
    return BUFFER_odd_scale(block * 37u, 66u + run, part) * vec2(0.125, -8.0);
}
