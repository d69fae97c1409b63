// Signed 64-bit integers, which WGSL lacks. Arithmetic wraps around.

// The low word, and the high one.
alias Long = vec2<u32>;

fn long_of_bool(value: bool) -> Long {
    return Long(u32(value), 0u);
}

fn long_of_u32(value: u32) -> Long {
    return Long(value, 0u);
}

fn long_of_i32(value: i32) -> Long {
    return bitcast<Long>(vec2(value, value >> 31u));
}

fn long_is_nonzero(a: Long) -> bool {
    return (a.x | a.y) != 0u;
}

fn long_is_negative(a: Long) -> bool {
    return a.y >= 0x80000000u;
}

fn unsigned_less(a: Long, b: Long) -> bool {
    return select(a.y < b.y, a.x < b.x, a.y == b.y);
}

fn long_less(a: Long, b: Long) -> bool {
    let sign_bit = Long(0u, 0x80000000u);
    return unsigned_less(a ^ sign_bit, b ^ sign_bit);
}

fn long_add(a: Long, b: Long) -> Long {
    return a + b + Long(0u, u32(a.x + b.x < a.x));
}

fn long_sub(a: Long, b: Long) -> Long {
    return a - b - Long(0u, u32(a.x < b.x));
}

fn long_neg(a: Long) -> Long {
    return long_sub(Long(), a);
}

fn long_abs(a: Long) -> Long {
    return select(a, long_neg(a), long_is_negative(a));
}

fn long_mul(a: Long, b: Long) -> Long {
    return Long(a.x * b.x, high_product(a.x, b.x) + a.x * b.y + a.y * b.x);
}

// A negative exponent gives zero, but for a base of 1 or -1.
fn long_pow(base: Long, exponent: Long) -> Long {
    var power = long_of_bool(!long_is_negative(exponent) || all(long_abs(base) == Long(1u, 0u)));
    var square = base;
    for (var rest = long_abs(exponent); long_is_nonzero(rest); rest = Long(long_shr(rest, 1u).x, rest.y >> 1u)) {
        power = select(power, long_mul(power, square), rest.x % 2u == 1u);
        square = long_mul(square, square);
    }
    return power;
}

// 64 stands for every count outside 0 to 63.
fn shift_count(count: Long) -> u32 {
    return select(min(count.x, 64u), 64u, count.y != 0u);
}

// The bits that cross between the words move in two steps, since no shift may be by 32.
fn long_shl(a: Long, count: u32) -> Long {
    let bits = count % 32u;
    let near = Long(a.x << bits, (a.y << bits) | ((a.x >> 1u) >> (31u - bits)));
    return select(select(near, Long(0u, near.x), count >= 32u), Long(), count >= 64u);
}

fn long_shr(a: Long, count: u32) -> Long {
    let bits = count % 32u;
    let high = bitcast<Long>(vec2(bitcast<i32>(a.y)) >> vec2(bits, 31u));
    let near = Long((a.x >> bits) | ((a.y << 1u) << (31u - bits)), high.x);
    return select(select(near, high, count >= 32u), high.yy, count >= 64u);
}

// Rounds towards zero, and stops at the ends of the range. NaN gives zero.
fn long_of_f32(value: f32) -> Long {
    let parts = mantissa_and_exponent(value);
    let whole = parts.x >> min(150u - min(parts.y, 150u), 31u);
    let size = long_shl(Long(whole, 0u), max(parts.y, 150u) - 150u);
    let largest = Long(0xffffffffu, 0x7fffffffu);
    let end = select(select(largest, ~largest, is_negative(value)), Long(), is_nan(value));
    return select(select(size, long_neg(size), is_negative(value)), end, parts.y >= 190u);
}

// Rounds to nearest, with ties to even.
fn f32_of_unsigned(a: Long) -> f32 {
    let zeros = select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
    let top = long_shl(a, zeros);
    // The lowest bit stands for all that are dropped below it.
    let mantissa = round_off((top.y >> 1u) | u32((top.x | (top.y & 1u)) != 0u), 7u);
    return select(from_bits(((189u - zeros) << 23u) + mantissa), 0.0, zeros == 64u);
}

fn f32_of_long(a: Long) -> f32 {
    return with_sign_of(f32_of_unsigned(long_abs(a)), bitcast<f32>(a.y & 0x80000000u));
}

// Rounds towards zero, and gives zero for a divisor of zero. Each round takes a guess in floats that
// is a little too low, and gains 18 bits. A loop over the bits would meet some drivers' cap on turns.
fn long_quotient(a: Long, b: Long) -> Long {
    let divisor = long_abs(b);
    let inverse = (1.0 - 0x1p-19f) / max(f32_of_unsigned(divisor), 1.0);
    var rest = long_abs(a);
    var quotient = Long();
    for (var turn = 0u; turn < 4u; turn++) { // unrolled
        let guess = long_of_f32(f32_of_unsigned(rest) * inverse);
        quotient = long_add(quotient, guess);
        rest = long_sub(rest, long_mul(guess, divisor));
    }
    quotient = long_add(quotient, long_of_bool(!unsigned_less(rest, divisor)));
    return select(Long(), select(quotient, long_neg(quotient), long_is_negative(a ^ b)), long_is_nonzero(b));
}
