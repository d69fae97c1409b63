// An array in workgroup memory that threads use by quads, and matrix units by *cells*. Here a cell is a quad, so
// that it is surely one access.
//
// Matrix units need it aligned to 16 bytes, but NVIDIA's driver aligns it only to its element, and then reads the wrong
// cells. So every workgroup variable beside it must fill a multiple of 16 bytes.

var<workgroup> ARRAY: array<vec4<ELEMENT>, ARRAY_QUADS>;

fn ARRAY_put(at: u32, quad: vec4<ELEMENT>) {
    ARRAY[at] = quad;
}

fn ARRAY_get(at: u32) -> vec4<ELEMENT> {
    return ARRAY[at];
}
