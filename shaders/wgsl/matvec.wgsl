// A matrix product with few rows on the left, where reading the right operand is the whole cost.
//
// A workgroup works on one row of the result. A team owns four columns of it, and the same four of
// the twin if there is one. Its members take turns along the depth, STEP steps at a time. One
// of the files `parts/dots_*` says how those are loaded and multiplied.
//
// Parts: team

// Indexed [product or twin][column].
alias Partial = mat2x4<f32>;

fn combine(a: Partial, b: Partial) -> Partial {
    return a + b;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // Rows vary fastest, so that the workgroups which share weights run close together.
    let row = group_index(group) % params.lhs_lines;
    let tile = group_index(group) / params.lhs_lines;
    let tiles = ceil_div(params.rhs_lines, TEAMS * 4u);
    let batch = tile / tiles;
    if batch >= params.batches {
        return;
    }
    let column = (tile % tiles * TEAMS + team_in_group(thread)) * 4u;
    let lhs = lhs_address(batch);
    let rhs = rhs_address(batch);
    let twin = twin_address(batch);

    var sums = Partial();
    for (var k = team_member(thread) * STEP; k < params.depth; k += TEAM_SIZE * STEP) {
        let left = load_left(lhs, row, k);
        sums[0] += rhs_dots(rhs, column, k, left);
        if HAS_TWIN == 1u {
            sums[1] += twin_dots(twin, column, k, left);
        }
    }

    let totals = team_combine(thread, sums);
    let row_start = (batch * params.lhs_lines + row) * params.rhs_lines;
    for (var offset = team_member(thread); offset < 4u; offset += TEAM_SIZE) {
        if column + offset < params.rhs_lines {
            store(row_start + column + offset, totals[0][offset], totals[1][offset]);
        }
    }
}
