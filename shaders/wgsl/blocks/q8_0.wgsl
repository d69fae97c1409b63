// 34 bytes: an f16 scale, and 32 signed bytes.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let start = run * 17u + 1u + quad * 2u;
    let scaling = decode_f16(BUFFER_half(run * 17u)) * vec2(1.0, -128.0);
    return evenly_scaled(BUFFER_words(start) ^ vec4(0x80808080u), BUFFER_words(start + 8u) ^ vec4(0x80808080u), scaling);
}
