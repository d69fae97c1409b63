// For the formats with a code book, whose blocks have eight runs. Each defines `codes(block, run, quad)` and
// `scaling(block, run, part)`, where `block` counts blocks and `part` halves of the run.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let block = pair >> 2u;
    let run = (pair & 3u) * 2u + odd;
    var whole = Run();
    for (var part = 0u; part < 2u; part++) { // unrolled
        for (var own = 0u; own < 4u; own++) { // unrolled
            whole.codes[part][own] = BUFFER_codes(block, run, (quad + part * 4u + own) & 7u);
        }
        whole.scalings[part] = BUFFER_scaling(block, run, ((quad >> 2u) + part) & 1u);
    }
    return whole;
}

// The f16 at the start of a block, by an odd number from the nibble `which` of a byte.
fn BUFFER_odd_scale(start: u32, at: u32, which: u32) -> f32 {
    let code = (BUFFER_byte(start, at) >> (which * 4u)) & 15u;
    return decode_factors_f16(BUFFER_half(0u, start)).x * f32(2u * code + 1u);
}

// The eight signs of a group, from seven bits of the word that lies `at` halves into a block.
fn BUFFER_signs(start: u32, at: u32, group: u32) -> u32 {
    return with_eighth_sign((BUFFER_half(0u, start + at) | (BUFFER_half(0u, start + at + 1u) << 16u)) >> (group * 7u));
}
