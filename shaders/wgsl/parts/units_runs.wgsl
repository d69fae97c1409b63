// An operand whose lines are rows of quantised runs in BUFFER. A unit is MATRIX_HALVES halves of a run.
// units_words.wgsl describes the functions.

alias MATRIX_Unit = Run;

fn MATRIX_fetch(base: u32, line: u32, k: u32) -> MATRIX_Unit {
    let run = (base + min(line, params.MATRIX_lines - 1u) * params.MATRIX_line_stride + k) >> 5u;
    return BUFFER_run(run, select((k >> 2u) & 4u, 0u, MATRIX_HALVES == 2u));
}

fn MATRIX_keep(at: u32, unit: MATRIX_Unit, scales: vec4<f32>, is_inside: bool) -> vec4<f32> {
    var largest = 0.0;
    for (var part = 0u; part < MATRIX_HALVES; part++) { // unrolled
        let scaling = select(vec2(0.0), unit.scalings[part], is_inside);
        let scaled = scaling * scales.x;
        for (var quad = 0u; quad < 4u; quad++) { // unrolled
            let values = fma(bytes_as_floats(unit.codes[part][quad]), vec4(scaled.x), vec4(scaled.y));
            tiles_put(at + part * 4u + quad, vec4<Factor>(values));
        }
        largest = max(largest, max(abs(scaling.y), abs(fma(f32(MATRIX_TOP_CODE), scaling.x, scaling.y))));
    }
    return vec4(largest);
}
