// Attention for software adapters. A thread owns one query and one part of the keys, and keeps a
// running softmax over them, so no score is stored.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // A workgroup stays on one key head, so that a key is read once for all its threads.
    let sharers = params.tokens * params.heads_per_key;
    let tiles = ceil_div(sharers, WORKGROUP_SIZE);
    let sharer = group_index(group) % tiles * WORKGROUP_SIZE + thread;
    let part = group_index(group) / tiles % params.parts;
    let key_head = group_index(group) / tiles / params.parts;
    if key_head >= params.batches * params.key_heads {
        return;
    }
    let token = min(sharer, sharers - 1u) / params.heads_per_key;
    let query = query_index(key_head, min(sharer, sharers - 1u));
    let visible = visible_keys(token, part);
    let scanned = keys_of_tile(group_index(group) % tiles * WORKGROUP_SIZE, WORKGROUP_SIZE, part);
    let keys = key_address(key_head);
    let values = value_address(key_head);

    var loaded: array<vec4<f32>, HEAD_QUADS>;
    for (var quad = 0u; quad < HEAD_QUADS; quad++) {
        loaded[quad] = scaled_query(query, quad);
    }
    var sums: array<vec4<f32>, HEAD_QUADS>;
    var highest = LOWEST;
    var total = 0.0;
    for (var key = scanned.x; key < scanned.y; key++) {
        var products = vec4(0.0);
        for (var quad = 0u; quad < HEAD_QUADS; quad++) { // unrolled
            products += loaded[quad] * load_key(keys + key * params.key_stride + quad * 4u);
        }
        let is_visible = key >= visible.x && key < visible.y;
        let score = select(LOWEST, dot(products, vec4(1.0)), is_visible);
        let decay = exp(min(highest - score, 0.0));
        highest = max(highest, score);
        let weight = select(0.0, exp(score - highest), is_visible);
        total = total * decay + weight;
        for (var quad = 0u; quad < HEAD_QUADS; quad++) { // unrolled
            sums[quad] = sums[quad] * decay + weight * load_value(values + key * params.value_stride + quad * 4u);
        }
    }

    if sharer < sharers {
        // A copy takes the run-time index, so that `sums` stays in registers.
        var results = sums;
        let start = result_start(query, part);
        for (var quad = 0u; quad < HEAD_QUADS; quad++) {
            store_weighted_mean(start + quad * 4u, results[quad], total);
        }
        store_log_total(start, highest, total);
    }
}
