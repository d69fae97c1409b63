// Shares out the units of one operand's tile among the threads of matmul_cooperative.wgsl. A thread has
// MATRIX_FETCHES of them, always on the same lines.

const MATRIX_LINE_UNITS = TILE_DEPTH / MATRIX_UNIT_STEPS;
const MATRIX_UNITS = MATRIX_TILE / MATRIX_UNIT_LINES * MATRIX_LINE_UNITS;

var<private> MATRIX_units: array<MATRIX_Unit, MATRIX_FETCHES>;
// For the lines of each unit.
var<private> MATRIX_scales: array<vec4<f32>, MATRIX_FETCHES>;
var<private> MATRIX_largest: array<vec4<f32>, MATRIX_FETCHES>;

// The first line and step of a unit. If there are more threads than units, some repeat the work of others.
fn MATRIX_place(thread: u32, own: u32) -> vec2<u32> {
    let unit = (thread + own * WORKGROUP_SIZE) % MATRIX_UNITS;
    return vec2(unit / MATRIX_LINE_UNITS * MATRIX_UNIT_LINES, unit % MATRIX_LINE_UNITS * MATRIX_UNIT_STEPS);
}

fn MATRIX_fetch_tile(thread: u32, base: u32, first_line: u32, tile_k: u32) {
    let last_unit = (params.depth - 1u) / MATRIX_UNIT_STEPS * MATRIX_UNIT_STEPS;
    for (var own = 0u; own < MATRIX_FETCHES; own++) { // unrolled
        let place = MATRIX_place(thread % WORKGROUP_SIZE, own);
        MATRIX_units[own] = MATRIX_fetch(base, first_line + place.x, min(tile_k + place.y, last_unit));
    }
}

fn MATRIX_keep_tile(thread: u32, first_quad: u32, tile_k: u32) {
    for (var own = 0u; own < MATRIX_FETCHES; own++) { // unrolled
        let place = MATRIX_place(thread % WORKGROUP_SIZE, own);
        let is_inside = HAS_TAIL == 0u || tile_k + place.y < params.depth;
        let largest = MATRIX_keep(first_quad + place.x * PITCH + place.y / 4u, MATRIX_units[own], MATRIX_scales[own], is_inside);
        MATRIX_largest[own] = max(MATRIX_largest[own], largest);
    }
}
