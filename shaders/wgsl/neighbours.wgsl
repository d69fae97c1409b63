// Finds the k nearest points of a tree. A thread owns one query, and keeps its list in registers.
//
// The points lie along a space-filling curve, LEAF_SIZE to a leaf. Node 1 is the root, and node n has
// the children 2n and 2n + 1. A box is its lowest corner, and then the negative of its highest.
//
// A distance is the bits of its square, which order like the number and put NaN above infinity.
// DIMS is 0 if there are too many coordinates to unroll.

const NOWHERE = 0x7fffffff;
const LAST = CAPACITY - 1u;

// The list ends at the last slot. Slots before it hold -1, which nothing displaces.
var<private> distances: array<i32, CAPACITY>;
var<private> indices: array<u32, CAPACITY>;
var<private> query: u32;
var<private> position: vec4<f32>;
// The points that belong to the query's example.
var<private> span: vec2<u32>;

fn comes_before(length: i32, index: u32, other_length: i32, other_index: u32) -> bool {
    return length < other_length || (length == other_length && index < other_index);
}

fn insert(length: i32, index: u32) {
    var carried = length;
    var carried_index = index;
    for (var slot = 0u; slot < CAPACITY; slot++) { // unrolled
        let own = distances[slot];
        let own_index = indices[slot];
        let swaps = comes_before(length, index, own, own_index);
        distances[slot] = select(own, carried, swaps);
        indices[slot] = select(own_index, carried_index, swaps);
        carried = select(carried, own, swaps);
        carried_index = select(carried_index, own_index, swaps);
    }
}

fn distance_to_point(at: u32) -> i32 {
    var sum = 0.0;
    for (var dim = 0u; dim < DIMS; dim++) { // unrolled
        let apart = load_point(at * DIMS + dim) - position[dim];
        sum += apart * apart;
    }
    if DIMS == 0u {
        for (var dim = 0u; dim < params.dims; dim++) {
            let apart = load_point(at * params.dims + dim) - load_query(query * params.dims + dim);
            sum += apart * apart;
        }
    }
    return i32(magnitude_bits(sum));
}

fn outside_box(node: u32, dim: u32, coordinate: f32) -> f32 {
    let at = 2u * node * params.dims + dim;
    let apart = max(max(load_box(at) - coordinate, coordinate + load_box(at + params.dims)), 0.0);
    return apart * apart;
}

fn points_of(node: u32) -> vec2<u32> {
    let height = firstLeadingBit(params.leaves) - firstLeadingBit(node);
    return ((vec2(node, node + 1u) << vec2(height)) - params.leaves) * LEAF_SIZE;
}

fn distance_to_node(node: u32) -> i32 {
    let covered = points_of(node);
    if max(covered.x, span.x) >= min(covered.y, span.y) {
        return NOWHERE;
    }
    var sum = 0.0;
    for (var dim = 0u; dim < DIMS; dim++) { // unrolled
        sum += outside_box(node, dim, position[dim]);
    }
    if DIMS == 0u {
        for (var dim = 0u; dim < params.dims; dim++) {
            sum += outside_box(node, dim, load_query(query * params.dims + dim));
        }
    }
    return i32(magnitude_bits(sum * bitcast<f32>(params.margin)));
}

// How many of the tree's points stand before a place among all points.
fn points_before(place: i32) -> u32 {
    return min(ceil_div(max(u32(place), params.start) - params.start, params.step), params.points);
}

fn start_list(bound: i32) {
    for (var slot = 0u; slot < CAPACITY; slot++) { // unrolled
        distances[slot] = select(-1, bound, slot + params.k >= CAPACITY);
        indices[slot] = 0xffffffffu;
        if HAS_EARLIER == 1u && slot + params.k >= CAPACITY {
            let at = 2u * ((query + 1u) * params.k + slot - CAPACITY);
            distances[slot] = load_earlier(at);
            indices[slot] = bitcast<u32>(load_earlier(at + 1u));
        }
    }
}

fn store_list() {
    for (var slot = 0u; slot < CAPACITY; slot++) { // unrolled
        if slot + params.k >= CAPACITY {
            let at = 2u * ((query + 1u) * params.k + slot - CAPACITY);
            store(at, distances[slot]);
            store(at + 1u, bitcast<i32>(indices[slot]));
        }
    }
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    query = group_index(group) * WORKGROUP_SIZE + thread;
    if query >= params.count {
        return;
    }
    for (var dim = 0u; dim < DIMS; dim++) { // unrolled
        position[dim] = load_query(query * DIMS + dim);
    }
    let limits = query * LIMITS;
    span = vec2(points_before(load_limit(limits)), points_before(load_limit(limits + 1u)));
    let skipped = bitcast<u32>(load_limit(limits + 2u));
    let floor_length = load_limit(limits + 4u);
    let floor_index = bitcast<u32>(load_limit(limits + 5u));
    let home = points_before(load_limit(limits + 6u));
    start_list(load_limit(limits + 3u));

    // In place of a stack, a bit for each level says that a sibling is still to be visited.
    var node = 1u;
    var pending = 0u;
    var gap = distance_to_node(node);
    while node != 0u {
        // Every lane finds its next leaf first, so that they all scan theirs together.
        while node != 0u && (node < params.leaves || gap > distances[LAST]) {
            if gap <= distances[LAST] {
                let left = distance_to_node(2u * node);
                let right = distance_to_node(2u * node + 1u);
                let is_home_right = home >= points_of(2u * node).y;
                node = 2u * node + u32(right < left || (right == left && is_home_right));
                pending = 2u * pending + u32(max(left, right) <= distances[LAST]);
                gap = min(left, right);
            } else if pending == 0u {
                node = 0u;
            } else {
                let levels = firstTrailingBit(pending);
                node = (node >> levels) ^ 1u;
                pending = (pending >> levels) ^ 1u;
                gap = distance_to_node(node);
            }
        }
        let first = (node - params.leaves) * LEAF_SIZE;
        let end = select(min(first + LEAF_SIZE, span.y), 0u, node == 0u);
        for (var at = max(first, span.x); at < end; at++) {
            let length = distance_to_point(at);
            if length <= distances[LAST] {
                let index = bitcast<u32>(load_index(at));
                if index != skipped && comes_before(floor_length, floor_index, length, index) {
                    insert(length, index);
                }
            }
        }
        gap = NOWHERE;
    }
    store_list();
}
