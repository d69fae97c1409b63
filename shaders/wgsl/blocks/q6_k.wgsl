// 210 bytes for eight runs: 128 of low nibbles, 64 of high pairs of bits, a signed scale for each half
// of a run, and an f16 factor. 32 is zero. Four runs share 64 bytes of nibbles, where the first two have
// the low ones, and 32 bytes of pairs.

fn BUFFER_run(run: u32, quad: u32) -> Run {
    let block = (run >> 3u) * 105u;
    let bytes = vec2(BUFFER_half(block + 96u + (run & 7u))) << vec2(24u - (quad & 4u) * 2u, 16u);
    let scales = decode_f16(BUFFER_half(block + 104u)) * vec2<f32>(bitcast<vec2<i32>>(bytes) >> vec2(24u));
    let scalings = array(scales.x * vec2(1.0, -32.0), scales.y * vec2(1.0, -32.0));
    return Run(array(BUFFER_codes(run, quad), BUFFER_codes(run, quad + 4u)), scalings);
}

fn BUFFER_codes(run: u32, quad: u32) -> vec4<u32> {
    let start = (run >> 3u) * 105u + quad * 2u;
    let low = BUFFER_words(start + (run & 4u) * 8u + (run & 1u) * 16u);
    let pairs = (BUFFER_words(start + 64u + (run & 4u) * 4u) >> vec4((run & 3u) * 2u)) & vec4(0x03030303u);
    return nibbles(low, (run >> 1u) & 1u) | (pairs << vec4(4u));
}
