// An operand whose neighbouring lines are neighbours in memory. The lines are a multiple of four.
// matrix_along_depth.wgsl describes the functions.

fn MATRIX_step(base: u32, line: u32, k: u32) -> vec4<f32> {
    let address = base + min(line, params.MATRIX_lines - 4u) + min(k, params.depth - 1u) * params.MATRIX_depth_stride;
    return select(vec4(0.0), load_MATRIX(address), k < params.depth);
}

fn MATRIX_block(base: u32, line: u32, k: u32) -> mat4x4<f32> {
    return mat4x4(
        MATRIX_step(base, line, k),
        MATRIX_step(base, line, k + 1u),
        MATRIX_step(base, line, k + 2u),
        MATRIX_step(base, line, k + 3u),
    );
}

fn MATRIX_quad(base: u32, line: u32, k: u32) -> vec4<f32> {
    return transpose(MATRIX_block(base, line & ~3u, k))[line & 3u];
}
