// A root-mean-square norm of the left operand, within a matrix-vector kernel. The weight goes into each activation as that is
// loaded. The scale is the same for a whole row, and so waits for the results.

// So many teams share a row.
const SLICES = max(TEAMS / ROWS, 1u);

var<workgroup> squares: array<f32, ROWS * SLICES>;

fn weighted(quad: vec4<f32>, k: u32) -> vec4<f32> {
    return quad * load_weight(params.weight_start + k);
}

// All threads must call it.
fn measure_rows(thread: u32, place: Place) {
    for (var first = 0u; first < ROWS * SLICES; first += TEAMS) {
        let at = first + team_in_group(thread);
        var own = vec4(0.0);
        for (var k = (at % SLICES * TEAM_SIZE + team_member(thread)) * 4u; k < params.depth; k += SLICES * TEAM_SIZE * 4u) {
            let quad = lhs_quad(place.lhs, place.row + at / SLICES, k);
            own = fma(quad, quad, own);
        }
        let total = dot(team_combine(thread, Partial(own, vec4(0.0)))[0], vec4(1.0));
        if team_member(thread) == 0u {
            squares[at] = total;
        }
    }
    workgroupBarrier();
}

fn scale_of(row: u32) -> f32 {
    var total = 0.0;
    for (var slice = 0u; slice < SLICES; slice++) {
        total += squares[row * SLICES + slice];
    }
    return inverseSqrt(total / f32(params.depth) + bitcast<f32>(params.epsilon));
}
