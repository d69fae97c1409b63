// Like scan.wgsl for long contiguous parts, on hardware GPUs. A workgroup owns a part, and each thread a few neighbours in it.
// The threads' totals are folded in steps of doubling reach, and each thread then goes over its own once more.

struct Total {
    folded: Partial,
    // Whether the fold started afresh somewhere within, as a number since WGSL does not share bools.
    is_closed: u32,
}

var<workgroup> totals: array<Total, WORKGROUP_SIZE>;

fn joined(before: Total, after: Total) -> Total {
    return Total(select(combine(before.folded, after.folded), after.folded, after.is_closed == 1u), before.is_closed | after.is_closed);
}

fn element(start: u32, at: u32) -> Total {
    let restarts = at == 0u || (HAS_SECOND == 1u && any(load_second(start + at) != load_second(start + at - 1u)));
    return Total(load_first(start + at), u32(restarts));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= params.count / WORKGROUP_SIZE {
        return;
    }
    let parts = ceil_div(params.length, params.part_size);
    let skipped = group_index(group) % parts * params.part_size;
    let start = group_index(group) / parts * params.length + skipped;
    let size = min(params.part_size, params.length - skipped);
    let each = ceil_div(size, WORKGROUP_SIZE);
    let first = thread * each;
    let end = min(first + each, size);

    var total = element(start, min(first, size - 1u));
    for (var at = first + 1u; at < end; at++) {
        total = joined(total, element(start, at));
    }
    totals[thread] = total;
    for (var reach = 1u; reach < WORKGROUP_SIZE; reach *= 2u) {
        workgroupBarrier();
        if thread >= reach {
            total = joined(totals[thread - reach], total);
        }
        workgroupBarrier();
        totals[thread] = total;
    }
    workgroupBarrier();
    total = totals[max(thread, 1u) - 1u];
    for (var at = first; at < end; at++) {
        total = joined(total, element(start, at));
        store(start + at, total.folded);
    }
}
