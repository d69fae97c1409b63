// Running folds along the middle dimension of [outer, length, inner]. A thread owns one short part
// of one column, and starts afresh there, and with HAS_SECOND also wherever that operand changes.
// Other dispatches carry the parts' totals over.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let parts = ceil_div(params.length, params.part_size);
    let first = index / params.inner % parts * params.part_size;
    let start = (index / params.inner / parts * params.length + first) * params.inner + index % params.inner;

    var folded = load_first(start);
    store(start, folded);
    for (var taken = 1u; taken < min(params.part_size, params.length - first); taken++) {
        let at = start + taken * params.inner;
        let value = load_first(at);
        let restarts = HAS_SECOND == 1u && any(load_second(at) != load_second(at - params.inner));
        folded = select(combine(folded, value), value, restarts);
        store(at, folded);
    }
}
