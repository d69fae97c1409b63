// Every scalar function. `mod.rs` makes both devices' code from this table, `tensor/elementwise.rs`
// the methods, `tensor/derivatives.rs` the gradients, and `wasm/src/bindings/table.rs` the JS methods.
// A row is:
//
//     /// The method's doc comment.
//     method(operands) -> Yields;
//     Name { lanes: "WGSL over a, b, c", closure; ... } => [a gradient for each operand]
//
// A row may have several methods, or none. `x` is the tensor that a method is called on, and `Yields`
// says how the result's dtype follows from the operands'.
//
// Operands share one lane type, and the result has that type too. Truth is 1 and falsehood 0. The WGSL
// may call the functions in `shaders/wgsl/parts`, where `long.wgsl` makes up for its lack of `i64`,
// and `double.wgsl` and `complex.wgsl` have those for `f64` and `c64`.
//
// A gradient is written in tensor ops, over `g`, the gradient of the result, and any of the operands
// `a` and `b` and the result `y`. What it names stays in memory until the backward pass. A function
// that never gives floats has none. For `c64` it is the derivative all the same, and is conjugated later.

functions! {
    unary {
        Identity { f32, f64, c64, i32, u32, i64: "a", |a| a; } => [|g| Ok(g.clone())]

        /// `-x`
        neg(x) -> Same;
        Neg {
            f32, f64, c64: "-a", |a| -a;
            i32: "0 - a", |a| a.wrapping_neg();
            i64: "long_neg(a)", |a| a.wrapping_neg();
        } => [|g| g.neg()]

        Abs {
            f32, f64: "abs(a)", |a| a.abs();
            i32: "abs(a)", |a| a.wrapping_abs();
            i64: "long_abs(a)", |a| a.wrapping_abs();
            u32: "a", |a| a;
        } => [|g, a| g.mul(a.sign()?)]

        /// `e^x`
        exp(x) -> Float;
        Exp {
            f32: "exp(a)", |a| math::exp(a);
            f64: "double_exp(a)", |a| a.exp();
            c64: "complex_exp(a)", |a| a.exp();
        } => [|g, y| g.mul(y)]

        /// The natural logarithm.
        log(x) -> Float;
        Log {
            f32: "safe_log(a, log(a))", |a| libm::logf(a);
            f64: "double_log(a)", |a| a.ln();
            c64: "complex_log(a)", |a| a.ln();
        } => [|g, a| g.div(a)]

        /// The square root.
        sqrt(x) -> Float;
        Sqrt {
            f32: "sqrt(a)", |a| a.sqrt();
            f64: "double_sqrt(a)", |a| a.sqrt();
            c64: "complex_sqrt(a)", |a| complex::sqrt(a);
        } => [|g, y| g.div(y.mul(2)?)]

        /// `1 / sqrt(x)`
        rsqrt(x) -> Float;
        Rsqrt {
            f32: "inverseSqrt(a)", |a| 1.0 / a.sqrt();
            f64: "1.0 / double_sqrt(a)", |a| 1.0 / a.sqrt();
            c64: "complex_div(Complex(1.0, 0.0), complex_sqrt(a))",
                |a| complex::div(c64::ONE, complex::sqrt(a));
        } => [|g, y| g.mul(y.square()?.mul(y)?.mul(-0.5)?)]

        /// The hyperbolic tangent.
        tanh(x) -> Float;
        Tanh {
            f32: "safe_tanh(a)", |a| math::tanh(a);
            f64: "double_tanh(a)", |a| a.tanh();
            c64: "complex_tanh(a)", |a| complex::tanh(a);
        } => [|g, y| g.mul(one_less_square(y)?)]

        /// `1 / (1 + e^-x)`
        sigmoid(x) -> Float;
        Sigmoid {
            f32: "sigmoid(a)", |a| math::sigmoid(a);
            f64: "select(double_exp(a), 1.0, a >= 0.0) / (1.0 + double_exp(-abs(a)))",
                |a| (if a >= 0.0 { 1.0 } else { a.exp() }) / (1.0 + (-a.abs()).exp());
        } => [|g, y| g.mul(y.rsub(1)?.mul(y)?)]

        /// The error function.
        erf(x) -> Float;
        Erf {
            f32: "erf(a)", |a| math::erf(a);
            f64: "double_erf(a)", |a| libm::erf(a);
        } => [|g, a| g.mul(bell(a)?)]

        /// `1 - erf(x)`
        erfc(x) -> Float;
        Erfc {
            f32: "erfc(a)", |a| libm::erfcf(a);
            f64: "double_erfc(a)", |a| libm::erfc(a);
        } => [|g, a| g.mul(bell(a)?)?.neg()]

        /// `e^x - 1`, accurate near zero.
        expm1(x) -> Float;
        Expm1 {
            f32: "expm1(a)", |a| libm::expm1f(a);
            f64: "double_expm1(a)", |a| a.exp_m1();
        } => [|g, a| g.mul(a.exp()?)]

        /// `2^x`
        exp2(x) -> Float;
        Exp2 {
            f32: "exp2(a)", |a| libm::exp2f(a);
            f64: "double_exp2(a)", |a| a.exp2();
        } => [|g, y| g.mul(y)?.mul(LN_2)]

        /// `log(1 + x)`, accurate near zero.
        log1p(x) -> Float;
        Log1p {
            f32: "log1p(a)", |a| libm::log1pf(a);
            f64: "double_log1p(a)", |a| a.ln_1p();
        } => [|g, a| g.div(a.add(1)?)]

        /// The logarithm to base 2.
        log2(x) -> Float;
        Log2 {
            f32: "safe_log(a, log2(a))", |a| libm::log2f(a);
            f64: "double_log2(a)", |a| a.log2();
        } => [|g, a| g.div(a.mul(LN_2)?)]

        /// The sine.
        sin(x) -> Float;
        Sin {
            f32: "sine_after_quarters(a, 0u)", |a| libm::sinf(a);
            f64: "double_sine(a, 0u)", |a| a.sin();
            c64: "turned(complex_sinh(-turned(a)))", |a| a.sin();
        } => [|g, a| g.mul(a.cos()?)]

        /// The cosine.
        cos(x) -> Float;
        Cos {
            f32: "sine_after_quarters(a, 1u)", |a| libm::cosf(a);
            f64: "double_sine(a, 1u)", |a| a.cos();
            c64: "complex_cosh(turned(a))", |a| a.cos();
        } => [|g, a| g.mul(a.sin()?)?.neg()]

        /// The tangent.
        tan(x) -> Float;
        Tan {
            f32: "sine_after_quarters(a, 0u) / sine_after_quarters(a, 1u)", |a| libm::tanf(a);
            f64: "double_sine(a, 0u) / double_sine(a, 1u)", |a| a.tan();
            c64: "turned(complex_tanh(-turned(a)))", |a| c64::I * complex::tanh(-c64::I * a);
        } => [|g, y| g.mul(y.square()?.add(1)?)]

        /// The inverse sine.
        asin(x) -> Float;
        Asin {
            f32: "angle_of(a, sqrt((1.0 - a) * (1.0 + a)))", |a| libm::asinf(a);
            f64: "double_angle(a, double_sqrt((1.0 - a) * (1.0 + a)))", |a| a.asin();
        } => [|g, a| g.mul(one_less_square(a)?.rsqrt()?)]

        /// The inverse cosine.
        acos(x) -> Float;
        Acos {
            f32: "angle_of(sqrt((1.0 - a) * (1.0 + a)), a)", |a| libm::acosf(a);
            f64: "double_angle(double_sqrt((1.0 - a) * (1.0 + a)), a)", |a| a.acos();
        } => [|g, a| g.mul(one_less_square(a)?.rsqrt()?)?.neg()]

        /// The hyperbolic sine.
        sinh(x) -> Float;
        Sinh {
            f32: "safe_sinh(a)", |a| libm::sinhf(a);
            f64: "double_sinh(a)", |a| a.sinh();
            c64: "complex_sinh(a)", |a| a.sinh();
        } => [|g, a| g.mul(a.cosh()?)]

        /// The hyperbolic cosine.
        cosh(x) -> Float;
        Cosh {
            f32: "half_exp(a) + half_exp(-a)", |a| libm::coshf(a);
            f64: "double_half_exp(a) + double_half_exp(-a)", |a| a.cosh();
            c64: "complex_cosh(a)", |a| a.cosh();
        } => [|g, a| g.mul(a.sinh()?)]

        /// The inverse hyperbolic sine.
        asinh(x) -> Float;
        Asinh {
            f32: "safe_asinh(a)", |a| libm::asinhf(a);
            f64: "double_asinh(a)", |a| libm::asinh(a);
        } => [|g, a| g.div(a.hypot(1)?)]

        /// The inverse hyperbolic cosine.
        acosh(x) -> Float;
        Acosh {
            f32: "safe_acosh(a)", |a| if a < 1.0 { f32::NAN } else { libm::acoshf(a) };
            f64: "double_acosh(a)", |a| if a < 1.0 { f64::NAN } else { libm::acosh(a) };
        } => [|g, a| g.mul(a.sub(1)?.mul(a.add(1)?)?.rsqrt()?)]

        /// The inverse hyperbolic tangent.
        atanh(x) -> Float;
        Atanh {
            f32: "0.5 * (log1p(a) - log1p(-a))", |a| libm::atanhf(a);
            f64: "0.5 * (double_log1p(a) - double_log1p(-a))", |a| libm::atanh(a);
        } => [|g, a| g.div(one_less_square(a)?)]

        /// Rounds down.
        floor(x) -> Same;
        Floor { f32, f64: "floor(a)", |a| a.floor(); i32, u32, i64: "a", |a| a; } => [|g| zero(g)]

        /// Rounds up.
        ceil(x) -> Same;
        Ceil { f32, f64: "ceil(a)", |a| a.ceil(); i32, u32, i64: "a", |a| a; } => [|g| zero(g)]

        /// Rounds towards zero.
        trunc(x) -> Same;
        Trunc { f32, f64: "trunc(a)", |a| a.trunc(); i32, u32, i64: "a", |a| a; } => [|g| zero(g)]

        Round {
            f32, f64: "round(a)", |a| a.round_ties_even();
            i32, u32, i64: "a", |a| a;
        } => [|g| zero(g)]

        /// -1, 0 or 1.
        sign(x) -> Same;
        Sign {
            f32: "f32(a > 0.0) - f32(a < 0.0)", |a| f32::from(a > 0.0) - f32::from(a < 0.0);
            i32: "sign(a)", |a| a.signum();
            i64: "select(long_of_bool(long_is_nonzero(a)), ~Long(), long_is_negative(a))",
                |a| a.signum();
            u32: "a != 0", |a| a != 0;
            f64: "f64(a > 0.0) - f64(a < 0.0)", |a| f64::from(a > 0.0) - f64::from(a < 0.0);
        } => [|g| zero(g)]

        /// `max(x, 0)`
        relu(x) -> Same;
        Relu {
            f32: "keep_nan(a, max(a, 0.0))", |a| if a < 0.0 { 0.0 } else { a };
            i32: "max(a, 0)", |a| a.max(0);
            i64: "select(a, Long(), long_is_negative(a))", |a| a.max(0);
            u32: "a", |a| a;
            f64: "double_keep_nan(a, max(a, 0.0))", |a| if a < 0.0 { 0.0 } else { a };
        } => [|g, y| if_positive(y, g)]

        Conj { c64: "Complex(a.x, -a.y)", |a| a.conj(); } => [|g| g.conj()]

        // The imaginary part, as the real one.
        Imag { c64: "Complex(a.y, 0.0)", |a| c64::from(a.im); } => [|g| Tensor::complex(&g.real()?.zeros_like(), &g.real()?)]

        // The two words of a number that orders as the element does.
        LowKey { f64: "double_sort_key(a).x", |a| f64::from(integer::double_sort_key(a) as u32); } => []

        HighKey {
            f64: "double_sort_key(a).y", |a| f64::from((integer::double_sort_key(a) >> 32) as u32);
        } => []

        // Here and in the comparisons the bits decide, since fast math assumes that all is finite.
        IsFinite {
            f32: "magnitude_bits(a) < INFINITY_BITS", |a| a.is_finite();
            f64: "double_is_finite(a)", |a| a.is_finite();
            c64: "complex_of_bool(max(magnitude_bits(a.x), magnitude_bits(a.y)) < INFINITY_BITS)",
                |a| a.is_finite();
        } => []

        IsInfinite {
            f32: "magnitude_bits(a) == INFINITY_BITS", |a| a.is_infinite();
            f64: "double_is_infinite(a)", |a| a.is_infinite();
            c64: "complex_of_bool(magnitude_bits(a.x) == INFINITY_BITS || magnitude_bits(a.y) == INFINITY_BITS)",
                |a| a.re.is_infinite() || a.im.is_infinite();
        } => []
    }

    binary {
        /// `self + other`
        add(x, other) -> Same;
        Add {
            f32, f64, c64: "a + b", |a, b| a + b;
            i32, u32: "a + b", |a, b| a.wrapping_add(b);
            i64: "long_add(a, b)", |a, b| a.wrapping_add(b);
        } => [|g| Ok(g.clone()), |g| Ok(g.clone())]

        /// `self - other`
        sub(x, other) -> Same;
        /// `other - self`
        rsub(other, x) -> Same;
        Sub {
            f32, f64, c64: "a - b", |a, b| a - b;
            i32, u32: "a - b", |a, b| a.wrapping_sub(b);
            i64: "long_sub(a, b)", |a, b| a.wrapping_sub(b);
        } => [|g| Ok(g.clone()), |g| g.neg()]

        /// `self * other`
        mul(x, other) -> Same;
        Mul {
            f32, f64: "a * b", |a, b| a * b;
            i32, u32: "a * b", |a, b| a.wrapping_mul(b);
            i64: "long_mul(a, b)", |a, b| a.wrapping_mul(b);
            c64: "complex_mul(a, b)", |a, b| a * b;
        } => [|g, b| g.mul(b), |g, a| g.mul(a)]

        Div {
            f32, f64: "a / b", |a, b| a / b;
            c64: "complex_div(a, b)", |a, b| complex::div(a, b);
        } => [|g, b| g.div(b), |g, a, b| g.mul(a.div(b)?.div(b)?)?.neg()]

        // An integer divided by zero gives zero, and so does the remainder.
        TruncDiv {
            f32: "truncated_quotient(a, b)", |a, b| (a / b).trunc();
            i32: "select(a / select(b, 1, b == 0 || b == -1), a * b, b == 0 || b == -1)",
                |a, b| if b == 0 { 0 } else { a.wrapping_div(b) };
            u32: "select(a / max(b, 1), 0, b == 0)", |a, b| a.checked_div(b).unwrap_or(0);
            i64: "long_quotient(a, b)", |a, b| if b == 0 { 0 } else { a.wrapping_div(b) };
            f64: "trunc(a / b)", |a, b| (a / b).trunc();
        } => [|g| zero(g), |g| zero(g)]

        Fmod {
            f32: "exact_fmod(a, b)", |a, b| a % b;
            i32: "select(1, -1, a < 0) * i32(u32(abs(a)) % max(u32(abs(b)), 1))",
                |a, b| a.checked_rem(b).unwrap_or(0);
            u32: "a % max(b, 1)", |a, b| a.checked_rem(b).unwrap_or(0);
            i64: "select(Long(), long_sub(a, long_mul(long_quotient(a, b), b)), long_is_nonzero(b))",
                |a, b| a.checked_rem(b).unwrap_or(0);
            f64: "double_fmod(a, b)", |a, b| a % b;
        } => [|g| Ok(g.clone()), |g, a, b| g.mul(a.div_trunc(b)?)?.neg()]

        Pow {
            f32: "safe_pow(a, b)", |a, b| libm::powf(a, b);
            i32: "select(0, i32(integer_pow(u32(a), u32(b))), b >= 0 || abs(a) == 1)",
                |a, b| if b >= 0 || a.unsigned_abs() == 1 { a.wrapping_pow(b.cast_unsigned()) } else { 0 };
            u32: "integer_pow(a, b)", |a, b| a.wrapping_pow(b);
            i64: "long_pow(a, b)", |a, b| integer::long_pow(a, b);
            f64: "double_pow(a, b)", |a, b| a.powf(b);
            c64: "complex_pow(a, b)", |a, b| complex::pow(a, b);
        } => [
            |g, a, b| g.mul(b)?.mul(a.pow(b.eq(0)?.where_cond(0, b.sub(1)?)?)?),
            |g, a, b, y| g.mul(y)?.mul(a.eq(0)?.logical_and(&b.real()?.ge(0)?)?.where_cond(1, a)?.log()?),
        ]

        // The gradient of ReLU. As a comparison and a select, it would take three times as long.
        IfPositive {
            f32, f64: "select(b, 0.0, a <= 0.0)", |a, b| if a <= 0.0 { 0.0 } else { b };
        } => [|g| zero(g), |g, a| if_positive(a, g)]

        /// The angle of the point `(other, self)`.
        atan2(x, other) -> Float;
        Atan2 {
            f32: "angle_of(a, b)", |a, b| libm::atan2f(a, b);
            f64: "double_angle(a, b)", |a, b| a.atan2(b);
        } => [
            |g, a, b| per_squared_radius(&g.mul(b)?, a, b),
            |g, a, b| per_squared_radius(&g.mul(a.neg()?)?, a, b),
        ]

        /// `sqrt(self² + other²)`
        hypot(x, other) -> Float;
        Hypot {
            f32: "hypot(a, b)", |a, b| libm::hypotf(a, b);
            f64: "double_hypot(a, b)", |a, b| a.hypot(b);
        } => [|g, a, y| g.mul(a.div(y)?), |g, b, y| g.mul(b.div(y)?)]

        /// The larger of the two, or NaN if either is.
        maximum(x, other) -> Same;
        Maximum {
            f32: "keep_nan(a, keep_nan(b, max(a, b)))", |a, b| math::maximum(a, b);
            i32, u32: "max(a, b)", |a, b| a.max(b);
            i64: "select(a, b, long_less(a, b))", |a, b| a.max(b);
            f64: "double_keep_nan(a, double_keep_nan(b, max(a, b)))",
                |a, b| if a > b || a.is_nan() { a } else { b };
        } => [|g, a, b| unless_below(a, b, g), |g, a, b| unless_below(b, a, g)]

        /// The smaller of the two, or NaN if either is.
        minimum(x, other) -> Same;
        Minimum {
            f32: "keep_nan(a, keep_nan(b, min(a, b)))", |a, b| math::minimum(a, b);
            i32, u32: "min(a, b)", |a, b| a.min(b);
            i64: "select(b, a, long_less(a, b))", |a, b| a.min(b);
            f64: "double_keep_nan(a, double_keep_nan(b, min(a, b)))",
                |a, b| if a < b || a.is_nan() { a } else { b };
        } => [|g, a, b| unless_below(b, a, g), |g, a, b| unless_below(a, b, g)]

        /// `self & other`
        bitwise_and(x, other) -> Same;
        And { i32, u32, i64: "a & b", |a, b| a & b; } => []

        /// `self | other`
        bitwise_or(x, other) -> Same;
        Or { i32, u32, i64: "a | b", |a, b| a | b; } => []

        /// `self ^ other`
        bitwise_xor(x, other) -> Same;
        Xor { i32, u32, i64: "a ^ b", |a, b| a ^ b; } => []

        /// `self << other`. A count that is negative, or at least the width, shifts every bit out.
        bitwise_left_shift(x, other) -> Same;
        Shl {
            i32: "select(0, a << u32(b), u32(b) < 32)", |a, b| a.unbounded_shl(b.cast_unsigned());
            u32: "select(0, a << b, b < 32)", |a, b| a.unbounded_shl(b);
            i64: "long_shl(a, shift_count(b))", |a, b| a.unbounded_shl(b.try_into().unwrap_or(64));
        } => []

        /// `self >> other`, which keeps the sign. A count that is negative, or at least the width,
        /// shifts every bit out.
        bitwise_right_shift(x, other) -> Same;
        Shr {
            i32: "a >> min(u32(b), 31)", |a, b| a.unbounded_shr(b.cast_unsigned());
            u32: "select(0, a >> b, b < 32)", |a, b| a.unbounded_shr(b);
            i64: "long_shr(a, shift_count(b))", |a, b| a.unbounded_shr(b.try_into().unwrap_or(64));
        } => []

        // The real parts of both, as one number.
        Pair { c64: "Complex(a.x, b.x)", |a, b| c64::new(a.re, b.re); } => [|g| g.real(), |g| g.imag()]

        MulHigh {
            u32: "high_product(a, b)", |a, b| ((u64::from(a) * u64::from(b)) >> 32) as u32;
        } => []

        /// `self == other`
        eq(x, other) -> Bool;
        Eq {
            f32: "a == b && !is_nan(a) && !is_nan(b)", |a, b| a == b;
            i32, u32: "a == b", |a, b| a == b;
            i64: "long_of_bool(all(a == b))", |a, b| a == b;
            f64: "a == b && are_ordered(a, b)", |a, b| a == b;
            c64: "complex_of_bool(complex_eq(a, b))", |a, b| a == b;
        } => []

        /// `self != other`
        ne(x, other) -> Bool;
        Ne {
            f32: "a != b || is_nan(a) || is_nan(b)", |a, b| a != b;
            i32, u32: "a != b", |a, b| a != b;
            i64: "long_of_bool(any(a != b))", |a, b| a != b;
            f64: "a != b || !are_ordered(a, b)", |a, b| a != b;
            c64: "complex_of_bool(!complex_eq(a, b))", |a, b| a != b;
        } => []

        /// `self < other`
        lt(x, other) -> Bool;
        /// `self > other`
        gt(other, x) -> Bool;
        Lt {
            f32: "a < b && !is_nan(a) && !is_nan(b)", |a, b| a < b;
            i32, u32: "a < b", |a, b| a < b;
            i64: "long_of_bool(long_less(a, b))", |a, b| a < b;
            f64: "a < b && are_ordered(a, b)", |a, b| a < b;
        } => []

        /// `self <= other`
        le(x, other) -> Bool;
        /// `self >= other`
        ge(other, x) -> Bool;
        Le {
            f32: "a <= b && !is_nan(a) && !is_nan(b)", |a, b| a <= b;
            i32, u32: "a <= b", |a, b| a <= b;
            i64: "long_of_bool(!long_less(b, a))", |a, b| a <= b;
            f64: "a <= b && are_ordered(a, b)", |a, b| a <= b;
        } => []
    }

    ternary {
        Threefry { u32: "threefry(a, b, c)", |a, b, c| integer::threefry(a, b, c); } => []

        Select {
            f32, f64: "select(c, b, a != 0.0)", |a, b, c| if a != 0.0 { b } else { c };
            i32, u32: "select(c, b, a != 0)", |a, b, c| if a != 0 { b } else { c };
            i64: "select(c, b, long_is_nonzero(a))", |a, b, c| if a != 0 { b } else { c };
            c64: "select(c, b, a.x != 0.0)", |a, b, c| if a.re != 0.0 { b } else { c };
        } => [|g| zero(g), |g, a| a.where_cond(g, 0), |g, a| a.where_cond(0, g)]
    }
}
