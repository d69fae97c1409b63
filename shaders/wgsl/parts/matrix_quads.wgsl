// A right operand in any layout, for dots_quads.wgsl.
//
// Every such file offers the same. `starts` is what a team works out once for its four lines, and `dots`
// multiplies one step of those.

fn MATRIX_starts(batch: u32, line: u32) -> vec4<u32> {
    return vec4(MATRIX_address(batch));
}

fn MATRIX_dots(starts: vec4<u32>, line: u32, k: u32, left: Left) -> vec4<f32> {
    return MATRIX_block(starts.x, line, k) * left;
}
