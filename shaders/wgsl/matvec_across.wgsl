// A product with few rows on the left, for software adapters, where the columns of the right operand
// are neighbours in memory.
//
// A thread owns eight columns of one row. It takes one step of depth at a time, since SwiftShader
// runs a short loop a third faster than a long one.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group) % params.lhs_lines;
    let tile = group_index(group) / params.lhs_lines;
    let tiles = ceil_div(params.rhs_lines, WORKGROUP_SIZE * 8u);
    let batch = tile / tiles;
    if batch >= params.batches {
        return;
    }
    let column = (tile % tiles * WORKGROUP_SIZE + thread) * 8u;
    var left = lhs_address(batch) + row * params.lhs_line_stride;
    var right = rhs_address(batch) + min(vec2(column, column + 4u), vec2(params.rhs_lines - 4u));

    let left_step = params.lhs_depth_stride;
    let right_step = params.rhs_depth_stride;
    var low = vec4<f32>();
    var high = vec4<f32>();
    for (var steps = depth_of(batch); steps > 0u; steps--) {
        let factor = load_lhs(left);
        low += load_rhs(right.x) * factor;
        high += load_rhs(right.y) * factor;
        left += left_step;
        right += right_step;
    }

    let totals = mat2x4(low, high);
    let row_start = (batch * params.lhs_lines + row) * params.rhs_lines;
    for (var offset = 0u; offset < 8u && column + offset < params.rhs_lines; offset++) {
        store(row_start + column + offset, totals[offset / 4u][offset % 4u]);
    }
}
