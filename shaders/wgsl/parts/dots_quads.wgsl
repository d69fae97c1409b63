// The steps of matvec.wgsl for any right operand: four at a time.

const STEP = 4u;

fn load_left(base: u32, row: u32, k: u32) -> vec4<f32> {
    return lhs_quad(base, row, k);
}

fn rhs_dots(base: u32, line: u32, k: u32, left: vec4<f32>) -> vec4<f32> {
    return rhs_block(base, line, k) * left;
}

fn twin_dots(base: u32, line: u32, k: u32, left: vec4<f32>) -> vec4<f32> {
    return twin_block(base, line, k) * left;
}
