// A matrix product for hardware GPUs, through tiles in workgroup memory.
//
// A workgroup owns a square of TILE x TILE results. Its 256 threads are SLICES squares of
// SIDE x SIDE, which share out the depth, so that a small product still fills the GPU. A thread
// owns BLOCKS x BLOCKS blocks of 4x4, spread so that neighbouring threads read neighbouring vectors.
// Each thread fetches one block of the next tile while it works on this one.
//
// Parts: powers, results

const SQUARE = SIDE * SIDE;
const TILE_QUADS = SIDE * BLOCKS;
const TILE = TILE_QUADS * 4u;
const TILE_DEPTH = SLICES * SLICE_DEPTH;
// That makes 128 blocks for each operand, and 16 KiB in all.
const_assert TILE_DEPTH * TILE_QUADS == 512u && SLICES * SQUARE == 256u;

// The left tile and then the right one, by steps of depth. At the end, the slices' sums. With two
// indices, the bounds checks of the inner loop are the same for many steps, and so move out of it.
var<workgroup> shared_quads: array<array<vec4<f32>, TILE_QUADS>, 2u * TILE_DEPTH>;

// Where a step of depth keeps four lines. The XOR sends the stores of neighbouring threads to
// different banks.
fn place(k: u32, quad: u32) -> u32 {
    return quad ^ (k / 4u % 4u * 2u % TILE_QUADS);
}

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
    let corner = vec2(tile % row_tiles, tile / row_tiles % column_tiles) * TILE;
    let batch = tile / row_tiles / column_tiles;
    if batch >= params.batches {
        return;
    }

    // Half of the threads fetch each operand. Four neighbours cover 16 steps of depth, so that
    // either layout is read in whole 32-byte sectors.
    let is_left = thread < 128u;
    let fetch_step = (thread % 4u + thread % 128u / (4u * TILE_QUADS) * 4u) * 4u;
    let fetch_quad = thread / 4u % TILE_QUADS;
    let fetch_base = select(rhs_address(batch), lhs_address(batch), is_left);
    let fetch_line = select(corner.y, corner.x, is_left) + fetch_quad * 4u;
    let fetch_row = select(TILE_DEPTH, 0u, is_left) + fetch_step;
    var fetched = fetch(is_left, fetch_base, fetch_line, fetch_step);

    let own = vec2(thread / SIDE % SIDE, thread % SIDE);
    let first_step = thread / SQUARE % SLICES * SLICE_DEPTH;
    // Indexed [row block][column block][row].
    var sums = array<array<mat4x4<f32>, BLOCKS>, BLOCKS>();
    let depth = depth_of(batch);
    for (var tile_k = 0u; tile_k < depth; tile_k += TILE_DEPTH) {
        for (var k = 0u; k < 4u; k++) { // unrolled
            shared_quads[fetch_row + k][place(fetch_step, fetch_quad)] = fetched[k];
        }
        workgroupBarrier();
        fetched = fetch(is_left, fetch_base, fetch_line, tile_k + TILE_DEPTH + fetch_step);
        for (var k = 0u; k < SLICE_DEPTH; k++) { // unrolled
            for (var down = 0u; down < BLOCKS; down++) { // unrolled
                let left = shared_quads[first_step + k][place(first_step + k, down * SIDE + own.x)];
                for (var across = 0u; across < BLOCKS; across++) { // unrolled
                    let right = shared_quads[TILE_DEPTH + first_step + k][place(first_step + k, across * SIDE + own.y)];
                    for (var line = 0u; line < 4u; line++) { // unrolled
                        sums[down][across][line] = fma(vec4(left[line]), right, sums[down][across][line]);
                    }
                }
            }
        }
        workgroupBarrier();
    }

    for (var down = 0u; down < BLOCKS; down++) { // unrolled
        for (var across = 0u; across < BLOCKS; across++) { // unrolled
            store_blocks(thread, batch, corner + vec2(down, across) * SIDE * 4u, sums[down][across]);
        }
    }
}

// Adds up one block of each thread over the slices, and stores that square of results row by row.
fn store_blocks(thread: u32, batch: u32, corner: vec2<u32>, block: mat4x4<f32>) {
    for (var line = 0u; line < 4u; line++) { // unrolled
        let quad = (thread / SIDE * 4u + line) * SIDE + thread % SIDE;
        shared_quads[quad / TILE_QUADS][quad % TILE_QUADS] = block[line];
    }
    workgroupBarrier();
    for (var own = thread; own < SQUARE * 4u; own += 256u) {
        var sums = vec4(0.0);
        for (var slice = 0u; slice < SLICES; slice++) { // unrolled
            let quad = slice * SQUARE * 4u + own;
            sums += shared_quads[quad / TILE_QUADS][quad % TILE_QUADS];
        }
        store_results(batch, lhs_address(batch), corner + vec2(own / SIDE, own % SIDE * 4u), sums, vec4(0));
    }
    workgroupBarrier();
}
