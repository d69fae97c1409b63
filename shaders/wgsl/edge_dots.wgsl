// The dot product of the two rows that an edge joins. A thread owns one edge.
//
// The bindings hold only some rows of the tables. An edge with another row gives 0, and is left to the
// dispatch that has both.
//
// Parts: cascade

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let edge = group_index(group) * WORKGROUP_SIZE + thread;
    if edge >= params.count {
        return;
    }
    let left = bitcast<u32>(load_pair(2u * edge)) - params.first_left;
    let right = bitcast<u32>(load_pair(2u * edge + 1u)) - params.first_right;
    var cascade = empty_cascade();
    if left < params.left_rows && right < params.right_rows {
        for (var column = 0u; column < params.width; column++) {
            add_to(&cascade, load_left(left * params.width + column) * load_right(right * params.width + column));
        }
    }
    store(edge, total_of(cascade));
}
