// The steps of matvec.wgsl for any right operand: four at a time.

const STEP = 4u;

alias Left = array<vec4<f32>, ROWS>;

fn load_left(place: Place, k: u32) -> Left {
    var left = Left();
    for (var row = 0u; row < ROWS; row++) { // unrolled
        left[row] = left_quad(place, row, k);
    }
    return left;
}
