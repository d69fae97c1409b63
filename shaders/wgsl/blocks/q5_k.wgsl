// 176 bytes for eight runs. It is Q4_K with 32 more bytes after the head, of which each run has one bit.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let scaling = six_bit_scaling(BUFFER_aligned((run >> 3u) * 44u), run);
    return evenly_scaled(BUFFER_codes(run, quad), BUFFER_codes(run, quad + 4u), scaling);
}

fn BUFFER_codes(run: u32, quad: u32) -> vec4<u32> {
    let at = (run >> 3u) * 44u + quad;
    let fifths = (BUFFER_aligned(at + 4u) >> vec4(run & 7u)) & vec4(0x01010101u);
    return nibbles(BUFFER_aligned(at + 12u + (run & 6u) * 4u), run & 1u) | (fifths << vec4(4u));
}
