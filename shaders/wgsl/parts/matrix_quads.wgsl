// A right operand in any layout, for dots_quads.wgsl.
//
// Every such file offers the same. `starts` is what a team works out once for its four lines, and `add`
// multiplies one step of those by every row, into the sums.

fn MATRIX_starts(batch: u32, line: u32) -> vec4<u32> {
    return vec4(MATRIX_address(batch));
}

fn MATRIX_add(starts: vec4<u32>, line: u32, k: u32, left: Left) {
    let block = MATRIX_block(starts.x, line, k);
    for (var row = 0u; row < ROWS; row++) { // unrolled
        sums[row][MATRIX_SIDE] += block * left[row];
    }
}
