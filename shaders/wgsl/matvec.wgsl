// A matrix product with few rows on the left, where reading the right operand is the whole cost.
//
// The members of a team take turns along the depth, STEP steps at a time. One of the files `parts/dots_*`
// says how those are loaded.
//
// Parts: team, columns

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if batch_of(group_index(group)) >= params.batches {
        return;
    }
    let place = place_of(group_index(group), thread);
    let rights = right_starts(place.batch, place.column);
    let depth = depth_of(place.batch);
    for (var k = team_member(thread) * STEP; k < depth; k += TEAM_SIZE * STEP) {
        add_dots(rights, place.column, k, load_left(place, k));
    }
    finish(thread, place);
}
