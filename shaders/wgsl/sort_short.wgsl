// Sorts short rows with a bitonic network in workgroup memory. Each row is padded to `width`, a power of two, and a workgroup
// owns as many as give each thread a pair. Positions break ties, so it is stable.

// Each is a key and a position.
var<workgroup> entries: array<vec2<u32>, SPAN>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = max(params.width, 2u * WORKGROUP_SIZE);
    let first_row = group_index(group) * (span / params.width);
    let rows = params.count / min(params.width / 2u, WORKGROUP_SIZE);
    for (var at = thread; at < span; at += WORKGROUP_SIZE) {
        let row = first_row + at / params.width;
        var entry = vec2(0xffffffffu);
        if row < rows && at % params.width < params.listed {
            let position = u32(load_position(row * params.listed + at % params.width));
            entry = vec2(sort_key(load_element(row * params.length + position)) ^ params.flip, position);
        }
        entries[at] = entry;
    }
    for (var sorted = 1u; sorted < params.width; sorted *= 2u) {
        for (var reach = sorted; reach > 0u; reach /= 2u) {
            workgroupBarrier();
            for (var pair = thread; pair < span / 2u; pair += WORKGROUP_SIZE) {
                let low = pair + (pair & ~(reach - 1u));
                // The first step of a merge mirrors the second run, so that all runs can rise.
                let high = low ^ select(reach, 2u * reach - 1u, reach == sorted);
                let a = entries[low];
                let b = entries[high];
                if b.x < a.x || (b.x == a.x && b.y < a.y) {
                    entries[low] = b;
                    entries[high] = a;
                }
            }
        }
    }
    workgroupBarrier();
    for (var at = thread; at < span; at += WORKGROUP_SIZE) {
        let row = first_row + at / params.width;
        if row < rows && at % params.width < params.listed {
            store(row * params.listed + at % params.width, i32(entries[at].y));
        }
    }
}
