// Joins the parts of attention that was split over the keys. Each part is `head_size` results, its
// highest score and the total of its weights. A team owns four elements of the result.
//
// Parts: team

// The weighted sums, and then the highest score so far and the total weight, to which those are relative.
alias Partial = mat2x4<f32>;

fn combine(a: Partial, b: Partial) -> Partial {
    let highest = max(a[1].x, b[1].x);
    var joined = a * exp(a[1].x - highest) + b * exp(b[1].x - highest);
    joined[1].x = highest;
    return joined;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let own_index = (group_index(group) * TEAMS + team_in_group(thread)) * 4u;
    let index = min(own_index, params.count - 4u);
    var joined = Partial(vec4(0.0), vec4(LOWEST, 0.0, 0.0, 0.0));
    for (var part = team_member(thread); part < params.parts; part += TEAM_SIZE) {
        let start = (index / params.head_size * params.parts + part) * (params.head_size + 2u);
        let notes = load_input(start + params.head_size, 2u);
        joined = combine(joined, Partial(load_input(start + index % params.head_size, 4u) * notes.y, notes));
    }
    joined = team_combine(thread, joined);
    if own_index == index && team_member(thread) == 0u {
        store_quad(index, 4u, joined[0] / max(joined[1].y, 1.0));
    }
}
