// Brings an operand of 16-bit floats into the tiles of matmul_cooperative.wgsl, if its lines are contiguous
// words of eight.
//
// Every such file offers the same. A *unit* is what a thread takes at once: UNIT_STEPS steps of depth on
// UNIT_LINES lines. `fetch` only loads one, so that its wait overlaps with other work; `k` is below the depth.
// `keep` multiplies each line by its scale, and writes it to the tiles from a quad on, or zeros if it lies past
// the depth. It returns a bound for the magnitudes of each line.

alias MATRIX_Unit = vec4<u32>;

fn MATRIX_fetch(base: u32, line: u32, k: u32) -> MATRIX_Unit {
    return BUFFER[(base + min(line, params.MATRIX_lines - 1u) * params.MATRIX_line_stride + k) >> 3u];
}

fn MATRIX_keep(at: u32, unit: MATRIX_Unit, scales: vec4<f32>, is_inside: bool) -> vec4<f32> {
    let word = select(vec4(0u), unit, is_inside);
    if MATRIX_IS_F16 == 1u {
        tiles_put(at, vec4<Factor>(bitcast<vec4<f16>>(word.xy)));
        tiles_put(at + 1u, vec4<Factor>(bitcast<vec4<f16>>(word.zw)));
        return vec4(0.0);
    }
    let values = mat2x4(decode_quad_bf16(word.xy), decode_quad_bf16(word.zw));
    tiles_put(at, vec4<Factor>(values[0] * scales.x));
    tiles_put(at + 1u, vec4<Factor>(values[1] * scales.x));
    return vec4(largest_of(max(abs(values[0]), abs(values[1]))));
}
