// The same as cells_quads.wgsl for Metal, whose matrix units take only arrays of scalars.

var<workgroup> ARRAY: array<ELEMENT, 4u * ARRAY_QUADS>;

fn ARRAY_put(at: u32, quad: vec4<ELEMENT>) {
    for (var part = 0u; part < 4u; part++) { // unrolled
        ARRAY[4u * at + part] = quad[part];
    }
}

fn ARRAY_get(at: u32) -> vec4<ELEMENT> {
    return vec4(ARRAY[4u * at], ARRAY[4u * at + 1u], ARRAY[4u * at + 2u], ARRAY[4u * at + 3u]);
}
