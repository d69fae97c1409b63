// For kernels in which a team goes over a row twice. A member takes four columns at a time, so that their loads are in flight
// together. One of the files `rows_*` says which those are, and defines `load_four(row, columns)` and `store_four`.

const FOUR_STEPS = 4u * TEAM_SIZE;

// A team past the last row repeats that one, and stores nothing.
fn row_start(row: u32) -> u32 {
    return min(row, params.rows - 1u) * params.length;
}

fn first_column(thread: u32) -> u32 {
    return team_member(thread) * select(1u, 4u, IS_BY_QUADS == 1u);
}

fn four_columns(first: u32) -> vec4<u32> {
    return first + vec4(0u, 1u, 2u, 3u) * select(TEAM_SIZE, 1u, IS_BY_QUADS == 1u);
}
