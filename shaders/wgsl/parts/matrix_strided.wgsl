// An operand with any strides and sizes, read one element at a time.
// matrix_along_depth.wgsl describes the functions.

fn MATRIX_quad(base: u32, line: u32, k: u32) -> vec4<f32> {
    let steps = k + vec4(0u, 1u, 2u, 3u);
    let start = base + min(line, params.MATRIX_lines - 1u) * params.MATRIX_line_stride;
    let at = start + min(steps, vec4(params.depth - 1u)) * params.MATRIX_depth_stride;
    let values = vec4(load_MATRIX(at.x), load_MATRIX(at.y), load_MATRIX(at.z), load_MATRIX(at.w));
    return select(vec4(0.0), values, steps < vec4(params.depth));
}

fn MATRIX_block(base: u32, line: u32, k: u32) -> mat4x4<f32> {
    var lines = mat4x4<f32>();
    for (var offset = 0u; offset < 4u; offset++) { // unrolled
        lines[offset] = MATRIX_quad(base, line + offset, k);
    }
    return transpose(lines);
}
