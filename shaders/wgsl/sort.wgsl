// One pass of a stable merge sort of each row. The second operand lists positions in the row, in
// sorted runs of `run`; the result has runs of twice that. A thread owns one place of the result,
// and finds by bisection how many of the places before it come from the left run.

fn key_at(row: u32, place: u32) -> u32 {
    return sort_key(load_element(row + u32(load_position(row + place)))) ^ params.flip;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let place = index % params.length;
    let row = index - place;
    let before = place % (2u * params.run);
    let left = place - before;
    let left_size = min(params.run, params.length - left);
    let right = left + left_size;
    let right_size = min(params.run, params.length - right);

    var low = before - min(before, right_size);
    var high = min(before, left_size);
    while low < high {
        let middle = low + (high - low) / 2u;
        if key_at(row, left + middle) <= key_at(row, right + before - 1u - middle) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    let candidates = vec2(left + low, right + before - low);
    let takes_left = before - low == right_size
        || (low < left_size && key_at(row, candidates.x) <= key_at(row, candidates.y));
    store(index, load_position(row + select(candidates.y, candidates.x, takes_left)));
}
