// Reads a table at given rows. A thread owns one element of the result.
//
// The binding holds only rows `first_row..end_row` of a table that has several shards. Elements
// from other rows are left to the dispatches of those shards.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    // A negative row becomes a huge one.
    let row = bitcast<u32>(load_row(index));
    if row >= params.rows {
        report_bad_index(row, params.rows);
    } else if row >= params.first_row && row < params.end_row {
        store(index, load_table(table_address(index) + (row - params.first_row) * params.row_stride));
    }
}
