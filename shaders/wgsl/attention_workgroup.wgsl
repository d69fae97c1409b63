// Attention for hardware GPUs, where there are few queries. A workgroup owns four that share a key head, and
// one part of the keys. Scores, weights and totals are vectors with one component for each query.
//
// It walks the keys in tiles of 128 with a running softmax. First four threads share each key. Then the threads
// regroup into SHIFTS shifts, each as wide as a head, and add up the values. The time is that of a few loads
// one after another, so each phase starts all of its loads at once.
//
// Parts: powers, attention

const THREADS = 256u;
const TILE_KEYS = 128u;
const SLOTS = THREADS / 4u;

// Indexed [quad of the head][query].
var<workgroup> queries: array<array<vec4<f32>, 4>, HEAD_QUADS>;
// The quarters of each key's score. At the end, the shifts' sums.
var<workgroup> partials: array<array<vec4<f32>, TILE_KEYS + 2u>, 4>;
// First the scores, and then their weights.
var<workgroup> weights: array<vec4<f32>, TILE_KEYS>;
// The highest scores of groups of keys. At the end, the shifts' totals.
var<workgroup> summaries: array<vec4<f32>, 16>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sharers = params.tokens * params.heads_per_key;
    let tiles = ceil_div(sharers, 4u);
    let first_sharer = group_index(group) % tiles * 4u;
    let part = group_index(group) / tiles % params.parts;
    let key_head = group_index(group) / tiles / params.parts;
    if key_head >= params.batches * params.key_heads {
        return;
    }
    let scanned = keys_of_tile(first_sharer, 4u, part);
    let keys = key_address(key_head);
    let values = value_address(key_head);
    let quad = thread % HEAD_QUADS;
    let shift = thread / HEAD_QUADS;
    // The first four shifts each load and store one query.
    let own_query = query_index(key_head, min(first_sharer + shift, sharers - 1u));
    if shift < 4u {
        queries[quad][shift] = scaled_query(own_query, quad);
    }
    var first_visible = vec4<u32>();
    var end_visible = vec4<u32>();
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        let visible = visible_keys(min(first_sharer + lane, sharers - 1u) / params.heads_per_key, part);
        first_visible[lane] = visible.x;
        end_visible[lane] = visible.y;
    }
    workgroupBarrier();

    var sums = mat4x4<f32>();
    var highest = vec4(LOWEST);
    var total = vec4(0.0);
    for (var tile = scanned.x; tile < scanned.y; tile += TILE_KEYS) {
        score_quarters(thread, keys, tile, scanned.y - 1u);
        workgroupBarrier();
        let is_visible = (vec4(tile + thread) >= first_visible) & (vec4(tile + thread) < end_visible);
        if thread < TILE_KEYS {
            let score = (partials[0][thread] + partials[1][thread]) + (partials[2][thread] + partials[3][thread]);
            weights[thread] = select(vec4(LOWEST), score, is_visible);
        }
        let before = highest;
        highest = max(highest, highest_in_tile(thread));
        if thread < TILE_KEYS {
            weights[thread] = select(vec4(0.0), exp(weights[thread] - highest), is_visible);
        }
        workgroupBarrier();

        let decay = exp(before - highest);
        total *= decay;
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            sums[lane] *= decay[lane];
        }
        let count = select(0u, min(TILE_KEYS, scanned.y - tile), shift < SHIFTS);
        for (var first = shift; first < count; first += 8u * SHIFTS) {
            for (var own = 0u; own < 8u; own++) { // unrolled
                let key = min(first + own * SHIFTS, count - 1u);
                let value = load_value(values + (tile + key) * params.value_stride + quad * 4u);
                let share = select(vec4(0.0), weights[key], first + own * SHIFTS < count);
                total += share;
                for (var lane = 0u; lane < 4u; lane++) { // unrolled
                    sums[lane] = fma(vec4(share[lane]), value, sums[lane]);
                }
            }
        }
    }

    // So far a thread has the sums and the totals of its own shift. They are joined for two queries at a time.
    if quad == 0u && shift < SHIFTS {
        summaries[shift] = total;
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
    if shift < min(4u, sharers - first_sharer) {
        let start = result_start(own_query, part);
        store_weighted_mean(start + quad * 4u, own_sum, own_total);
        if quad == 0u {
            store_log_total(start, highest[shift], own_total);
        }
    }
}

// A thread takes every fourth quad of two keys.
fn score_quarters(thread: u32, keys: u32, tile: u32, last_key: u32) {
    let own_keys = thread / 4u + vec2(0u, SLOTS);
    let starts = keys + min(tile + own_keys, vec2(last_key)) * params.key_stride;
    var scores = mat2x4<f32>();
    for (var own = 0u; own < QUARTER_QUADS; own++) { // unrolled
        let quad = own * 4u + thread % 4u;
        if HEAD_QUADS % 4u == 0u || quad < HEAD_QUADS {
            let four_queries = mat4x4(queries[quad][0], queries[quad][1], queries[quad][2], queries[quad][3]);
            scores[0] += load_key(starts.x + quad * 4u) * four_queries;
            scores[1] += load_key(starts.y + quad * 4u) * four_queries;
        }
    }
    partials[thread % 4u][own_keys.x] = scores[0];
    partials[thread % 4u][own_keys.y] = scores[1];
}

fn highest_in_tile(thread: u32) -> vec4<f32> {
    workgroupBarrier();
    if thread < 16u {
        var highest = vec4(LOWEST);
        for (var at = 0u; at < 8u; at++) { // unrolled
            highest = max(highest, weights[at * 16u + thread]);
        }
        summaries[thread] = highest;
    }
    workgroupBarrier();
    var highest = vec4(LOWEST);
    for (var at = 0u; at < 16u; at++) { // unrolled
        highest = max(highest, summaries[at]);
    }
    return highest;
}
