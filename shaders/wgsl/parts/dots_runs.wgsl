// The steps of matvec.wgsl for quantised lines: a run at a time. The codes are summed as they are,
// and scaled once for each half of the run.

const STEP = 32u;

struct Left {
    quads: array<vec4<f32>, 8>,
    // The sum of each half.
    sums: vec2<f32>,
}

fn load_left(place: Place, k: u32) -> Left {
    var left = Left();
    for (var quad = 0u; quad < 8u; quad++) { // unrolled
        left.quads[quad] = left_quad(place, 0u, k + quad * 4u);
        left.sums[quad / 4u] += dot(left.quads[quad], vec4(1.0));
    }
    return left;
}
