// What the matrix-vector kernels share. A workgroup works on one row of one product, among those that a dispatch
// joins. A team owns four columns of it, and the same four of the twin if there is one.
//
// `choose_product` picks the product for all later hooks: `columns`, `right_starts`, `dots` and `store_columns`.
//
// Needs the part `team`.

// Indexed [product or twin][column].
alias Partial = mat2x4<f32>;

fn combine(a: Partial, b: Partial) -> Partial {
    return a + b;
}

struct Place {
    batch: u32,
    row: u32,
    column: u32,
}

// Rows vary fastest, so that the workgroups which share weights run close together.
fn place_of(group: u32, thread: u32) -> Place {
    let tile = choose_product(group / params.lhs_lines % params.tiles);
    return Place(batch_of(group), group % params.lhs_lines, (tile * TEAMS + team_in_group(thread)) * 4u);
}

fn batch_of(group: u32) -> u32 {
    return group / params.lhs_lines / params.tiles;
}

fn finish(thread: u32, place: Place, sums: Partial) {
    let totals = team_combine(thread, sums);
    if team_member(thread) == 0u && place.column < columns() {
        let first = (place.batch * params.lhs_lines + place.row) * columns() + place.column;
        store_columns(first, min(columns() - place.column, 4u), totals);
    }
}
