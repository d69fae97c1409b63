// Functions of complex numbers.

// The real part, and the imaginary one.
alias Complex = vec2<f32>;

fn complex_of_bool(value: bool) -> Complex {
    return Complex(f32(value), 0.0);
}

fn complex_eq(a: Complex, b: Complex) -> bool {
    return all(a == b) && !(is_nan(a.x) || is_nan(a.y) || is_nan(b.x) || is_nan(b.y));
}

// Times i.
fn turned(a: Complex) -> Complex {
    return Complex(-a.y, a.x);
}

fn complex_mul(a: Complex, b: Complex) -> Complex {
    return a.x * b + a.y * turned(b);
}

// Scaled by the divisor's larger part, so that no square overflows.
fn complex_div(a: Complex, b: Complex) -> Complex {
    let scale = max(abs(b.x), abs(b.y));
    let unit = b / scale;
    return select(complex_mul(a, Complex(unit.x, -unit.y)) / dot(unit, unit), a, scale == 0.0) / scale;
}

fn on_circle(angle: f32) -> Complex {
    return Complex(sine_after_quarters(angle, 1u), sine_after_quarters(angle, 0u));
}

fn complex_exp(a: Complex) -> Complex {
    return select(exp(a.x) * on_circle(a.y), Complex(exp(a.x), a.y), magnitude_bits(a.y) == 0u);
}

fn complex_log(a: Complex) -> Complex {
    let size = hypot(a.x, a.y);
    return Complex(safe_log(size, log(size)), angle_of(a.y, a.x));
}

// The root with no negative real part.
fn complex_sqrt(a: Complex) -> Complex {
    let larger = sqrt(0.5 * hypot(a.x, a.y) + 0.5 * abs(a.x));
    let smaller = select(0.5 * abs(a.y) / larger, 0.0, larger == 0.0);
    let sizes = select(Complex(larger, smaller), Complex(smaller, larger), a.x < 0.0);
    return Complex(sizes.x, with_sign_of(sizes.y, a.y));
}

// Small whole exponents are multiplied out, so that exact results stay exact.
fn complex_pow(base: Complex, exponent: Complex) -> Complex {
    if exponent.y == 0.0 && floor(exponent.x) == exponent.x && abs(exponent.x) <= 32.0 {
        var power = Complex(1.0, 0.0);
        var square = select(base, complex_div(power, base), exponent.x < 0.0);
        for (var rest = u32(abs(exponent.x)); rest > 0u; rest /= 2u) {
            power = select(power, complex_mul(power, square), rest % 2u == 1u);
            square = complex_mul(square, square);
        }
        return power;
    }
    let is_zero = complex_eq(base, Complex()) && exponent.x > 0.0;
    return select(complex_exp(complex_mul(exponent, complex_log(base))), base, is_zero);
}

fn complex_sinh(a: Complex) -> Complex {
    return Complex(safe_sinh(a.x), half_exp(a.x) + half_exp(-a.x)) * on_circle(a.y);
}

fn complex_cosh(a: Complex) -> Complex {
    return Complex(half_exp(a.x) + half_exp(-a.x), safe_sinh(a.x)) * on_circle(a.y);
}

fn complex_tanh(a: Complex) -> Complex {
    return select(complex_div(complex_sinh(a), complex_cosh(a)), Complex(sign(a.x), 0.0), abs(a.x) > 20.0);
}
