// What any GPU can do with an f64, which kernels hold as a `Long` of its bits.

// Rounds to nearest, with ties to even.
fn f32_of_double(a: Long) -> f32 {
    let exponent = i32((a.y >> 20u) & 0x7ffu) - 896;
    // The lowest bit stands for all that are dropped below it.
    let top = 0x8000000u | ((a.y & 0xfffffu) << 7u) | (a.x >> 25u) | u32((a.x << 7u) != 0u);
    let rounded = round_off(top, u32(clamp(5 - exponent, 4, 30)));
    let size = min((u32(clamp(exponent, 1, 255) - 1) << 23u) + rounded, INFINITY_BITS);
    return nan_if(exponent == 1151 && top != 0x8000000u, from_bits(size | (a.y & 0x80000000u)));
}
