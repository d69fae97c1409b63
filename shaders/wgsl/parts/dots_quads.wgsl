// The steps of matvec.wgsl for any right operand: four at a time.

const STEP = 4u;

alias Left = vec4<f32>;

fn load_left(base: u32, row: u32, k: u32) -> Left {
    return lhs_quad(base, row, k);
}
