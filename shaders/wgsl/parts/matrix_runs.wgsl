// An operand whose lines are rows of quantised runs in BUFFER, for dots_runs.wgsl and dots_packed.wgsl.

fn MATRIX_dots(base: u32, line: u32, k: u32, left: Left) -> vec4<f32> {
    var dots = vec4<f32>();
    for (var offset = 0u; offset < 4u; offset++) { // unrolled
        let run = BUFFER_run((base + min(line + offset, params.MATRIX_lines - 1u) * params.MATRIX_line_stride + k) >> 5u, 0u);
        for (var part = 0u; part < 2u; part++) { // unrolled
            var sum = HalfSum();
            for (var quad = 0u; quad < 4u; quad++) { // unrolled
                sum = add_quad(sum, left.quads[part * 4u + quad], run.codes[part][quad]);
            }
            dots[offset] += scaled_half(sum, left, part, run.scalings[part]);
        }
    }
    return dots;
}
