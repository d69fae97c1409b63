// The gradient of attention, for hardware GPUs. A workgroup owns 32 rows, and takes the others in tiles of 32. Its
// threads are 8 x 8, as in attention_tiles.wgsl, and vectors have one component for each of a thread's four own rows.
//
// Parts: attention_backward

const TILE = 32u;

// Indexed [other][row of threads].
var<workgroup> shares: array<array<vec4<f32>, 8>, TILE>;
// The own ones, or those of the tile.
var<workgroup> queries: array<Query, TILE>;
var<workgroup> owned: array<vec4<u32>, 8>;

// A row past the end repeats the last.
fn load_row(is_key: bool, head: u32, row: u32, at: u32) -> vec4<f32> {
    let address = row_start(is_key, head, min(row, row_count(is_key) - 1u)) + at;
    if is_key {
        return load_keys(address);
    }
    return load_queries(address);
}

// The products of one half of four own rows with that of four others, indexed [other][own].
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
    if !OWNS_KEYS && thread < TILE {
        queries[thread] = query_of(head, first_own + thread);
    }
    workgroupBarrier();

    var running = mat4x2(vec2(LOWEST, 0.0), vec2(LOWEST, 0.0), vec2(LOWEST, 0.0), vec2(LOWEST, 0.0));
    // Indexed [own quad][own row].
    var sums = array<mat4x4<f32>, OWN_QUADS>();
    for (var tile = 0u; tile < row_count(!OWNS_KEYS); tile += TILE) {
        if are_apart(vec2(first_own, tile), vec2(TILE)) {
            continue;
        }
        if OWNS_KEYS && thread < TILE {
            queries[thread] = query_of(head, tile + thread);
        }
        // Read afresh, since all that follows from it would otherwise be held in registers.
        let own = owned[row];
        let others = tile + column + vec4(0u, 8u, 16u, 24u);
        let scores = products(head, own, others, 0u);
        var pulls = mat4x4<f32>();
        if PASS == 1u || PASS == 2u {
            pulls = products(head, own, others, 1u);
        }
        workgroupBarrier();
        for (var other = 0u; other < 4u; other++) { // unrolled
            var four = vec4(0.0);
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                let query = queries[select(own[lane], others[other], OWNS_KEYS) % TILE];
                let key = select(others[other], own[lane], OWNS_KEYS);
                running[lane] = counted(running[lane], vec2(score_of(query, key, scores[other][lane]), 1.0));
                four[lane] = share_of(query, key, scores[other][lane], pulls[other][lane]);
            }
            if PASS != 0u {
                shares[column + other * 8u][row] = four;
            }
        }
        workgroupBarrier();
        for (var other = 0u; other < select(min(TILE, row_count(!OWNS_KEYS) - tile), 0u, PASS == 0u); other++) {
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
        shares[column][row] = transpose(running)[0];
        shares[8u + column][row] = transpose(running)[1];
        workgroupBarrier();
        if column < 4u && own[column] < params.queries {
            var joined = vec2(LOWEST, 0.0);
            for (var other = 0u; other < 8u; other++) {
                joined = counted(joined, vec2(shares[other][row][column], shares[8u + other][row][column]));
            }
            store_quad(first_result[column] * 2u, 2u, joined.xyxy);
        }
        return;
    }
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
            if own[lane] < row_count(OWNS_KEYS) && column + quad * 8u < HEAD_QUADS {
                store_quad(first_result[lane] * HEAD_SIZE + (column + quad * 8u) * 4u, 4u, sums[quad][lane]);
            }
        }
    }
}
