// A matrix product for software adapters, where a load costs far more than arithmetic and a
// barrier more than both.
//
// A thread owns ROW_BLOCKS x COLUMN_BLOCKS blocks of 4x4 results. The threads of a workgroup share
// their rows, so the left operand is read once for all the lanes of a SIMD register.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row_tiles = ceil_div(params.lhs_lines, ROW_BLOCKS * 4u);
    let column_tiles = ceil_div(params.rhs_lines, WORKGROUP_SIZE * COLUMN_BLOCKS * 4u);
    let tile = group_index(group);
    let row = tile % row_tiles * ROW_BLOCKS * 4u;
    let column = (tile / row_tiles % column_tiles * WORKGROUP_SIZE + thread) * COLUMN_BLOCKS * 4u;
    let batch = tile / row_tiles / column_tiles;
    if batch >= params.batches {
        return;
    }
    let depth = depth_of(batch);
    let lhs = lhs_address(batch);
    let rhs = rhs_address(batch);

    // Indexed [row block][column block][row][column].
    var sums = array<array<mat4x4<f32>, COLUMN_BLOCKS>, ROW_BLOCKS>();
    for (var k = 0u; k < depth; k += 4u) {
        var right = array<mat4x4<f32>, COLUMN_BLOCKS>();
        for (var across = 0u; across < COLUMN_BLOCKS; across++) { // unrolled
            right[across] = rhs_block(rhs, column + across * 4u, k);
        }
        for (var down = 0u; down < ROW_BLOCKS; down++) { // unrolled
            let left = transpose(lhs_block(lhs, row + down * 4u, k));
            for (var across = 0u; across < COLUMN_BLOCKS; across++) { // unrolled
                sums[down][across] += right[across] * left;
            }
        }
    }

    // A copy takes the run-time indices, so that `sums` stays in registers and `store` is
    // compiled once.
    var results = array<vec4<f32>, ROW_BLOCKS * 4u * COLUMN_BLOCKS>();
    for (var down = 0u; down < ROW_BLOCKS; down++) { // unrolled
        for (var line = 0u; line < 4u; line++) { // unrolled
            for (var across = 0u; across < COLUMN_BLOCKS; across++) { // unrolled
                results[(down * 4u + line) * COLUMN_BLOCKS + across] = sums[down][across][line];
            }
        }
    }
    let quads = min(ROW_BLOCKS * 4u, params.lhs_lines - row) * COLUMN_BLOCKS;
    for (var quad = 0u; quad < quads; quad++) {
        let row_start = (batch * params.lhs_lines + row + quad / COLUMN_BLOCKS) * params.rhs_lines;
        let values = results[quad];
        for (var offset = 0u; offset < 4u; offset++) { // unrolled
            let at = column + quad % COLUMN_BLOCKS * 4u + offset;
            if at < params.rhs_lines {
                store(row_start + at, values[offset]);
            }
        }
    }
}
