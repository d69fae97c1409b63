// The least probability that a row needs to reach a share of its sum, and how many of that size. A workgroup owns a row.
// Sums are taken in integers, so they do not depend on the order.
//
// Parts: ranks, threshold

var<private> share: f32;

fn mass_of(probability: f32) -> u32 {
    return u32(fma(probability, 2147483648.0, 0.5));
}

// The largest come first.
fn key_and_mass(at: u32) -> vec2<u32> {
    let probability = load_element(at);
    return vec2(~bitcast<u32>(probability), mass_of(probability));
}

fn amount_of(total: u32) -> u32 {
    return max(min(u32(f32(total) * share), total), 1u);
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group);
    if row >= params.count / WORKGROUP_SIZE {
        return;
    }
    share = load_share(row);
    let last = threshold(thread, row * params.length, (row + 1u) * params.length);
    if thread == 0u {
        let least = bitcast<f32>(~last.x);
        store(2u * row, least);
        store(2u * row + 1u, f32((last.y - 1u) / max(mass_of(least), 1u) + 1u));
    }
}
