// Functions of f64, for a GPU that has that type and u64. Drivers offer little but arithmetic on it.
// The series are unrolled, so that their coefficients are constants.

const DOUBLE_INFINITY = 0x7ff0000000000000lu;
const DOUBLE_SIGN = 0x8000000000000000lu;

fn wide_word(a: Long) -> u64 {
    return u64(a.x) | (u64(a.y) << 32u);
}

fn long_of_word(word: u64) -> Long {
    return Long(u32(word), u32(word >> 32u));
}

fn double_from(bits: u64) -> f64 {
    return bitcast<f64>(bits);
}

fn double(a: Long) -> f64 {
    return double_from(wide_word(a));
}

fn double_bits(x: f64) -> Long {
    return long_of_word(bitcast<u64>(x));
}

fn double_size(x: f64) -> u64 {
    return bitcast<u64>(x) & ~DOUBLE_SIGN;
}

fn double_is_nan(x: f64) -> bool {
    return double_size(x) > DOUBLE_INFINITY;
}

fn double_is_finite(x: f64) -> bool {
    return double_size(x) < DOUBLE_INFINITY;
}

fn double_is_infinite(x: f64) -> bool {
    return double_size(x) == DOUBLE_INFINITY;
}

fn are_ordered(a: f64, b: f64) -> bool {
    return !double_is_nan(a) && !double_is_nan(b);
}

fn double_nan_if(condition: bool, otherwise: f64) -> f64 {
    return select(otherwise, double_from(0x7ff8000000000000lu), condition);
}

fn double_keep_nan(x: f64, otherwise: f64) -> f64 {
    return select(otherwise, x, double_is_nan(x));
}

fn double_signed(size: f64, x: f64) -> f64 {
    return double_from(double_size(size) | (bitcast<u64>(x) & DOUBLE_SIGN));
}

fn double_sort_key(x: f64) -> Long {
    let key = select(DOUBLE_SIGN + double_size(x), DOUBLE_SIGN - double_size(x), x < 0.0);
    return select(long_of_word(key), ~Long(), double_is_nan(x));
}

// Rounds towards zero, and stops at the ends of the range. NaN gives zero.
fn long_of_double(x: f64) -> Long {
    let whole = long_of_word(bitcast<u64>(i64(select(x, 0.0, double_is_nan(x)))));
    return select(whole, Long(0xffffffffu, 0x7fffffffu), x >= 0x1p63 && !double_is_nan(x));
}

// x * 2^n, in two steps since n may be past the range of an exponent.
fn double_scaled(x: f64, n: i32) -> f64 {
    let half = clamp(n / 2, -1022, 1023);
    let rest = clamp(n - half, -1022, 1023);
    return x * double_from(u64(half + 1023) << 52u) * double_from(u64(rest + 1023) << 52u);
}

// A finite number's magnitude is whole * 2^(exponent - 1075).
struct DoubleParts {
    whole: u64,
    exponent: u32,
}

fn double_parts(x: f64) -> DoubleParts {
    let exponent = max(u32(double_size(x) >> 52u), 1u);
    return DoubleParts(double_size(x) - (u64(exponent - 1u) << 52u), exponent);
}

fn double_sqrt(x: f64) -> f64 {
    return double_nan_if(x < 0.0, select(x, sqrt(x), double_is_finite(x)));
}

// e^x - 1, for an x within 0.5 of zero.
fn small_expm1(x: f64) -> f64 {
    var sum = 0.0lf;
    for (var term = 0u; term < 16u; term++) { // unrolled
        sum = (sum + 1.0) * x * (1.0 / f64(16u - term));
    }
    return sum;
}

fn double_exp(x: f64) -> f64 {
    let bounded = clamp(x, -800.0, 800.0);
    let n = round(bounded * 1.4426950408889634);
    // ln 2 is in two parts. The first is short enough that its product with n is exact.
    // The clamp changes no value. It keeps a driver from adding the two parts up first.
    let coarse = clamp(fma(n, -0.6931471803691238lf, bounded), -1.0, 1.0);
    let rest = fma(n, -1.9082149292705877e-10lf, coarse);
    return double_keep_nan(x, double_scaled(1.0 + small_expm1(rest), i32(n)));
}

// 2^(x + extra), where `extra` may be too small to add to `x`.
fn exp2_of_sum(x: f64, extra: f64) -> f64 {
    let sum = clamp(x + extra, -1200.0, 1200.0);
    let rest = select(x - round(sum) + extra, 0.0, abs(sum) == 1200.0);
    return double_scaled(1.0 + small_expm1(rest * LN_2_EXACTLY), i32(round(sum)));
}

const LN_2_EXACTLY = 0.6931471805599453lf;

fn double_exp2(x: f64) -> f64 {
    return double_keep_nan(x, exp2_of_sum(x, 0.0));
}

fn double_expm1(x: f64) -> f64 {
    return select(double_exp(x) - 1.0, small_expm1(x), abs(x) < 0.5);
}

// log(1 + x) as 2 atanh(x / (2 + x)), for an x from -0.4 to 0.5.
fn small_log1p(x: f64) -> f64 {
    let ratio = x / (2.0 + x);
    var sum = 0.0lf;
    for (var term = 0u; term < 14u; term++) { // unrolled
        sum = sum * ratio * ratio + 2.0 / f64(27u - 2u * term);
    }
    return ratio * sum;
}

// For a positive, finite x = m * 2^e, where m is near 1: e, and the natural logarithm of m.
fn split_log(x: f64) -> vec2<f64> {
    let parts = double_parts(x);
    let bits = bitcast<u64>(f64(parts.whole));
    let exponent = i32((bits + 0x95f619980c433lu) >> 52u) - 1023;
    let near_one = double_from(bits - (u64(exponent) << 52u));
    return vec2(f64(exponent + i32(parts.exponent) - 1075), small_log1p(near_one - 1.0));
}

