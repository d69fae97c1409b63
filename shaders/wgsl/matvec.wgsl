// A matrix product with few rows on the left, where reading the right operand is the whole cost.
//
// A workgroup works on one row of the result. A team owns BLOCKS x 4 columns of it, and its
// members take turns along the depth, four steps at a time.

alias Partial = vec4<f32>;

fn combine(a: Partial, b: Partial) -> Partial {
    return a + b;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // Rows vary fastest, so that the workgroups which share weights run close together.
    let row = group_index(group) % params.lhs_lines;
    let tile = group_index(group) / params.lhs_lines;
    let tiles = ceil_div(params.rhs_lines, TEAMS * BLOCKS * 4u);
    let batch = tile / tiles;
    if batch >= params.batches {
        return;
    }
    let column = (tile % tiles * TEAMS + team_in_group(thread)) * BLOCKS * 4u;
    let lhs = lhs_address(batch);
    let rhs = rhs_address(batch);

    var sums: array<vec4<f32>, BLOCKS>;
    for (var k = team_member(thread) * 4u; k < params.depth; k += TEAM_SIZE * 4u) {
        let left = lhs_quad(lhs, row, k);
        for (var block = 0u; block < BLOCKS; block++) { // unrolled
            sums[block] += rhs_block(rhs, column + block * 4u, k) * left;
        }
    }

    let row_start = (batch * params.lhs_lines + row) * params.result_width + params.first_column;
    for (var block = 0u; block < BLOCKS; block++) { // unrolled
        let total = team_combine(thread, sums[block]);
        for (var offset = team_member(thread); offset < 4u; offset += TEAM_SIZE) {
            let at = column + block * 4u + offset;
            if at < params.rhs_lines {
                store(row_start + at, total[offset]);
            }
        }
    }
}
