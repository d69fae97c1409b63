// Runs a custom op in which a thread owns one element of the result.

var<private> coracle_item: u32;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = (params.first_group + group.y * params.grid_width + group.x) * THREADSu + thread;
    coracle_item = index / result_len();
    if coracle_item < params.items {
        let value: TYPE = element(index % result_len());
        WORDS[index] = bitcast<UNIT>(value);
    }
}
