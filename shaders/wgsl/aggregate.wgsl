// Folds the rows of a table that a range of edges lists, each times its edge's weight. A thread owns
// one column of one range, so neighbouring threads read neighbours.
//
// The binding holds only `rows` of the table, from `first_row` on; the others are left to the
// dispatches of their shards. With HAS_BLOCKS, whole blocks of edges were folded before, so that a
// hub takes no thread long.
//
// Parts: cascade

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let column = index % params.width;
    let end = u32(load_range(index / params.width * 2u + 1u));
    var edge = u32(load_range(index / params.width * 2u));
    var cascade = empty_cascade();
    while edge < end {
        if HAS_BLOCKS == 1u && edge + params.block <= end && edge % params.block == 0u {
            if params.first_row == 0u {
                add_to(&cascade, load_block(edge / params.block * params.width + column));
            }
            edge += params.block;
        } else {
            let row = bitcast<u32>(load_row(edge)) - params.first_row;
            if row < params.rows {
                var value = load_table(row * params.width + column);
                if HAS_WEIGHTS == 1u {
                    value *= load_weight(edge);
                }
                add_to(&cascade, value);
            }
            edge++;
        }
    }
    store(index, total_of(cascade));
}
