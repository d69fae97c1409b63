// Flash attention on the matrix units, in fragments of SIDE x SIDE. The queries come from narrow.wgsl. If
// IS_SCALED, the keys and the values each get one power of two as they are fetched.
//
// A workgroup owns QUERIES queries that share a key head, and walks one part of the keys in tiles. Each subgroup
// multiplies for SIDE of the queries; as in matmul_cooperative.wgsl, narrower ones repeat the work of others.
// WGSL cannot reach into a fragment, so the scores pass through memory, where TEAM threads share each query's.
//
// For the same reason it is slow to rescale the sums. So weights are relative to a *shift*, which is not
// raised to each new highest score, but only when some weight would grow too large for f16.
//
// Parts: powers, attention

const QUERIES = SUBGROUPS * SIDE;
const TEAM = WORKGROUP_SIZE / QUERIES;
const KEYS = KEY_FRAGMENTS * SIDE;
const SIDE_QUADS = SIDE / 4u;
// In quads. The padding spreads rows over the banks, and keeps them aligned to 16 bytes.
const PITCH = HEAD_QUADS + 2u;
const SCORE_PITCH = KEYS / 4u + 1u;
const WEIGHT_PITCH = KEYS / 4u + 2u;
const FIRST_VALUE = KEYS * PITCH;
const VALUES_END = FIRST_VALUE + HEAD_SIZE * WEIGHT_PITCH;
const FIRST_QUERY = select(VALUES_END, 0u, HOLDS_QUERIES == 1u);
const MAX_LOG_WEIGHT = 12.0;
const LOG2_E = 1.442695041;

// parts/cells_quads.wgsl declares the next three arrays, and a quad is CELLS of their elements.
//
// A row for each key, and then the values with a row for each element of a head. So both lie along the dimension
// that is summed, which AMD's units load in whole words. The queries follow, or if the subgroups hold them in
// registers, only pass through at the start.
const tiles_QUADS = max(VALUES_END, FIRST_QUERY + QUERIES * PITCH);
// A row for each query. Its sums pass through here too, a fragment at a time.
const scores_QUADS = QUERIES * SCORE_PITCH;
const weights_QUADS = QUERIES * WEIGHT_PITCH;
var<workgroup> partials: array<vec2<f32>, WORKGROUP_SIZE>;
// The number of the last tile in which a weight was too large, four times over; see parts/cells_quads.wgsl.
var<workgroup> outgrown: vec4<u32>;

// A thread's quads of the next keys and values, as they were loaded.
var<private> fetched_keys: array<StoredQuad, KEY_FETCHES>;
var<private> fetched_values: array<array<StoredQuad, 4>, VALUE_FETCHES>;
var<private> extras: Extras;
var<private> own_scores: array<vec4<f32>, OWN_QUADS>;
// These are for the keys and for the values.
var<private> powers: vec2<i32>;
var<private> largest: vec2<f32>;

// The key and the quad of its head. Threads past the end repeat the work of others.
fn key_place(thread: u32, own: u32) -> vec2<u32> {
    let at = (thread % WORKGROUP_SIZE + own * WORKGROUP_SIZE) % (KEYS * HEAD_QUADS);
    return vec2(at / HEAD_QUADS, at % HEAD_QUADS);
}

// The same for the first of four values, which are turned together.
fn value_place(thread: u32, own: u32) -> vec2<u32> {
    let at = (thread % WORKGROUP_SIZE + own * WORKGROUP_SIZE) % (KEYS / 4u * HEAD_QUADS);
    return vec2(at % (KEYS / 4u) * 4u, at / (KEYS / 4u));
}

fn fetch_keys(thread: u32, start: u32, tile: u32, last_key: u32) {
    for (var own = 0u; own < KEY_FETCHES; own++) { // unrolled
        let place = key_place(thread, own);
        fetched_keys[own] = fetch_key(start + slot_of(min(tile + place.x, last_key)) * params.key_stride + place.y * 4u);
    }
}

