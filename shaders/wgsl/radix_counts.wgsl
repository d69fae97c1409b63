// Counts each digit in each block, for one pass of a radix sort.
//
// Parts: radix

var<workgroup> counts: array<atomic<u32>, WORKGROUP_SIZE>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= params.count / WORKGROUP_SIZE {
        return;
    }
    let row = group_index(group) / blocks();
    let block = group_index(group) % blocks();
    atomicStore(&counts[thread], 0u);
    workgroupBarrier();
    for (var at = block * BLOCK + thread; at < min((block + 1u) * BLOCK, params.length); at += WORKGROUP_SIZE) {
        atomicAdd(&counts[digit_of(entry_at(row, at))], 1u);
    }
    workgroupBarrier();
    store(count_index(row, thread, block), atomicLoad(&counts[thread]));
}
