// The first `k` of each block in its sorted order, by a radix selection. A workgroup owns a block of the positions that the
// second operand lists. It finds the key of the last one to take, and then lists those before that, and the first of its ties.
//
// Parts: ranks, threshold

var<private> row: u32;

fn position_at(at: u32) -> u32 {
    return u32(load_position(row * params.listed + at));
}

fn key_and_mass(at: u32) -> vec2<u32> {
    return vec2(sort_key(load_element(row * params.length + position_at(at))) ^ params.flip, 1u);
}

fn amount_of(total: u32) -> u32 {
    return min(params.k, total);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= params.count / WORKGROUP_SIZE {
        return;
    }
    let blocks = ceil_div(params.listed, params.block);
    let block = group_index(group) % blocks;
    row = group_index(group) / blocks;
    let end = min((block + 1u) * params.block, params.listed);
    let last = threshold(thread, block * params.block, end);

    // Each thread now takes neighbours, so that they keep their order.
    let each = ceil_div(params.block, WORKGROUP_SIZE);
    let first = block * params.block + thread * each;
    var counts = vec2(0u);
    for (var at = first; at < min(first + each, end); at++) {
        let key = key_and_mass(at).x;
        counts += vec2(u32(key < last.x), u32(key == last.x));
    }
    var ties = sums_before(thread, counts.y).x;
    var place = row * params.results + block * params.k + sums_before(thread, counts.x).x + min(ties, last.y);
    for (var at = first; at < min(first + each, end); at++) {
        let key = key_and_mass(at).x;
        if key < last.x || (key == last.x && ties < last.y) {
            store(place, i32(position_at(at)));
            place++;
        }
        ties += u32(key == last.x);
    }
}