fn fetch_values(thread: u32, start: u32, tile: u32, last_key: u32) {
    for (var own = 0u; own < VALUE_FETCHES; own++) { // unrolled
        let place = value_place(thread, own);
        for (var next = 0u; next < 4u; next++) { // unrolled
            let key = min(tile + place.x + next, last_key);
            fetched_values[own][next] = fetch_value(start + slot_of(key) * params.value_stride + place.y * 4u);
        }
    }
}

// `which` is 0 for a key, and 1 for a value.
fn in_range(quad: StoredQuad, which: u32) -> vec4<f16> {
    let values = decode_stored(quad);
    // An infinity would scale all else to zero, also for the queries from which it is hidden.
    let own = largest_of(abs(values));
    largest[which] = max(largest[which], select(0.0, own, bitcast<u32>(own) < 0x7f800000u));
    return as_factors(quad, values * two_to_the(powers[which]));
}

fn keep_keys(thread: u32) {
    for (var own = 0u; own < KEY_FETCHES; own++) { // unrolled
        let place = key_place(thread, own);
        tiles_put(place.x * PITCH + place.y, in_range(fetched_keys[own], 0u));
    }
}

fn keep_values(thread: u32) {
    for (var own = 0u; own < VALUE_FETCHES; own++) { // unrolled
        let place = value_place(thread, own);
        let four = fetched_values[own];
        let rows = array(in_range(four[0], 1u), in_range(four[1], 1u), in_range(four[2], 1u), in_range(four[3], 1u));
        for (var element = 0u; element < 4u; element++) { // unrolled
            let column = vec4(rows[0][element], rows[1][element], rows[2][element], rows[3][element]);
            tiles_put(FIRST_VALUE + (place.y * 4u + element) * WEIGHT_PITCH + place.x / 4u, column);
        }
    }
}

fn query_fragment(first_row: u32, d: u32) -> Left {
    return coopLoadT<Left>(&tiles[(FIRST_QUERY + first_row * PITCH + d * SIDE_QUADS) * CELLS], PITCH * CELLS);
}

// Writes the weights of a thread's scores, and returns their total. A score of LOWEST is that of a hidden key.
fn weigh(row: u32, member: u32, tile: u32, shift: f32, slope: f32) -> f32 {
    var total = vec4(0.0);
    for (var own = 0u; own < OWN_QUADS; own++) { // unrolled
        let weight = select(exp2((own_scores[own] - shift) * slope), vec4(0.0), own_scores[own] == vec4(LOWEST));
        let key = tile + (member * OWN_QUADS + own) * 4u;
        let shares = vec4(kept(extras, key), kept(extras, key + 1u), kept(extras, key + 2u), kept(extras, key + 3u));
        weights_put(row * WEIGHT_PITCH + member * OWN_QUADS + own, vec4<f16>(weight * shares));
        total += weight;
    }
    return dot(total, vec4(1.0));
}

// The sum of a team's first components, and the largest of its second.
fn over_team(thread: u32, value: vec2<f32>) -> vec2<f32> {
    workgroupBarrier();
    partials[thread] = value;
    workgroupBarrier();
    var joined = vec2(0.0, LOWEST);
    for (var other = thread % QUERIES; other < WORKGROUP_SIZE; other += QUERIES) {
        joined = vec2(joined.x + partials[other].x, max(joined.y, partials[other].y));
    }
    return joined;
}

