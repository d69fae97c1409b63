// Runs the fused expression in `store` for every element, or for every four where it takes vectors.
//
// A thread owns `items()` elements. They are a workgroup apart, so that loads coalesce, unless results
// are narrower than a word: then they are four neighbours, and no two threads share a word.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = group_index(group) * WORKGROUP_SIZE * items() + thread * THREAD_STEP;
    for (var item = 0u; item < items(); item++) {
        let index = first + item * ITEM_STEP;
        if index >= params.count {
            break;
        }
        store(index, 0.0);
    }
}
