// An operand whose lines are rows of quantised runs in BUFFER, for dots_runs.wgsl.

// The first run of each line.
fn MATRIX_starts(batch: u32, line: u32) -> vec4<u32> {
    let lines = min(line + vec4(0u, 1u, 2u, 3u), vec4(params.MATRIX_lines - 1u));
    return (MATRIX_address(batch) + lines * params.MATRIX_line_stride) >> vec4(5u);
}

fn MATRIX_dots(starts: vec4<u32>, line: u32, k: u32, left: Left) -> vec4<f32> {
    var dots = vec4<f32>();
    for (var offset = 0u; offset < 4u; offset++) { // unrolled
        let run = BUFFER_run(starts[offset] + (k >> 5u), 0u);
        for (var part = 0u; part < 2u; part++) { // unrolled
            var sum = vec4(0.0);
            for (var quad = 0u; quad < 4u; quad++) { // unrolled
                sum = fma(left.quads[part * 4u + quad], bytes_as_floats(run.codes[part][quad]), sum);
            }
            dots[offset] += dot(run.scalings[part], vec2(dot(sum, vec4(1.0)), left.sums[part]));
        }
    }
    return dots;
}