fn log_or_limit(x: f64, logarithm: f64) -> f64 {
    let at_zero = double_from(DOUBLE_SIGN | DOUBLE_INFINITY);
    let limit = select(x, at_zero, double_size(x) == 0lu);
    return double_nan_if(x < 0.0, select(limit, logarithm, double_size(x) - 1lu < DOUBLE_INFINITY - 1lu));
}

fn double_log(x: f64) -> f64 {
    let parts = split_log(x);
    return log_or_limit(x, parts.x * LN_2_EXACTLY + parts.y);
}

fn double_log2(x: f64) -> f64 {
    let parts = split_log(x);
    return log_or_limit(x, parts.x + parts.y * 1.4426950408889634);
}

fn double_log1p(x: f64) -> f64 {
    return select(double_log(1.0 + x), small_log1p(x), abs(x) < 0.4);
}

// The number with only the upper half of its digits, so that products with it are exact.
fn upper_digits(x: f64) -> f64 {
    return double_from(bitcast<u64>(x) & 0xfffffffff8000000lu);
}

// Small whole exponents are multiplied out, so that exact results stay exact.
fn double_pow(base: f64, exponent: f64) -> f64 {
    let is_whole = floor(exponent) == exponent;
    let parts = split_log(abs(base));
    let bounded = clamp(exponent, -1e20, 1e20);
    let rest = (bounded - upper_digits(bounded)) * parts.x + bounded * parts.y * 1.4426950408889634;
    var size = exp2_of_sum(upper_digits(bounded) * parts.x, rest);
    if double_size(base) == 0lu || double_is_infinite(base) {
        size = double_from(select(0lu, DOUBLE_INFINITY, (base == 0.0) == (exponent < 0.0)));
    }
    if is_whole && exponent >= 0.0 && exponent < 64.0 {
        size = 1.0;
        var square = abs(base);
        for (var bit = 0u; bit < 6u; bit++) { // unrolled
            size *= select(1.0, square, ((u32(exponent) >> bit) & 1u) == 1u);
            square *= square;
        }
    }
    let is_one = bitcast<u64>(base) == 0x3ff0000000000000lu;
    let is_odd = is_whole && floor(0.5 * exponent) != 0.5 * exponent;
    let has_no_root = !is_whole && base < 0.0 && double_is_finite(base);
    let takes_nan = (double_is_nan(base) && double_size(exponent) != 0lu) || (double_is_nan(exponent) && !is_one);
    let power = select(select(size, double_signed(size, base), is_odd), 1.0, is_one);
    return double_nan_if(has_no_root || takes_nan, power);
}

fn double_hypot(a: f64, b: f64) -> f64 {
    let larger = max(abs(a), abs(b));
    let ratio = min(abs(a), abs(b)) / larger;
    let size = double_nan_if(!are_ordered(a, b), select(larger * sqrt(1.0 + ratio * ratio), 0.0, larger == 0.0));
    return select(size, double_from(DOUBLE_INFINITY), double_is_infinite(a) || double_is_infinite(b));
}

// Long division of the mantissas.
fn double_fmod(a: f64, b: f64) -> f64 {
    let is_undefined = !double_is_finite(a) || double_is_nan(b) || double_size(b) == 0lu;
    if is_undefined || double_size(a) < double_size(b) {
        return double_nan_if(is_undefined, a);
    }
    let dividend = double_parts(a);
    let divisor = double_parts(b);
    var rest = dividend.whole % divisor.whole;
    for (var shift = dividend.exponent - divisor.exponent; shift > 0u; shift -= min(shift, 11u)) {
        rest = (rest << min(shift, 11u)) % divisor.whole;
    }
    return double_signed(double_scaled(f64(rest), i32(divisor.exponent) - 1075), a);
}

// erf(x) = 2 / sqrt(pi) * e^(-x²) * (x + 2x³ / 3 + 4x⁵ / 15 + ..), for an x within 1.5 of zero.
fn small_erf(x: f64) -> f64 {
    var sum = 1.0lf;
    for (var term = 0u; term < 25u; term++) { // unrolled
        sum = 1.0 + sum * x * x * (2.0 / f64(51u - 2u * term));
    }
    return 1.1283791670955126 * x * sum * double_exp(-x * x);
}

// erfc(x) from 1.5 on, by a continued fraction that is summed from its far end with no division.
fn large_erfc(size: f64) -> f64 {
    let x = min(size, 28.0);
    var fraction = vec2(2.0 * x * x + 201.0, 1.0);
    for (var term = 0u; term < 50u; term++) { // unrolled
        let level = f64(2u * (50u - term));
        fraction = vec2((2.0 * x * x + 2.0 * level - 3.0) * fraction.x - level * (level - 1.0) * fraction.y, fraction.x);
    }
    let upper = upper_digits(x);
    let bell = double_exp(-upper * upper) * double_exp((upper - x) * (upper + x));
    return 1.1283791670955126 * x * (fraction.y / fraction.x) * bell;
}

fn double_erf(x: f64) -> f64 {
    return double_keep_nan(x, select(double_signed(1.0 - large_erfc(abs(x)), x), small_erf(x), abs(x) < 1.5));
}

fn double_erfc(x: f64) -> f64 {
    let tail = large_erfc(abs(x));
    return double_keep_nan(x, select(select(tail, 2.0 - tail, x < 0.0), 1.0 - small_erf(x), abs(x) < 1.5));
}
