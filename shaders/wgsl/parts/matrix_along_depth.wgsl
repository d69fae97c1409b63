// An operand whose lines are contiguous. The depth is a multiple of four.
//
// Every layout offers the same two functions. `quad` is four steps of depth on one line. `block`
// is four steps on four lines, indexed [step][line]. Steps past the depth are zero, and lines past
// the end hold anything, since their results are dropped. `k` is below the depth.

fn MATRIX_quad(base: u32, line: u32, k: u32) -> vec4<f32> {
    return load_MATRIX(base + min(line, params.MATRIX_lines - 1u) * params.MATRIX_line_stride + k);
}

fn MATRIX_block(base: u32, line: u32, k: u32) -> mat4x4<f32> {
    return transpose(mat4x4(
        MATRIX_quad(base, line, k),
        MATRIX_quad(base, line + 1u, k),
        MATRIX_quad(base, line + 2u, k),
        MATRIX_quad(base, line + 3u, k),
    ));
}
