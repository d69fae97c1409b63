// Folds the middle dimension of [outer, length, inner] into [outer, parts, inner].
// A team owns one result: the fold of `part_size` steps along the length.
//
// Parts: cascade, team

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let result = group_index(group) * TEAMS + team_in_group(thread);
    let column = result % params.inner;
    let part = result / params.inner % params.parts;
    let outer = result / params.inner / params.parts;
    let base = outer * params.length * params.inner + column;
    let end = select(0u, min(params.length, (part + 1u) * params.part_size), result < params.count);

    var cascade = empty_cascade();
    for (var at = part * params.part_size + team_member(thread); at < end; at += TEAM_SIZE) {
        add_to(&cascade, load_input(base + at * params.inner));
    }
    let folded = team_combine(thread, total_of(cascade));
    if team_member(thread) == 0u && result < params.count {
        store(result, folded);
    }
}
