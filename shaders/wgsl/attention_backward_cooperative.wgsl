// The gradient of attention on the matrix units, in fragments of SIDE x SIDE. The rows are f16 of at most 2^12, and are padded
// to whole tiles, so fragments are loaded straight from them. The half that is added up comes once more as `columns`,
// with a row for each element of a head, so that it too lies along the dimension that is summed.
//
// A workgroup owns ROWS rows, and each subgroup OWN_FRAGMENTS fragments of them; as in matmul_cooperative.wgsl, narrower
// ones repeat the work of others. WGSL cannot reach into a fragment, so the products pass through memory to become shares.
//
// Parts: attention_backward

const ROWS = SUBGROUPS * OWN_FRAGMENTS * SIDE;
const TILE = 32u;
const TILE_QUADS = TILE / 4u;
const SIDE_QUADS = SIDE / 4u;
// In quads. The padding spreads rows over the banks, and keeps them aligned to 16 bytes.
const PITCH = TILE_QUADS + 1u;
const SHARE_PITCH = TILE_QUADS + 2u;
const HAS_PULLS = PASS == 1u || PASS == 2u;
// A weight is at most 1, and a pull differs from the mean by at most HEAD_SIZE * 2^25. This puts either at 2^15.
const SHARE_SCALE = select(1.0 / f32(1024u * HEAD_SIZE), 32768.0, PASS == 3u);

// parts/cells_quads.wgsl declares these arrays, each with a row for each own one. The sums pass through `scores` at the
// end, and in pass 0 each quad of `pulls` keeps a highest score and a total.
const scores_QUADS = ROWS * PITCH;
const pulls_QUADS = ROWS * PITCH;
const shares_QUADS = ROWS * SHARE_PITCH;
// The own ones, or those of the tile.
var<workgroup> queries: array<Query, select(ROWS, TILE, OWNS_KEYS)>;

// Multiplies one half of the subgroup's rows by that of a tile, into the scores or the pulls.
fn multiply(own_start: u32, others_start: u32, first_row: u32, part: u32) {
    var products: array<Sums, PRODUCT_FRAGMENTS>;
    for (var at = 0u; at < PRODUCT_FRAGMENTS; at++) { // unrolled
        products[at] = Sums();
    }
    for (var d = part * HEAD_SIZE; d < (part + 1u) * params.head_size; d += SIDE) {
        var left: array<Left, OWN_FRAGMENTS>;
        for (var down = 0u; down < OWN_FRAGMENTS; down++) { // unrolled
            left[down] = own_fragment(own_start + down * SIDE * 2u * HEAD_SIZE + d, 2u * HEAD_SIZE);
        }
        for (var across = 0u; across < TILE_FRAGMENTS; across++) { // unrolled
            let right = other_fragment(others_start + across * SIDE * 2u * HEAD_SIZE + d, 2u * HEAD_SIZE);
            for (var down = 0u; down < OWN_FRAGMENTS; down++) { // unrolled
                products[down * TILE_FRAGMENTS + across] = coopMultiplyAdd(left[down], right, products[down * TILE_FRAGMENTS + across]);
            }
        }
    }
    for (var at = 0u; at < PRODUCT_FRAGMENTS; at++) { // unrolled
        let to = ((first_row + at / TILE_FRAGMENTS * SIDE) * PITCH + at % TILE_FRAGMENTS * SIDE_QUADS) * CELLS;
        if part == 0u {
            coopStoreT(products[at], &scores[to], PITCH * CELLS);
        } else {
            coopStoreT(products[at], &pulls[to], PITCH * CELLS);
        }
    }
}

