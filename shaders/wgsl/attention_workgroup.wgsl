// Attention for hardware GPUs, where there are few queries. A workgroup owns SETS sets of four that share a key head, and
// one part of the keys. Scores, weights and totals are vectors with one component for each query of a set.
//
// It walks the keys in tiles of 128 with a running softmax. First four threads share each key. Then the threads
// regroup into SHIFTS shifts, each as wide as a head, and add up the values. The time is that of a few loads
// one after another, so each phase starts all of its loads at once.
//
// Parts: powers, attention

const THREADS = 256u;
const TILE_KEYS = 128u;
const SLOTS = THREADS / 4u;
const QUERIES = 4u * SETS;

// Indexed [quad of the head][query].
var<workgroup> queries: array<array<vec4<f32>, QUERIES>, HEAD_QUADS>;
// The quarters of each key's score. At the end, the shifts' sums.
var<workgroup> partials: array<array<vec4<f32>, TILE_KEYS + 2u>, 4>;
// First the scores, and then their weights.
var<workgroup> weights: array<array<vec4<f32>, TILE_KEYS>, SETS>;
// The highest scores of groups of keys. At the end, the shifts' totals.
var<workgroup> summaries: array<vec4<f32>, 16>;
// For each query, the first key that it sees, and the end.
var<workgroup> sights: array<vec2<u32>, QUERIES>;
var<workgroup> extras: array<Extras, QUERIES>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sharers = params.tokens * params.heads_per_key;
    let tiles = ceil_div(sharers, QUERIES);
    let first_sharer = group_index(group) % tiles * QUERIES;
    let part = group_index(group) / tiles % params.parts;
    let key_head = group_index(group) / tiles / params.parts;
    if key_head >= params.batches * params.key_heads {
        return;
    }
    let position = enter(key_head);
    let scanned = keys_of_tile(position, first_sharer, QUERIES, part);
    let keys = key_address(key_head);
    let values = value_address(key_head);
    let quad = thread % HEAD_QUADS;
    let shift = thread / HEAD_QUADS;
    for (var own = shift; own < select(0u, QUERIES, shift < SHIFTS); own += SHIFTS) {
        let sharer = min(first_sharer + own, sharers - 1u);
        queries[quad][own] = scaled_query(query_index(key_head, sharer), quad);
        if quad == 0u {
            sights[own] = visible_keys(position, sharer / params.heads_per_key, part);
            extras[own] = extras_of(query_index(key_head, sharer));
        }
    }
    workgroupBarrier();

    var sums = array<mat4x4<f32>, SETS>();
    var highest = array<vec4<f32>, SETS>();
    var totals = array<vec4<f32>, SETS>();
    for (var four = 0u; four < SETS; four++) { // unrolled
        highest[four] = vec4(LOWEST);
    }
    for (var tile = scanned.x; tile < scanned.y; tile += TILE_KEYS) {
        let quarters = score_quarters(thread, keys, tile, scanned.y - 1u);
        for (var four = 0u; four < SETS; four++) { // unrolled
            let before = highest[four];
            highest[four] = weigh(thread, tile, four, quarters[four], before);
            let decay = exp(before - highest[four]);
            totals[four] *= decay;
            sums[four] = mat4x4(sums[four][0] * decay.x, sums[four][1] * decay.y, sums[four][2] * decay.z, sums[four][3] * decay.w);
        }
        workgroupBarrier();

        let count = select(0u, min(TILE_KEYS, scanned.y - tile), shift < SHIFTS);
        for (var first = shift; first < count; first += AHEAD * SHIFTS) {
            for (var own = 0u; own < AHEAD; own++) { // unrolled
                let key = min(first + own * SHIFTS, count - 1u);
                let value = load_value(values + slot_of(tile + key) * params.value_stride + quad * 4u);
                for (var four = 0u; four < SETS; four++) { // unrolled
                    let share = select(vec4(0.0), weights[four][key], first + own * SHIFTS < count);
                    totals[four] += share;
                    for (var lane = 0u; lane < 4u; lane++) { // unrolled
                        sums[four][lane] = fma(vec4(share[lane] * kept(extras[4u * four + lane], tile + key)), value, sums[four][lane]);
                    }
                }
            }
        }
    }

    for (var four = 0u; four < SETS; four++) { // unrolled
        finish(thread, key_head, first_sharer + 4u * four, part, sums[four], highest[four], totals[four]);
    }
}

