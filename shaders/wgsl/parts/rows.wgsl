// For kernels in which a team goes over a row twice. A member takes four columns at a time, a team
// apart, so that their loads are in flight together.
//
// The hooks read `current_column`, which spares them a division for a weight that each row shares.

const FOUR_STEPS = 4u * TEAM_SIZE;

// A team past the last row repeats that one, and stores nothing.
fn row_start(row: u32) -> u32 {
    return min(row, params.rows - 1u) * params.length;
}

fn four_columns(first: u32) -> vec4<u32> {
    return first + vec4(0u, 1u, 2u, 3u) * TEAM_SIZE;
}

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
