// Runs one fused expression on several sets of buffers. A workgroup belongs to one of those parts, and a thread owns ITEMS
// elements of it, a workgroup apart.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // Its number, this workgroup's place within it, and its count of elements.
    let part = part_of(group_index(group));
    let first = part.y * WORKGROUP_SIZE * ITEMS;
    for (var index = first + thread; index < min(first + WORKGROUP_SIZE * ITEMS, part.z); index += WORKGROUP_SIZE) {
        store(part.x, index);
    }
}