// Turns the products of one own row with four others into shares.
fn weigh(first_own: u32, tile: u32, row: u32, quad: u32) {
    let products = scores_get(row * PITCH + quad);
    let four_pulls = pulls_get(row * PITCH + quad);
    var running = four_pulls.xy;
    var four = vec4(0.0);
    for (var lane = 0u; lane < 4u; lane++) { // unrolled
        let query = queries[select(row, quad * 4u + lane, OWNS_KEYS)];
        let key = select(tile + quad * 4u + lane, first_own + row, OWNS_KEYS);
        running = counted(running, vec2(score_of(query, key, products[lane]), 1.0));
        four[lane] = share_of(query, key, products[lane], four_pulls[lane]);
    }
    if PASS == 0u {
        pulls_put(row * PITCH + quad, running.xyxy);
    } else {
        shares_put(row * SHARE_PITCH + quad, vec4<f16>(four * SHARE_SCALE));
    }
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let tiles = ceil_div(row_count(OWNS_KEYS), ROWS);
    let head = group_index(group) % params.heads;
    let own_tile = group_index(group) / params.heads;
    if own_tile >= tiles {
        return;
    }
    // Early keys and late queries have the most work, so they start first.
    let first_own = select(tiles - 1u - own_tile, own_tile, OWNS_KEYS) * ROWS;
    let first_row = subgroup % SUBGROUPS * OWN_FRAGMENTS * SIDE;
    let own_start = row_start(OWNS_KEYS, head, first_own + first_row);
    let other_rows = select(params.key_rows, params.query_rows, OWNS_KEYS);
    for (var row = thread; row < select(ROWS, 0u, OWNS_KEYS); row += WORKGROUP_SIZE) {
        queries[row] = query_of(head, first_own + row);
    }
    for (var at = thread; at < select(0u, pulls_QUADS, PASS == 0u); at += WORKGROUP_SIZE) {
        pulls_put(at, vec4(LOWEST, 0.0, 0.0, 0.0));
    }

    var sums: array<Sums, SUM_FRAGMENTS>;
    for (var at = 0u; at < SUM_FRAGMENTS; at++) { // unrolled
        sums[at] = Sums();
    }
    for (var tile = 0u; tile < row_count(!OWNS_KEYS); tile += TILE) {
        if are_apart(vec2(first_own, tile), vec2(ROWS, TILE)) {
            continue;
        }
        for (var other = thread; other < select(0u, TILE, OWNS_KEYS); other += WORKGROUP_SIZE) {
            queries[other] = query_of(head, tile + other);
        }
        multiply(own_start, row_start(!OWNS_KEYS, head, tile), first_row, 0u);
        if HAS_PULLS {
            multiply(own_start, row_start(!OWNS_KEYS, head, tile), first_row, 1u);
        }
        workgroupBarrier();
        for (var at = thread; at < ROWS * TILE_QUADS; at += WORKGROUP_SIZE) {
            weigh(first_own, tile, at / TILE_QUADS, at % TILE_QUADS);
        }
        workgroupBarrier();
        for (var first = 0u; first < select(TILE, 0u, PASS == 0u); first += SIDE) {
            var left: array<Left, OWN_FRAGMENTS>;
            for (var down = 0u; down < OWN_FRAGMENTS; down++) { // unrolled
                let at = ((first_row + down * SIDE) * SHARE_PITCH + first / 4u) * CELLS;
                left[down] = coopLoadT<Left>(&shares[at], SHARE_PITCH * CELLS);
            }
            for (var d = 0u; d < HEAD_FRAGMENTS; d++) { // unrolled
                let right = column_fragment(params.columns_start + (head * HEAD_SIZE + d * SIDE) * other_rows + tile + first, other_rows);
                for (var down = 0u; down < OWN_FRAGMENTS; down++) { // unrolled
                    sums[down * HEAD_FRAGMENTS + d] = coopMultiplyAdd(left[down], right, sums[down * HEAD_FRAGMENTS + d]);
                }
            }
        }
    }

    let own_rows = min(ROWS, row_count(OWNS_KEYS) - first_own);
    let first_result = head * row_count(OWNS_KEYS) + first_own;
    if PASS == 0u {
        workgroupBarrier();
        for (var row = thread; row < own_rows; row += WORKGROUP_SIZE) {
            var joined = vec2(LOWEST, 0.0);
            for (var quad = 0u; quad < TILE_QUADS; quad++) {
                joined = counted(joined, pulls_get(row * PITCH + quad).xy);
            }
            store_quad((first_result + row) * 2u, 2u, joined.xyxy);
        }
        return;
    }
    // With a loop, the epilogue is compiled once.
    for (var d = 0u; d < HEAD_FRAGMENTS; d++) {
        for (var at = 0u; at < SUM_FRAGMENTS; at++) { // unrolled
            let to = (first_row + at / HEAD_FRAGMENTS * SIDE) * PITCH * CELLS;
            if d == at % HEAD_FRAGMENTS {
                coopStoreT(sums[at], &scores[to], PITCH * CELLS);
            }
        }
        workgroupBarrier();
        for (var at = thread; at < own_rows * SIDE_QUADS; at += WORKGROUP_SIZE) {
            let four = scores_get(at / SIDE_QUADS * PITCH + at % SIDE_QUADS) / SHARE_SCALE;
            store_quad((first_result + at / SIDE_QUADS) * HEAD_SIZE + d * SIDE + at % SIDE_QUADS * 4u, 4u, four);
        }
        workgroupBarrier();
    }
}
