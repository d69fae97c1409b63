// A matrix product for hardware GPUs, through tiles in workgroup memory.
//
// A workgroup is 16 x 16 threads and owns a square of TILE x TILE results. A thread owns
// BLOCKS x BLOCKS blocks of 4x4, spread 64 apart, so that neighbouring threads read neighbouring
// vectors of a tile. Each thread fetches one block of the next tile while it works on this one.

const TILE_QUADS = 16u * BLOCKS;
const TILE = TILE_QUADS * 4u;
// TILE_DEPTH makes 128 blocks for each operand, which is 16 KiB in all.
const_assert TILE_DEPTH * TILE_QUADS == 512u;

// Indexed [step of depth][four lines].
var<workgroup> lhs_tile: array<array<vec4<f32>, TILE_QUADS>, TILE_DEPTH>;
var<workgroup> rhs_tile: array<array<vec4<f32>, TILE_QUADS>, TILE_DEPTH>;

fn fetch(is_left: bool, base: u32, line: u32, k: u32) -> mat4x4<f32> {
    if k >= params.depth {
        return mat4x4<f32>();
    }
    if is_left {
        return lhs_block(base, line, k);
    }
    return rhs_block(base, line, k);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row_tiles = ceil_div(params.lhs_lines, TILE);
    let column_tiles = ceil_div(params.rhs_lines, TILE);
    let tile = group_index(group);
    let tile_row = tile % row_tiles * TILE;
    let tile_column = tile / row_tiles % column_tiles * TILE;
    let batch = tile / row_tiles / column_tiles;
    if batch >= params.batches {
        return;
    }

    // Half of the threads fetch each operand. Four neighbours cover 16 steps of depth, so that
    // either layout is read in whole 32-byte sectors.
    let is_left = thread < 128u;
    let fetcher = thread % 128u;
    let fetch_step = (fetcher % 4u + fetcher / (4u * TILE_QUADS) * 4u) * 4u;
    let fetch_quad = fetcher / 4u % TILE_QUADS;
    let fetch_base = select(rhs_address(batch), lhs_address(batch), is_left);
    let fetch_line = select(tile_column, tile_row, is_left) + fetch_quad * 4u;
    var fetched = fetch(is_left, fetch_base, fetch_line, fetch_step);

    let thread_row = thread / 16u;
    let thread_column = thread % 16u;
    // Indexed [row block][row][column block].
    var sums: array<array<array<vec4<f32>, BLOCKS>, 4>, BLOCKS>;
    for (var tile_k = 0u; tile_k < params.depth; tile_k += TILE_DEPTH) {
        for (var k = 0u; k < 4u; k++) { // unrolled
            if is_left {
                lhs_tile[fetch_step + k][fetch_quad] = fetched[k];
            } else {
                rhs_tile[fetch_step + k][fetch_quad] = fetched[k];
            }
        }
        workgroupBarrier();
        fetched = fetch(is_left, fetch_base, fetch_line, tile_k + TILE_DEPTH + fetch_step);
        for (var k = 0u; k < TILE_DEPTH; k++) {
            for (var down = 0u; down < BLOCKS; down++) { // unrolled
                let left = lhs_tile[k][down * 16u + thread_row];
                for (var across = 0u; across < BLOCKS; across++) { // unrolled
                    let right = rhs_tile[k][across * 16u + thread_column];
                    for (var line = 0u; line < 4u; line++) { // unrolled
                        sums[down][line][across] = fma(vec4(left[line]), right, sums[down][line][across]);
                    }
                }
            }
        }
        workgroupBarrier();
    }

    for (var down = 0u; down < BLOCKS; down++) { // unrolled
        for (var line = 0u; line < 4u; line++) { // unrolled
            let row = tile_row + (down * 16u + thread_row) * 4u + line;
            for (var across = 0u; across < BLOCKS; across++) { // unrolled
                store_quad(batch, row, tile_column + (across * 16u + thread_column) * 4u, sums[down][line][across]);
            }
        }
    }
}

fn store_quad(batch: u32, row: u32, column: u32, values: vec4<f32>) {
    if row >= params.lhs_lines {
        return;
    }
    let row_start = (batch * params.lhs_lines + row) * params.result_width + params.first_column;
    for (var at = column; at < min(column + 4u, params.rhs_lines); at++) {
        store(row_start + at, values[at - column]);
    }
}
