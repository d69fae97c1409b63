// Circular and hyperbolic functions of f64. It needs `double.wgsl`.

const DOUBLE_PI = 3.141592653589793lf;

// The fraction of a turn in a magnitude of at least 0.5, as two words of 64 bits with the high one
// first. It is worked out in integers, from those bits of 1 / 2pi that matter at this exponent.
fn double_fraction_of_turn(angle: f64) -> vec2<u64> {
    var bits = array(
        0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
        0x7f9458eau, 0xf7aef158u, 0x6dc91b8eu, 0x909374b8u, 0x01924bbau, 0x82746487u, 0x3f877ac7u, 0x2c4a69cfu,
        0xba208d7du, 0x4baed121u, 0x3a671c09u, 0xad17df90u, 0x4e64758eu, 0x60d4ce7du, 0x272117e2u, 0xef7e4a0eu,
        0xc7fe25ffu, 0xf7816603u, 0xfbcbc462u, 0xd6829b47u, 0xdb4d9fb3u, 0xc9f2c26du, 0xd3d18fd9u, 0xa797fa8bu,
        0x5d49eeb1u, 0xfaf97c5eu, 0xcf41ce7du, 0xe294a4bau, 0x9afed7ecu, 0x47e35742u, 0x1580cc11u, 0xbf1edaeau,
    );
    let parts = double_parts(angle);
    let first = clamp(parts.exponent, 1011u, 2046u) - 1011u;
    var words = array<u64, 6>();
    var before = 0lu;
    var carry = 0lu;
    for (var place = 0u; place < 6u; place++) { // unrolled
        let at = first / 32u + 5u - place;
        let window = (wide_word(Long(bits[at + 1u], bits[at])) << (first % 32u)) >> 32u;
        let low = window * (parts.whole & 0xfffffffflu);
        let sum = (low & 0xfffffffflu) + before * (parts.whole >> 32u) + carry;
        words[place] = sum & 0xfffffffflu;
        carry = (sum >> 32u) + (low >> 32u);
        before = window;
    }
    return vec2((words[5] << 32u) | words[4], (words[3] << 32u) | words[2]);
}

// sin(angle + quarters * pi / 2)
fn double_sine(angle: f64, quarters: u32) -> f64 {
    let is_small = abs(angle) < 0.75;
    let forwards = double_fraction_of_turn(angle);
    let fraction = select(forwards, ~forwards, angle < 0.0);
    let nearest = select((fraction.x + (1lu << 61u)) >> 62u, 0lu, is_small);
    let offset = vec2(fraction.x - (nearest << 62u), fraction.y);
    let is_behind = offset.x >= DOUBLE_SIGN;
    let distance = select(offset, ~offset, is_behind);
    let size = (f64(distance.x) + f64(distance.y) * 0x1p-64) * (DOUBLE_PI * 0x1p-63);
    let x = select(select(size, -size, is_behind), angle, is_small);
    var series = vec2(1.0lf);
    for (var term = 0u; term < 9u; term++) { // unrolled
        let power = f64(18u - 2u * term);
        series = 1.0 - series * x * x * (1.0 / (power * vec2(power + 1.0, power - 1.0)));
    }
    let quadrant = u32(nearest) + quarters;
    let value = select(x * series.x, series.y, quadrant % 2u == 1u);
    return double_nan_if(!double_is_finite(angle), select(value, -value, quadrant % 4u >= 2u));
}

// atan2
fn double_angle(y: f64, x: f64) -> f64 {
    let is_diagonal = double_size(x) == double_size(y);
    let slope = select(min(abs(x), abs(y)) / max(abs(x), abs(y)), f64(x != 0.0), is_diagonal);
    let is_turned = slope > 0.41421356;
    let t = select(slope, (slope - 1.0) / (slope + 1.0), is_turned);
    var sum = 0.0lf;
    for (var term = 0u; term < 21u; term++) { // unrolled
        sum = 1.0 / f64(41u - 2u * term) - sum * t * t;
    }
    var angle = t * sum + select(0.0, DOUBLE_PI / 4.0, is_turned);
    angle = select(angle, DOUBLE_PI / 2.0 - angle, abs(y) > abs(x));
    angle = select(angle, DOUBLE_PI - angle, bitcast<u64>(x) >= DOUBLE_SIGN);
    return double_nan_if(!are_ordered(x, y), double_signed(angle, y));
}

// e^x / 2, which is finite a little longer than e^x.
fn double_half_exp(x: f64) -> f64 {
    return select(0.5 * double_exp(x), 1.3591409142295225 * double_exp(x - 1.0), x > 700.0);
}

fn double_sinh(x: f64) -> f64 {
    let near = 0.5 * (small_expm1(x) - small_expm1(-x));
    return select(double_half_exp(x) - double_half_exp(-x), near, abs(x) < 0.5);
}

fn double_tanh(x: f64) -> f64 {
    let decay = double_expm1(-2.0 * abs(x));
    return double_keep_nan(x, double_signed(decay / (decay + 2.0), x));
}

fn double_asinh(x: f64) -> f64 {
    let size = abs(x);
    let near = double_log1p(size + x * x / (1.0 + sqrt(1.0 + x * x)));
    return double_signed(select(double_log(size) + LN_2_EXACTLY, near, size < 1e9), x);
}

fn double_acosh(x: f64) -> f64 {
    let excess = x - 1.0;
    let near = double_log1p(excess + double_sqrt(excess * (x + 1.0)));
    return double_nan_if(x < 1.0, select(double_log(x) + LN_2_EXACTLY, near, x < 1e9));
}
