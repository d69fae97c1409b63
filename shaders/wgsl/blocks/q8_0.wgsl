// 34 bytes: an f16 scale, and 32 signed bytes.

fn BUFFER_of_pair(pair: u32, odd: u32, quad: u32) -> Run {
    let start = odd * 17u + 1u + quad * 2u;
    let scaling = decode_factors_f16(BUFFER_half(pair * 17u, odd * 17u)).x * vec2(1.0, -128.0);
    let signs = vec4(0x80808080u);
    return evenly_scaled(BUFFER_words(pair * 17u, start) ^ signs, BUFFER_words(pair * 17u, start + 8u) ^ signs, scaling);
}
