// An array in workgroup memory that threads use by quads, and matrix units by *cells*. Here a cell is a quad, so
// that it is surely one access.

var<workgroup> ARRAY: array<vec4<ELEMENT>, ARRAY_QUADS>;

fn ARRAY_put(at: u32, quad: vec4<ELEMENT>) {
    ARRAY[at] = quad;
}

fn ARRAY_get(at: u32) -> vec4<ELEMENT> {
    return ARRAY[at];
}
