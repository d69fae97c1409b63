// Flash attention for hardware GPUs, where there are many queries. A workgroup owns 32 queries that
// share a key head, and walks one part of the keys in tiles of 32 with a running softmax.
//
// Its threads are 8 x 8. A row of them shares four queries, so scores, weights and totals are vectors
// with one component for each. First each thread scores four keys, and then it adds up the values for
// every eighth quad of the head.
//
// Parts: powers, attention

const TILE = 32u;

// Indexed [quad of the head][query].
var<workgroup> queries: array<array<vec4<f32>, TILE>, HEAD_QUADS>;
// Indexed [key][row of threads].
var<workgroup> weights: array<array<vec4<f32>, 8>, TILE>;
// Indexed [column][row] of threads.
var<workgroup> partials: array<array<vec4<f32>, 8>, 8>;
// For each row of threads, the first key that its queries see, and the end. Registers are short.
var<workgroup> sights: array<array<vec4<u32>, 2>, 8>;
var<workgroup> extras: array<array<Extras, 4>, 8>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sharers = params.tokens * params.heads_per_key;
    let tiles = ceil_div(sharers, TILE);
    // Later queries see more keys, so they start first.
    let first_sharer = (tiles - 1u - group_index(group) % tiles) * TILE;
    let part = group_index(group) / tiles % params.parts;
    let key_head = group_index(group) / tiles / params.parts;
    if key_head >= params.batches * params.key_heads {
        return;
    }
    let position = enter(key_head);
    let scanned = keys_of_tile(position, first_sharer, TILE, part);
    let keys = key_address(key_head);
    let values = value_address(key_head);
    let row = thread / 8u;
    let column = thread % 8u;

    for (var at = thread; at < TILE * HEAD_QUADS; at += 64u) {
        let query = at / HEAD_QUADS;
        let index = query_index(key_head, min(first_sharer + query, sharers - 1u));
        queries[at % HEAD_QUADS][query] = scaled_query(index, at % HEAD_QUADS);
    }
    if column == 0u {
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            let sharer = min(first_sharer + row * 4u + lane, sharers - 1u);
            let visible = visible_keys(position, sharer / params.heads_per_key, part);
            extras[row][lane] = extras_of(query_index(key_head, sharer));
            sights[row][0][lane] = visible.x;
            sights[row][1][lane] = visible.y;
        }
    }
    workgroupBarrier();

    // Indexed [own quad][query].
    var sums = array<mat4x4<f32>, OWN_QUADS>();
    var highest = vec4(LOWEST);
    var total = vec4(0.0);
    for (var tile = scanned.x; tile < scanned.y; tile += TILE) {
        let own_keys = tile + column + vec4(0u, 8u, 16u, 24u);
        let loaded = min(own_keys, vec4(scanned.y - 1u));
        let key_starts = keys + vec4(slot_of(loaded.x), slot_of(loaded.y), slot_of(loaded.z), slot_of(loaded.w)) * params.key_stride;
        // Indexed [own key][query].
        var scores = mat4x4<f32>();
        // With a constant bound, drivers unroll all of this and run out of registers.
        for (var quad = 0u; quad < params.head_quads; quad++) {
            let first = row * 4u;
            let four_queries = transpose(mat4x4(
                queries[quad][first], queries[quad][first + 1u], queries[quad][first + 2u], queries[quad][first + 3u],
            ));
            for (var own = 0u; own < 4u; own++) { // unrolled
                let key = load_key(key_starts[own] + quad * 4u);
                for (var element = 0u; element < 4u; element++) { // unrolled
                    scores[own] = fma(four_queries[element], vec4(key[element]), scores[own]);
                }
            }
        }
        var is_visible = array<vec4<bool>, 4>();
        for (var own = 0u; own < 4u; own++) { // unrolled
            is_visible[own] = (vec4(own_keys[own]) >= sights[row][0]) & (vec4(own_keys[own]) < sights[row][1]);
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                is_visible[own][lane] &= !is_masked(extras[row][lane], own_keys[own]);
                scores[own][lane] = adjusted(extras[row][lane], own_keys[own], scores[own][lane]);
            }
            scores[own] = select(vec4(LOWEST), scores[own], is_visible[own]);
        }
        partials[column][row] = max(max(scores[0], scores[1]), max(scores[2], scores[3]));
        workgroupBarrier();

        let before = highest;
        for (var other = 0u; other < 8u; other++) { // unrolled
            highest = max(highest, partials[other][row]);
        }
        let decay = exp(before - highest);
        total *= decay;
        for (var own = 0u; own < 4u; own++) { // unrolled
            var weight = select(vec4(0.0), exp(scores[own] - highest), is_visible[own]);
            total += weight;
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                weight[lane] *= kept(extras[row][lane], own_keys[own]);
            }
            weights[column + own * 8u][row] = weight;
        }
        workgroupBarrier();

        for (var own = 0u; own < OWN_QUADS; own++) { // unrolled
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                sums[own][lane] *= decay[lane];
            }
        }
        for (var key = 0u; key < min(TILE, scanned.y - tile); key++) {
            let weight = weights[key][row];
            for (var own = 0u; own < OWN_QUADS; own++) { // unrolled
                let quad = min(column + own * 8u, HEAD_QUADS - 1u);
                let value = load_value(values + slot_of(tile + key) * params.value_stride + quad * 4u);
                for (var lane = 0u; lane < 4u; lane++) { // unrolled
                    sums[own][lane] = fma(vec4(weight[lane]), value, sums[own][lane]);
                }
            }
        }
    }

    // So far a thread has the total of its own keys.
    partials[column][row] = total;
    workgroupBarrier();
    total = vec4(0.0);
    for (var other = 0u; other < 8u; other++) { // unrolled
        total += partials[other][row];
    }
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        let sharer = first_sharer + row * 4u + lane;
        let query = query_index(key_head, min(sharer, sharers - 1u));
        let start = result_start(query, part);
        let ending = finished(query, part, highest[lane], total[lane]);
        for (var own = 0u; own < OWN_QUADS; own++) { // unrolled
            if sharer < sharers && column + own * 8u < HEAD_QUADS {
                store_weighted_mean(start + (column + own * 8u) * 4u, sums[own][lane], ending);
            }
        }
        if sharer < sharers && column == 0u {
            store_notes(start, ending);
        }
    }
}
