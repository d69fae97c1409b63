// Scales each row to a mean square of one, after taking off its mean if CENTERED.
// A team owns one row. The weight and bias are fused work in `store`.

alias Partial = f32;

fn combine(a: f32, b: f32) -> f32 {
    return a + b;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group) * TEAMS + team_in_group(thread);
    let first = row * params.length + team_member(thread);
    let end = select(0u, (row + 1u) * params.length, row < params.rows);

    // The mean gets a pass of its own: E[x²] - E[x]² cancels when the mean is large.
    var mean = 0.0;
    if CENTERED == 1u {
        for (var at = first; at < end; at += TEAM_SIZE) {
            mean += load_input(at);
        }
        mean = team_combine(thread, mean) / f32(params.length);
    }
    var squares = 0.0;
    for (var at = first; at < end; at += TEAM_SIZE) {
        let deviation = load_input(at) - mean;
        squares += deviation * deviation;
    }
    let variance = team_combine(thread, squares) / f32(params.length);
    let scale = inverseSqrt(variance + bitcast<f32>(params.epsilon));
    for (var at = first; at < end; at += TEAM_SIZE) {
        store(at, (load_input(at) - mean) * scale);
    }
}
