// Scales each row to a mean square of one, after taking off its mean if CENTERED.
// A team owns one row. The weight and bias are fused work in `store`.
//
// Parts: cascade, team, rows

// A count, a mean, and the sum of the squared distances from that. E[x²] - E[x]² would cancel when
// the mean is large.
alias Partial = vec3<f32>;

fn identity() -> Partial {
    return Partial();
}

fn combine(a: Partial, b: Partial) -> Partial {
    let shift = (b.y - a.y) * (b.x / max(a.x + b.x, 1.0));
    return vec3(a.x + b.x, a.y + shift, a.z + b.z + a.x * shift * (b.y - a.y));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group) * TEAMS + team_in_group(thread);
    var cascade = empty_cascade();
    for (var first = first_column(thread); first < params.length; first += FOUR_STEPS) {
        let values = load_four(row, four_columns(first));
        let is_inside = four_columns(first) < vec4(params.length);
        let count = dot(vec4<f32>(is_inside), vec4(1.0));
        let from_first = select(vec4(0.0), values - values.x, is_inside);
        let mean = select(0.0, values.x + dot(from_first, vec4(1.0)) / count, CENTERED == 1u);
        let distances = select(vec4(0.0), values - mean, is_inside);
        add_to(&cascade, vec3(count, mean, dot(distances, distances)));
    }
    let partial = team_combine(thread, total_of(cascade));
    let scale = inverseSqrt(partial.z / partial.x + bitcast<f32>(params.epsilon));
    for (var first = first_column(thread); first < params.length; first += FOUR_STEPS) {
        store_four(row, four_columns(first), (load_four(row, four_columns(first)) - partial.y) * scale);
    }
}
