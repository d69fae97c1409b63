// Attention for hardware GPUs. A workgroup owns four queries that share a key head, and one part
// of the keys. Scores, weights and totals are vectors with one component for each query.
//
// It walks the keys in tiles of 64 with a running softmax. First each thread scores one key. Then
// the threads regroup into SHIFTS shifts, each as wide as a head, and add up the values.
//
// Parts: attention

const TILE_KEYS = 64u;
const SHIFTS = TILE_KEYS / HEAD_QUADS;

// Indexed [quad of the head][query].
var<workgroup> queries: array<mat4x4<f32>, HEAD_QUADS>;
var<workgroup> scores: array<vec4<f32>, TILE_KEYS>;
var<workgroup> weights: array<vec4<f32>, TILE_KEYS>;
var<workgroup> shift_sums: array<mat4x4<f32>, TILE_KEYS>;

@compute @workgroup_size(TILE_KEYS)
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

    var first_visible = vec4<u32>();
    var end_visible = vec4<u32>();
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        let sharer = min(first_sharer + lane, sharers - 1u);
        let visible = visible_keys(sharer / params.heads_per_key, part);
        first_visible[lane] = visible.x;
        end_visible[lane] = visible.y;
        if shift == 0u {
            queries[quad][lane] = scaled_query(query_index(key_head, sharer), quad);
        }
    }
    workgroupBarrier();

    var sums = mat4x4<f32>();
    var highest = vec4(LOWEST);
    var total = vec4(0.0);
    for (var tile = scanned.x; tile < scanned.y; tile += TILE_KEYS) {
        let key = tile + thread;
        let key_start = keys + min(key, scanned.y - 1u) * params.key_stride;
        var score = vec4(0.0);
        for (var at = 0u; at < HEAD_QUADS; at++) { // unrolled
            score += load_key(key_start + at * 4u) * queries[at];
        }
        let is_visible = (vec4(key) >= first_visible) & (vec4(key) < end_visible);
        score = select(vec4(LOWEST), score, is_visible);
        scores[thread] = score;
        workgroupBarrier();

        let before = highest;
        for (var other = 0u; other < TILE_KEYS; other++) {
            highest = max(highest, scores[other]);
        }
        let decay = exp(before - highest);
        let weight = select(vec4(0.0), exp(score - highest), is_visible);
        total = total * decay + weight;
        weights[thread] = weight;
        workgroupBarrier();

        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            sums[lane] *= decay[lane];
        }
        let count = select(0u, min(TILE_KEYS, scanned.y - tile), shift < SHIFTS);
        for (var other = shift; other < count; other += SHIFTS) {
            let value = load_value(values + (tile + other) * params.value_stride + quad * 4u);
            let share = weights[other];
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                sums[lane] = fma(vec4(share[lane]), value, sums[lane]);
            }
        }
    }

    // So far a thread has the total of its own keys, and the sums of its own shift.
    scores[thread] = total;
    shift_sums[thread] = sums;
    workgroupBarrier();
    if shift != 0u {
        return;
    }
    total = vec4(0.0);
    for (var other = 0u; other < TILE_KEYS; other++) {
        total += scores[other];
    }
    for (var lane = 0u; lane < min(4u, sharers - first_sharer); lane++) {
        var sum = vec4(0.0);
        for (var other = 0u; other < SHIFTS; other++) {
            sum += shift_sums[other * HEAD_QUADS + quad][lane];
        }
        let start = result_start(query_index(key_head, first_sharer + lane), part);
        store_weighted_mean(start + quad * 4u, sum, total[lane]);
        if quad == 0u {
            store_log_total(start, highest[lane], total[lane]);
        }
    }
}