// Sets the powers by what was seen, and says whether either has changed.
fn revise_powers(thread: u32) -> bool {
    workgroupBarrier();
    partials[thread] = largest;
    workgroupBarrier();
    for (var other = 0u; other < WORKGROUP_SIZE; other++) {
        largest = max(largest, partials[other]);
    }
    powers = vec2(power_after_trying(largest.x), power_after_trying(largest.y));
    return any(powers != vec2(USUAL_POWER));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let sharers = params.tokens * params.heads_per_key;
    let query_tiles = ceil_div(sharers, QUERIES);
    let key_heads = params.batches * params.key_heads;
    let key_head = group_index(group) % key_heads;
    let part = group_index(group) / key_heads % params.parts;
    let query_tile = group_index(group) / key_heads / params.parts;
    if query_tile >= query_tiles {
        return;
    }
    // Later queries see more keys, so they start first.
    let first_sharer = (query_tiles - 1u - query_tile) * QUERIES;
    let position = enter(key_head);
    let scanned = keys_of_tile(position, first_sharer, QUERIES, part);
    let keys = key_address(key_head);
    let values = value_address(key_head);
    let first_row = subgroup % SUBGROUPS * SIDE;
    let own_sums = first_row * SCORE_PITCH * CELLS;
    let row = thread % QUERIES;
    let member = thread / QUERIES;
    let sharer = min(first_sharer + row, sharers - 1u);
    let query = query_index(key_head, sharer);
    let visible = visible_keys(position, sharer / params.heads_per_key, part);
    let visible_count = max(visible.x, visible.y) - visible.x;
    let scale = bitcast<f32>(params.scale);
    let own_power = query_power(query * HEAD_SIZE);
    extras = extras_of(query);

    for (var own = 0u; own < QUERY_FETCHES; own++) { // unrolled
        let at = (thread + own * WORKGROUP_SIZE) % (QUERIES * HEAD_QUADS);
        let index = query_index(key_head, min(first_sharer + at / HEAD_QUADS, sharers - 1u));
        let quad = load_query(index * HEAD_SIZE + at % HEAD_QUADS * 4u, 4u);
        tiles_put(FIRST_QUERY + at / HEAD_QUADS * PITCH + at % HEAD_QUADS, vec4<f16>(select(quad, -quad, scale < 0.0)));
    }
    workgroupBarrier();
    var queries: array<Left, HEAD_FRAGMENTS>;
    for (var d = 0u; d < HEAD_FRAGMENTS; d++) { // unrolled
        queries[d] = query_fragment(first_row, d);
    }
    workgroupBarrier();
    if thread == 0u {
        outgrown = vec4(0u);
    }

    var sums: array<Sums, HEAD_FRAGMENTS>;
    // Scores stay as the matrix units give them until the shift is taken off, which is exact however large they are.
    // Only if IS_ADJUSTED must they be scaled first.
    var slope = 0.0;
    var shift = LOWEST;
    var total = 0.0;
    var tile_number = 0u;
    powers = vec2(USUAL_POWER * i32(IS_SCALED));
    for (var attempt = 0u; attempt <= IS_SCALED; attempt++) {
        for (var d = 0u; d < HEAD_FRAGMENTS; d++) { // unrolled
            sums[d] = Sums();
        }
        let own_scale = unscaled(abs(scale), own_power + powers.x);
        slope = select(own_scale, 1.0, IS_ADJUSTED == 1u) * LOG2_E;
        shift = LOWEST;
        total = 0.0;
        if scanned.x >= scanned.y {
            break;
        }
        let last_key = scanned.y - 1u;
        fetch_keys(thread, keys, scanned.x, last_key);
        fetch_values(thread, values, scanned.x, last_key);
        keep_keys(thread);
        fetch_keys(thread, keys, scanned.x + KEYS, last_key);
        workgroupBarrier();
        for (var tile = scanned.x; tile < scanned.y; tile += KEYS) {
            tile_number++;
            for (var across = 0u; across < KEY_FRAGMENTS; across++) {
                var score = Sums();
                for (var d = 0u; d < HEAD_FRAGMENTS; d++) { // unrolled
                    if HOLDS_QUERIES == 0u {
                        queries[d] = query_fragment(first_row, d);
                    }
                    score = coopMultiplyAdd(queries[d], coopLoad<Right>(&tiles[(across * SIDE * PITCH + d * SIDE_QUADS) * CELLS], PITCH * CELLS), score);
                }
                let to = own_sums + across * SIDE_QUADS * CELLS;
                coopStoreT(score, &scores[to], SCORE_PITCH * CELLS);
            }
            workgroupBarrier();

            // These values and the next keys take the place of those that are done with.
            keep_values(thread);
            keep_keys(thread);
            fetch_values(thread, values, tile + KEYS, last_key);
            fetch_keys(thread, keys, tile + 2u * KEYS, last_key);
            var highest = LOWEST;
            for (var own = 0u; own < OWN_QUADS; own++) { // unrolled
                let quad = member * OWN_QUADS + own;
                var is_visible = tile + quad * 4u - visible.x + vec4(0u, 1u, 2u, 3u) < vec4(visible_count);
                var four = scores_get(row * SCORE_PITCH + quad) * select(1.0, own_scale, IS_ADJUSTED == 1u);
                for (var lane = 0u; lane < 4u; lane++) { // unrolled
                    is_visible[lane] &= !is_masked(extras, tile + quad * 4u + lane);
                    four[lane] = adjusted(extras, tile + quad * 4u + lane, four[lane]);
                }
                own_scores[own] = select(vec4(LOWEST), four, is_visible);
                highest = max(highest, largest_of(own_scores[own]));
            }
            if highest > shift && (shift == LOWEST || (highest - shift) * slope > MAX_LOG_WEIGHT) {
                outgrown = vec4(tile_number);
            }
            var added = weigh(row, member, tile, shift, slope);
            workgroupBarrier();

            if outgrown.x == tile_number {
                let raised = max(shift, over_team(thread, vec2(0.0, highest)).y);
                let decay = exp2((shift - raised) * slope);
                shift = raised;
                total *= decay;
                added = weigh(row, member, tile, shift, slope);
                if tile > scanned.x {
                    for (var d = 0u; d < HEAD_FRAGMENTS; d++) { // unrolled
                        coopStoreT(sums[d], &scores[own_sums], SCORE_PITCH * CELLS);
                        workgroupBarrier();
                        for (var quad = member; quad < SIDE_QUADS; quad += TEAM) {
                            scores_put(row * SCORE_PITCH + quad, scores_get(row * SCORE_PITCH + quad) * decay);
                        }
                        workgroupBarrier();
                        sums[d] = coopLoadT<Sums>(&scores[own_sums], SCORE_PITCH * CELLS);
                        workgroupBarrier();
                    }
                }
                workgroupBarrier();
            }
            total += added;
            for (var down = 0u; down < KEY_FRAGMENTS; down++) {
                let weight = coopLoadT<Left>(&weights[(first_row * WEIGHT_PITCH + down * SIDE_QUADS) * CELLS], WEIGHT_PITCH * CELLS);
                for (var d = 0u; d < HEAD_FRAGMENTS; d++) { // unrolled
                    sums[d] = coopMultiplyAdd(weight, coopLoad<Right>(&tiles[(FIRST_VALUE + d * SIDE * WEIGHT_PITCH + down * SIDE_QUADS) * CELLS], WEIGHT_PITCH * CELLS), sums[d]);
                }
            }
        }
        if attempt == IS_SCALED || !revise_powers(thread) {
            break;
        }
    }

    let top = select(shift * select(slope / LOG2_E, 1.0, IS_ADJUSTED == 1u), LOWEST, shift == LOWEST);
    let ending = finished(query, part, top, over_team(thread, vec2(total, 0.0)).x);
    let start = result_start(query, part);
    let is_own = first_sharer + row < sharers;
    for (var at = 0u; at < HEAD_FRAGMENTS; at++) {
        for (var which = 0u; which < HEAD_FRAGMENTS; which++) { // unrolled
            if at == which {
                coopStoreT(sums[which], &scores[own_sums], SCORE_PITCH * CELLS);
            }
        }
        workgroupBarrier();
        for (var quad = member; quad < select(0u, SIDE_QUADS, is_own); quad += TEAM) {
            let mean = scores_get(row * SCORE_PITCH + quad) * ending.z / max(ending.y, 1.0);
            store_quad(start + at * SIDE + quad * 4u, 4u, mean * two_to_the(-powers.y));
        }
        workgroupBarrier();
    }
    if is_own && member == 0u {
        store_notes(start, ending);
    }
}