// A thread takes every fourth quad of two keys.
fn score_quarters(thread: u32, keys: u32, tile: u32, last_key: u32) -> array<mat2x4<f32>, SETS> {
    let loaded = min(tile + thread / 4u + vec2(0u, SLOTS), vec2(last_key));
    let starts = keys + vec2(slot_of(loaded.x), slot_of(loaded.y)) * params.key_stride;
    var scores = array<mat2x4<f32>, SETS>();
    for (var own = 0u; own < QUARTER_QUADS; own++) { // unrolled
        let quad = own * 4u + thread % 4u;
        if HEAD_QUADS % 4u == 0u || quad < HEAD_QUADS {
            let both = mat2x4(load_key(starts.x + quad * 4u), load_key(starts.y + quad * 4u));
            for (var four = 0u; four < SETS; four++) { // unrolled
                let first = 4u * four;
                scores[four] += transpose(mat4x4(queries[quad][first], queries[quad][first + 1u], queries[quad][first + 2u], queries[quad][first + 3u])) * both;
            }
        }
    }
    return scores;
}

// Writes the weights of one set for a tile, and returns its highest scores so far.
fn weigh(thread: u32, tile: u32, four: u32, quarters: mat2x4<f32>, before: vec4<f32>) -> vec4<f32> {
    partials[thread % 4u][thread / 4u] = quarters[0];
    partials[thread % 4u][thread / 4u + SLOTS] = quarters[1];
    workgroupBarrier();
    var is_visible = vec4(false);
    if thread < TILE_KEYS {
        let key = tile + thread;
        var score = (partials[0][thread] + partials[1][thread]) + (partials[2][thread] + partials[3][thread]);
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            let query = 4u * four + lane;
            is_visible[lane] = key >= sights[query].x && key < sights[query].y && !is_masked(extras[query], key);
            score[lane] = adjusted(extras[query], key, score[lane]);
        }
        weights[four][thread] = select(vec4(LOWEST), score, is_visible);
    }
    workgroupBarrier();
    if thread < 16u {
        var highest = vec4(LOWEST);
        for (var at = 0u; at < 8u; at++) { // unrolled
            highest = max(highest, weights[four][at * 16u + thread]);
        }
        summaries[thread] = highest;
    }
    workgroupBarrier();
    var highest = before;
    for (var at = 0u; at < 16u; at++) { // unrolled
        highest = max(highest, summaries[at]);
    }
    if thread < TILE_KEYS {
        weights[four][thread] = select(vec4(0.0), exp(weights[four][thread] - highest), is_visible);
    }
    return highest;
}

// So far a thread has one set's sums and totals for its own shift. They are joined for two queries at a time, and
// the first four shifts each store one query.
fn finish(thread: u32, key_head: u32, first_sharer: u32, part: u32, sums: mat4x4<f32>, highest: vec4<f32>, totals: vec4<f32>) {
    let quad = thread % HEAD_QUADS;
    let shift = thread / HEAD_QUADS;
    if quad == 0u && shift < SHIFTS {
        summaries[shift] = totals;
    }
    var own_sum = vec4(0.0);
    var own_total = 0.0;
    for (var pair = 0u; pair < 2u; pair++) { // unrolled
        partials[thread / TILE_KEYS][thread % TILE_KEYS] = sums[2u * pair];
        partials[2u + thread / TILE_KEYS][thread % TILE_KEYS] = sums[2u * pair + 1u];
        workgroupBarrier();
        for (var other = 0u; other < select(0u, SHIFTS, shift / 2u == pair); other++) {
            let at = shift % 2u * THREADS + other * HEAD_QUADS + quad;
            own_sum += partials[at / TILE_KEYS][at % TILE_KEYS];
            own_total += summaries[other][shift];
        }
        workgroupBarrier();
    }
    if shift < 4u && first_sharer + shift < params.tokens * params.heads_per_key {
        let query = query_index(key_head, first_sharer + shift);
        let ending = finished(query, part, highest[shift], own_total);
        store_weighted_mean(result_start(query, part) + quad * 4u, own_sum, ending);
        if quad == 0u {
            store_notes(result_start(query, part), ending);
        }
    }
}
