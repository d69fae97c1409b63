// Counts the elements of a sorted row that are below a value, or if RIGHT at most that value.
// A thread owns one value.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let row = index / params.sharing * params.length;
    let key = sort_key(load_value(index));
    var low = 0u;
    var high = params.length;
    while low < high {
        let middle = low + (high - low) / 2u;
        let other = sort_key(load_sorted(row + middle));
        if other < key || (RIGHT == 1u && other == key) {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    store(index, i32(low));
}
