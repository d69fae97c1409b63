// The gradient of a norm's input, or of that of softmax. A team owns one row. `load_input` gives the gradient of the
// result, and `load_saved` the input, or for softmax the result.
//
// Parts: cascade, team, rows

// The sums of the saved values, of their squares, of the gradients, and of those times the values.
alias Partial = vec4<f32>;

fn identity() -> Partial {
    return Partial();
}

fn combine(a: Partial, b: Partial) -> Partial {
    return a + b;
}

fn saved_four(row: u32, columns: vec4<u32>) -> vec4<f32> {
    var values = vec4<f32>();
    for (var part = 0u; part < 4u; part++) { // unrolled
        values[part] = load_saved(row_start(row) + min(columns[part], params.length - 1u));
    }
    return values;
}

// The saved values are taken less `centre`.
fn sums_of(thread: u32, row: u32, centre: f32, has_gradients: bool) -> Partial {
    var cascade = empty_cascade();
    for (var first = first_column(thread); first < params.length; first += FOUR_STEPS) {
        let is_inside = four_columns(first) < vec4(params.length);
        let values = select(vec4(0.0), saved_four(row, four_columns(first)) - centre, is_inside);
        let gradients = select(vec4(0.0), load_four(row, four_columns(first)), is_inside & vec4(has_gradients));
        add_to(&cascade, vec4(dot(values, vec4(1.0)), dot(values, values), dot(gradients, vec4(1.0)), dot(gradients, values)));
    }
    return team_combine(thread, total_of(cascade));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group) * TEAMS + team_in_group(thread);
    var rough_mean = 0.0;
    if CENTERED == 1u {
        rough_mean = sums_of(thread, row, 0.0, false).x / f32(params.length);
    }
    let sums = sums_of(thread, row, rough_mean, true);
    let means = sums / f32(params.length);
    // What the first mean has missed, and the mean of the gradients.
    let centres = select(vec2(0.0), means.xz, CENTERED == 1u);
    let scale = inverseSqrt(max(means.y - centres.x * centres.x, 0.0) + bitcast<f32>(params.epsilon));
    let trend = (means.w - centres.x * centres.y) * scale;
    for (var first = first_column(thread); first < params.length; first += FOUR_STEPS) {
        let values = (saved_four(row, four_columns(first)) - rough_mean) - centres.x;
        let gradients = load_four(row, four_columns(first));
        let of_norm = (gradients - centres.y - values * scale * trend) * scale;
        store_four(row, four_columns(first), select(of_norm, (gradients - sums.w) * values, IS_SOFTMAX == 1u));
    }
}
