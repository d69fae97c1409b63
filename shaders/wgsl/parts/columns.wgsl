// What the matrix-vector kernels share. A workgroup works on ROWS rows of one product, among those that a dispatch
// joins. A team owns four columns of it, and the same four of the twin if there is one.
//
// `choose_product` picks the product for all later hooks: `columns`, `right_starts`, `add_dots` and `store_columns`.
//
// Needs the part `team`.

// Indexed [product or twin][column].
alias Partial = mat2x4<f32>;

var<private> sums: array<Partial, ROWS>;

fn combine(a: Partial, b: Partial) -> Partial {
    return a + b;
}

struct Place {
    batch: u32,
    lhs: u32,
    row: u32,
    column: u32,
}

// Rows vary fastest, so that the workgroups which share weights run close together.
fn place_of(group: u32, thread: u32) -> Place {
    let row_tiles = ceil_div(params.lhs_lines, ROWS);
    let tile = choose_product(group / row_tiles % params.tiles);
    let batch = batch_of(group);
    return Place(batch, lhs_address(batch), group % row_tiles * ROWS, (tile * TEAMS + team_in_group(thread)) * 4u);
}

fn batch_of(group: u32) -> u32 {
    return group / ceil_div(params.lhs_lines, ROWS) / params.tiles;
}

// `row` counts from the workgroup's first.
fn left_quad(place: Place, row: u32, k: u32) -> vec4<f32> {
    return weighted(lhs_quad(place.lhs, place.row + row, k), k);
}

fn finish(thread: u32, place: Place) {
    measure_rows(thread, place);
    // With a loop, the epilogue is compiled once.
    for (var row = 0u; row < ROWS; row++) {
        var own = sums[0];
        for (var which = 0u; which < ROWS; which++) { // unrolled
            if row == which {
                own = sums[which];
            }
        }
        let totals = team_combine(thread, own);
        if team_member(thread) == 0u && place.column < columns() && place.row + row < params.lhs_lines {
            let first = (place.batch * params.lhs_lines + place.row + row) * columns() + place.column;
            store_columns(first, min(columns() - place.column, 4u), totals * scale_of(row));
        }
    }
}
