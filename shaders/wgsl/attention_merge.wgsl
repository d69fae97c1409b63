// Joins the parts of attention that was split over the keys. Each part is `head_size` results, its
// highest score and the total of its weights. A team owns one element of the result.
//
// Parts: team

// The highest score so far, and relative to that the total weight and the weighted sum.
alias Partial = vec3<f32>;

fn combine(a: Partial, b: Partial) -> Partial {
    let highest = max(a.x, b.x);
    return vec3(highest, a.yz * exp(a.x - highest) + b.yz * exp(b.x - highest));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let own_index = group_index(group) * TEAMS + team_in_group(thread);
    let index = min(own_index, params.count - 1u);
    let width = params.head_size + 2u;
    var joined = vec3(LOWEST, 0.0, 0.0);
    for (var part = team_member(thread); part < params.parts; part += TEAM_SIZE) {
        let start = (index / params.head_size * params.parts + part) * width;
        let total = load_input(start + params.head_size + 1u);
        joined = combine(joined, vec3(load_input(start + params.head_size), total, total * load_input(start + index % params.head_size)));
    }
    joined = team_combine(thread, joined);
    if own_index == index && team_member(thread) == 0u {
        store(index, joined.z / max(joined.y, 1.0));
    }
}
