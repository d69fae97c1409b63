// An operand whose lines are rows of quantised runs in BUFFER, for dots_runs.wgsl.

fn MATRIX_add(starts: vec4<u32>, line: u32, k: u32, left: Left) {
    for (var offset = 0u; offset < 4u; offset++) { // unrolled
        let run = BUFFER_run(starts[offset] + (k >> 5u), 0u);
        for (var part = 0u; part < 2u; part++) { // unrolled
            var sum = vec4(0.0);
            for (var quad = 0u; quad < 4u; quad++) { // unrolled
                sum = fma(left.quads[part * 4u + quad], bytes_as_floats(run.codes[part][quad]), sum);
            }
            sums[0][MATRIX_SIDE][offset] += dot(run.scalings[part], vec2(dot(sum, vec4(1.0)), left.sums[part]));
        }
    }
}
