// A member's four columns are neighbours, in rows of whole quads. So they take wide accesses, and 16-bit results no atomics.

fn load_four(row: u32, columns: vec4<u32>) -> vec4<f32> {
    return load_input(row_start(row) + columns.x, 4u);
}

fn store_four(row: u32, columns: vec4<u32>, values: vec4<f32>) {
    if row < params.rows {
        store_quad(row_start(row) + columns.x, 4u, values);
    }
}
