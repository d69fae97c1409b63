// Softmax of each row, which a team owns. One pass finds both the maximum and the denominator.
//
// Parts: cascade, team, rows

// The highest value so far, and the sum of the exponentials of all values less that one.
alias Partial = vec2<f32>;

// It has the lowest finite number, since minus infinity less itself is NaN.
fn identity() -> Partial {
    return vec2(bitcast<f32>(0xff7fffffu), 0.0);
}

fn combine(a: Partial, b: Partial) -> Partial {
    let decay = exp(-abs(a.x - b.x));
    return select(vec2(a.x, fma(b.y, decay, a.y)), vec2(b.x, fma(a.y, decay, b.y)), b.x > a.x);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group) * TEAMS + team_in_group(thread);
    var cascade = empty_cascade();
    for (var first = first_column(thread); first < params.length; first += FOUR_STEPS) {
        let values = load_four(row, four_columns(first));
        let highest = max(identity().x, max(max(values.x, values.y), max(values.z, values.w)));
        let weights = select(vec4(0.0), exp(values - highest), four_columns(first) < vec4(params.length));
        add_to(&cascade, vec2(highest, dot(weights, vec4(1.0))));
    }
    let partial = team_combine(thread, total_of(cascade));
    let scale = 1.0 / partial.y;
    for (var first = first_column(thread); first < params.length; first += FOUR_STEPS) {
        store_four(row, four_columns(first), exp(load_four(row, four_columns(first)) - partial.x) * scale);
    }
}
