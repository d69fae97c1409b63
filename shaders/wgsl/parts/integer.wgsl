// Functions on bits. core/src/base/function/integer.rs describes those that it has too.

fn high_product(a: u32, b: u32) -> u32 {
    let inner = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let outer = (a & 0xffffu) * (b >> 16u) + (inner & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (inner >> 16u) + (outer >> 16u);
}

fn integer_pow(base: u32, exponent: u32) -> u32 {
    var power = 1u;
    var square = base;
    for (var rest = exponent; rest > 0u; rest /= 2u) {
        power *= select(1u, square, rest % 2u == 1u);
        square *= square;
    }
    return power;
}

fn threefry(counter: u32, key0: u32, key1: u32) -> u32 {
    var keys = vec3(key0, key1, key0 ^ key1 ^ 0x1bd11bdau);
    var state = vec2(counter + key0, key1);
    for (var group = 0u; group < 5u; group++) {
        let rotations = select(vec4(13u, 15u, 26u, 6u), vec4(17u, 29u, 16u, 24u), group % 2u == 1u);
        for (var turn = 0u; turn < 4u; turn++) { // unrolled
            state.x += state.y;
            state.y = ((state.y << rotations[turn]) | (state.y >> (32u - rotations[turn]))) ^ state.x;
        }
        keys = keys.yzx;
        state += keys.xy + vec2(0u, group + 1u);
    }
    return state.x;
}

fn sort_key_u32(value: u32) -> u32 {
    return value;
}

fn sort_key_i32(value: i32) -> u32 {
    return u32(value) ^ 0x80000000u;
}

fn sort_key_f32(value: f32) -> u32 {
    let size = magnitude_bits(value);
    return select(select(0x80000000u + size, 0x80000000u - size, is_negative(value)), 0xffffffffu, is_nan(value));
}
