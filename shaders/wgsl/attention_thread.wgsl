// Attention for software adapters. A thread owns QUERIES queries and one part of the keys, and keeps a
// running softmax over them, so no score is stored. Loading a key costs more than using it, so the
// more queries share it the better.
//
// Parts: powers, attention

// A sum over thousands of like values rounds the same way at each step. So keys are summed in runs.
const RUN = 64u;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // A workgroup stays on one key head, so that a key is read once for all its threads.
    let sharers = params.tokens * params.heads_per_key;
    let tiles = ceil_div(sharers, WORKGROUP_SIZE * QUERIES);
    let first_sharer = group_index(group) % tiles * WORKGROUP_SIZE * QUERIES;
    let part = group_index(group) / tiles % params.parts;
    let key_head = group_index(group) / tiles / params.parts;
    if key_head >= params.batches * params.key_heads {
        return;
    }
    let position = enter(key_head);
    let scanned = keys_of_tile(position, first_sharer, WORKGROUP_SIZE * QUERIES, part);
    let keys = key_address(key_head);
    let values = value_address(key_head);

    var loaded = array<array<vec4<f32>, HEAD_QUADS>, QUERIES>();
    var visible = array<vec2<u32>, QUERIES>();
    var extras = array<Extras, QUERIES>();
    var highest = array<f32, QUERIES>();
    for (var own = 0u; own < QUERIES; own++) {
        let sharer = min(first_sharer + own * WORKGROUP_SIZE + thread, sharers - 1u);
        let query = query_index(key_head, sharer);
        for (var quad = 0u; quad < HEAD_QUADS; quad++) {
            loaded[own][quad] = scaled_query(query, quad);
        }
        visible[own] = visible_keys(position, sharer / params.heads_per_key, part);
        extras[own] = extras_of(query);
        highest[own] = LOWEST;
    }
    var sums = array<array<vec4<f32>, HEAD_QUADS>, QUERIES>();
    var totals = array<f32, QUERIES>();
    // Those of the runs that are over. They take run-time indices, so that `sums` stays in registers.
    var results = array<array<vec4<f32>, HEAD_QUADS>, QUERIES>();
    var result_totals = array<f32, QUERIES>();
    var result_highest = highest;
    for (var key = scanned.x; key < scanned.y; key++) {
        let slot = slot_of(key);
        var products = array<vec4<f32>, QUERIES>();
        for (var quad = 0u; quad < HEAD_QUADS; quad++) { // unrolled
            let four = load_key(keys + slot * params.key_stride + quad * 4u);
            for (var own = 0u; own < QUERIES; own++) { // unrolled
                products[own] = fma(loaded[own][quad], four, products[own]);
            }
        }
        var decays = array<f32, QUERIES>();
        var weights = array<f32, QUERIES>();
        for (var own = 0u; own < QUERIES; own++) { // unrolled
            let is_visible = key >= visible[own].x && key < visible[own].y && !is_masked(extras[own], key);
            let score = select(LOWEST, adjusted(extras[own], key, dot(products[own], vec4(1.0))), is_visible);
            decays[own] = exp(min(highest[own] - score, 0.0));
            highest[own] = max(highest[own], score);
            weights[own] = select(0.0, exp(score - highest[own]), is_visible);
            totals[own] = totals[own] * decays[own] + weights[own];
            weights[own] *= kept(extras[own], key);
        }
        for (var quad = 0u; quad < HEAD_QUADS; quad++) { // unrolled
            let four = load_value(values + slot * params.value_stride + quad * 4u);
            for (var own = 0u; own < QUERIES; own++) { // unrolled
                sums[own][quad] = fma(vec4(weights[own]), four, sums[own][quad] * decays[own]);
            }
        }
        if key % RUN == RUN - 1u || key + 1u == scanned.y {
            for (var own = 0u; own < QUERIES; own++) { // unrolled
                let decay = exp(result_highest[own] - highest[own]);
                result_highest[own] = highest[own];
                result_totals[own] = result_totals[own] * decay + totals[own];
                totals[own] = 0.0;
                for (var quad = 0u; quad < HEAD_QUADS; quad++) { // unrolled
                    results[own][quad] = results[own][quad] * decay + sums[own][quad];
                    sums[own][quad] = vec4(0.0);
                }
            }
        }
    }

    for (var own = 0u; own < QUERIES; own++) {
        let sharer = first_sharer + own * WORKGROUP_SIZE + thread;
        if sharer < sharers {
            let query = query_index(key_head, sharer);
            let start = result_start(query, part);
            let ending = finished(query, part, highest[own], result_totals[own]);
            for (var quad = 0u; quad < HEAD_QUADS; quad++) {
                store_weighted_mean(start + quad * 4u, results[own][quad], ending);
            }
            store_notes(start, ending);
        }
    }
}
