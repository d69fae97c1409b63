// 176 bytes for eight runs. It is Q4_K with 32 more bytes after the head, of which each run has one bit.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let scaling = six_bit_scaling(BUFFER_aligned((pair >> 2u) * 44u), pair, odd);
    return evenly_scaled(BUFFER_codes(pair, odd, quad), BUFFER_codes(pair, odd, quad + 4u), scaling);
}

fn BUFFER_codes(pair: u32, odd: u32, quad: u32) -> vec4<u32> {
    let at = (pair >> 2u) * 44u + quad;
    let fifths = (BUFFER_aligned(at + 4u) >> vec4((pair & 3u) * 2u + odd)) & vec4(0x01010101u);
    return nibbles(BUFFER_aligned(at + 12u + (pair & 3u) * 8u), odd) | (fifths << vec4(4u));
}
