// A member's four columns are a team apart. The hooks read `current_column`, which spares them a division for a weight that
// each row shares.

// A column past the end repeats the last.
fn load_four(row: u32, columns: vec4<u32>) -> vec4<f32> {
    var values = vec4<f32>();
    for (var part = 0u; part < 4u; part++) { // unrolled
        current_column = min(columns[part], params.length - 1u);
        values[part] = load_input(row_start(row) + current_column);
    }
    return values;
}

fn store_four(row: u32, columns: vec4<u32>, values: vec4<f32>) {
    if row < params.rows {
        for (var part = 0u; part < 4u; part++) { // unrolled
            current_column = columns[part];
            if current_column < params.length {
                store(row_start(row) + current_column, values[part]);
            }
        }
    }
}
