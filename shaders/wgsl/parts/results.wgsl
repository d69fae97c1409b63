// Stores four neighbouring results of a matrix product, of which some or all may lie past its edge.
// `powers` are those of their columns.
//
// Needs the part `powers`.

fn store_results(batch: u32, lhs: u32, place: vec2<u32>, sums: vec4<f32>, powers: vec4<i32>) {
    if place.x >= params.lhs_lines || place.y >= params.rhs_lines {
        return;
    }
    let row_power = lhs_power(lhs + place.x * params.lhs_line_stride);
    var results = sums;
    for (var column = 0u; column < 4u; column++) { // unrolled
        results[column] = unscaled(sums[column], row_power + powers[column]);
    }
    store_quad((batch * params.lhs_lines + place.x) * params.rhs_lines + place.y, min(params.rhs_lines - place.y, 4u), results);
}
