// An operand whose lines are rows of pairs of quantised runs in BUFFER, for matvec_bytes.wgsl.

// The first pair of each line.
fn MATRIX_starts(batch: u32, line: u32) -> vec4<u32> {
    let lines = min(line + vec4(0u, 1u, 2u, 3u), vec4(params.MATRIX_lines - 1u));
    return (MATRIX_address(batch) + lines * params.MATRIX_line_stride) >> vec4(6u);
}

fn MATRIX_dots(starts: vec4<u32>, line: u32, pair: u32, left: Left) -> vec4<f32> {
    var dots = vec4<f32>();
    for (var offset = 0u; offset < 4u; offset++) { // unrolled
        for (var odd = 0u; odd < 2u; odd++) { // unrolled
            let run = BUFFER_of_pair(starts[offset] + pair, odd, 0u);
            dots[offset] += run_product(run, left[odd], MATRIX_TOP_CODE > 127u, MATRIX_SCALES == 2u);
        }
    }
    return dots;
}
