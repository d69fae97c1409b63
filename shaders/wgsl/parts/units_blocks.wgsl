// An operand in any layout, in the blocks of 4 x 4 that matrix_along_depth.wgsl describes.
// units_words.wgsl describes the functions.

alias MATRIX_Unit = mat4x4<f32>;

fn MATRIX_fetch(base: u32, line: u32, k: u32) -> MATRIX_Unit {
    return MATRIX_block(base, line, k);
}

fn MATRIX_keep(at: u32, unit: MATRIX_Unit, scales: vec4<f32>, is_inside: bool) -> vec4<f32> {
    let lines = transpose(unit);
    for (var line = 0u; line < 4u; line++) { // unrolled
        tiles_put(at + line * PITCH, vec4<Factor>(select(vec4(0.0), lines[line] * scales[line], is_inside)));
    }
    return max(max(abs(unit[0]), abs(unit[1])), max(abs(unit[2]), abs(unit[3])));
}
