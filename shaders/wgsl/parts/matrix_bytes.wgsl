// An operand whose lines are rows of pairs of quantised runs in BUFFER, for matvec_bytes.wgsl.

fn MATRIX_add(starts: vec4<u32>, line: u32, pair: u32, left: Left) {
    for (var odd = 0u; odd < 2u; odd++) { // unrolled
        var runs = array<Run, 4>();
        for (var offset = 0u; offset < 4u; offset++) { // unrolled
            runs[offset] = BUFFER_of_pair(starts[offset] + pair, odd, 0u);
        }
        for (var row = 0u; row < ROWS; row++) { // unrolled
            let rounded = rounded_run(row * CHUNK_PAIRS + left, odd);
            for (var offset = 0u; offset < 4u; offset++) { // unrolled
                sums[row][MATRIX_SIDE][offset] += run_product(runs[offset], rounded, MATRIX_TOP_CODE > 127u, MATRIX_SCALES == 2u);
            }
        }
    }
}
