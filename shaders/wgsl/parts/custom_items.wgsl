// Runs a custom op in which a workgroup owns one item.

var<private> coracle_item: u32;

fn store(index: u32, value: TYPE) {
    if index < result_len() {
        WORDS[coracle_item * result_len() + index] = bitcast<UNIT>(value);
    }
}

// What was stored there, by this thread or before a `storageBarrier`.
fn coracle_stored(index: u32) -> TYPE {
    return bitcast<TYPE>(WORDS[coracle_item * result_len() + index]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let own = params.first_group + group.y * params.grid_width + group.x;
    coracle_item = own;
    if own < params.items {
        item(thread);
    }
}
