// The backward pass of flash attention, for hardware GPUs. It runs four times, and stores no score:
//
// PASS 0 gives each query the log of its softmax's denominator.
// PASS 1, 2 and 3 give the gradients of the queries, keys and values. Together they would not fit in registers.
//
// A query's row is [scaled query | gradient of its result | that log, the result times its gradient, 0, 0],
// or in pass 0 the first part alone. A key's row is [key | value]. So the passes are alike: a workgroup
// *owns* 32 rows of one kind, and walks over the *others* in tiles of 32. Its threads are 8 x 8, as in
// attention_tiles.wgsl, and vectors have one component for each of a thread's four own rows.

const TILE = 32u;
const HEAD_SIZE = HEAD_QUADS * 4u;
const OWNS_KEYS = PASS >= 2u;
const QUERY_WIDTH = select(2u * HEAD_SIZE + 4u, HEAD_SIZE, PASS == 0u);

// Indexed [other][row of threads]: how much of the other row goes into each own one. That is the
// gradient of their score, or for the values its weight.
var<workgroup> shares: array<array<vec4<f32>, 8>, TILE>;
var<workgroup> owned: array<vec4<u32>, 8>;

fn row_count(is_key: bool) -> u32 {
    return select(params.queries, params.keys, is_key);
}

// A row past the end repeats the last.
fn load_row(is_key: bool, head: u32, row: u32, at: u32) -> vec4<f32> {
    let index = head * row_count(is_key) + min(row, row_count(is_key) - 1u);
    if is_key {
        return load_keys(params.keys_start + index * 2u * HEAD_SIZE + at);
    }
    return load_queries(params.queries_start + index * QUERY_WIDTH + at);
}

// The queries that share a key head are numbered by head, then by token.
fn sees(query: vec4<u32>, key: vec4<u32>) -> vec4<bool> {
    let end = min(params.position + query % params.tokens + 1u, vec4(params.keys));
    return (query < vec4(params.queries)) & (key < end) & (key + params.window >= end);
}

// Whether a tile of keys comes after all that a tile of queries sees.
fn is_ahead(first_query: u32, first_key: u32) -> bool {
    return first_key > params.position + first_query % params.tokens + TILE - 1u;
}

// The products of one part of four own rows with that of four others, indexed [other][own].
fn products(head: u32, own: vec4<u32>, others: vec4<u32>, part: u32) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    // With a constant bound, drivers unroll all of this and run out of registers.
    for (var at = part * HEAD_SIZE; at < (part + 1u) * params.head_size; at += 4u) {
        var rows = mat4x4<f32>();
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            rows[lane] = load_row(OWNS_KEYS, head, own[lane], at);
        }
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            sums[lane] += load_row(!OWNS_KEYS, head, others[lane], at) * rows;
        }
    }
    return sums;
}

// One of the two numbers at the end of each of four queries' rows.
fn notes(head: u32, queries: vec4<u32>, which: u32) -> vec4<f32> {
    var found = vec4<f32>();
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        found[lane] = load_row(false, head, queries[lane], 2u * HEAD_SIZE)[which];
    }
    return found;
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tiles = ceil_div(row_count(OWNS_KEYS), TILE);
    let first_own = group_index(group) % tiles * TILE;
    let head = group_index(group) / tiles;
    if head >= params.heads {
        return;
    }
    let row = thread / 8u;
    let column = thread % 8u;
    if column == 0u {
        owned[row] = first_own + row * 4u + vec4(0u, 1u, 2u, 3u);
    }
    workgroupBarrier();

    var highest = vec4(LOWEST);
    var total = vec4(0.0);
    // Indexed [own quad][own row].
    var sums = array<mat4x4<f32>, OWN_QUADS>();
    for (var tile = 0u; tile < row_count(!OWNS_KEYS); tile += TILE) {
        if is_ahead(select(first_own, tile, OWNS_KEYS), select(tile, first_own, OWNS_KEYS)) {
            continue;
        }
        // Read afresh, since all that follows from it would otherwise be held in registers.
        let own = owned[row];
        let others = tile + column + vec4(0u, 8u, 16u, 24u);
        let scores = products(head, own, others, 0u);
        if PASS == 0u {
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                let is_seen = sees(own, vec4(others[lane]));
                let before = highest;
                highest = max(highest, select(highest, scores[lane], is_seen));
                total = total * exp(before - highest) + select(vec4(0.0), exp(scores[lane] - highest), is_seen);
            }
            continue;
        }

        workgroupBarrier();
        for (var lane = 0u; lane < 4u; lane++) { // unrolled
            let query = select(own, vec4(others[lane]), OWNS_KEYS);
            let is_seen = sees(query, select(vec4(others[lane]), own, OWNS_KEYS));
            shares[column + lane * 8u][row] = select(vec4(0.0), exp(scores[lane] - notes(head, query, 0u)), is_seen);
        }
        if PASS != 3u {
            let pulls = products(head, own, others, 1u);
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                shares[column + lane * 8u][row] *= pulls[lane] - notes(head, select(own, vec4(others[lane]), OWNS_KEYS), 1u);
            }
        }
        workgroupBarrier();
        for (var other = 0u; other < min(TILE, row_count(!OWNS_KEYS) - tile); other++) {
            let share = shares[other][row];
            for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
                let at = select(0u, HEAD_SIZE, PASS == 3u) + min(column + quad * 8u, HEAD_QUADS - 1u) * 4u;
                let four = load_row(!OWNS_KEYS, head, tile + other, at);
                for (var lane = 0u; lane < 4u; lane++) { // unrolled
                    sums[quad][lane] = fma(vec4(share[lane]), four, sums[quad][lane]);
                }
            }
        }
    }

    let own = owned[row];
    let first_result = head * row_count(OWNS_KEYS) + own;
    if PASS == 0u {
        shares[column][row] = highest;
        shares[8u + column][row] = total;
        workgroupBarrier();
        if column < 4u && own[column] < params.queries {
            var top = LOWEST;
            var sum = 0.0;
            for (var other = 0u; other < 8u; other++) {
                top = max(top, shares[other][row][column]);
            }
            for (var other = 0u; other < 8u; other++) {
                sum += shares[8u + other][row][column] * exp(shares[other][row][column] - top);
            }
            store(first_result[column], top + log(sum));
        }
        return;
    }
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
            if own[lane] < row_count(OWNS_KEYS) && column + quad * 8u < HEAD_QUADS {
                store_quad(first_result[lane] * HEAD_SIZE + (column + quad * 8u) * 4u, sums[quad][lane]);
            }
        }
    }
}

fn store_quad(at: u32, values: vec4<f32>) {
    for (var component = 0u; component < 4u; component++) {
        store(at + component, values[component]);
    }
}
