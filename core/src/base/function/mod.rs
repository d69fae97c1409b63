//! The table of scalar functions. A row gives both devices' versions, side by side.

mod integer;
mod lanes;
pub(crate) mod math;

pub(crate) use integer::sort_key;
pub(crate) use lanes::{Number, elements, elements_mut};
use lanes::{binary, ternary, unary};

use crate::base::Lane;

/// Each row is `Name: arity { lanes: "WGSL over a, b, c", closure; ... }`. Operands share one lane
/// type, and the result has that type too. Truth is 1 and falsehood 0. WGSL has no `i64`, so those
/// rows call `shaders/wgsl/parts/long.wgsl`.
macro_rules! functions {
    ($($name:ident: $arity:ident { $($($lane:ident),+: $wgsl:literal, $rust:expr;)+ })+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Function {
            $($name),+
        }

        impl Function {
            /// The WGSL expression, or `None` if the function is not defined for the lane.
            pub fn wgsl(self, lane: Lane) -> Option<&'static str> {
                match (self, lane) {
                    $($((Self::$name, $(<$lane as Number>::LANE)|+) => Some($wgsl),)+)+
                    _ => None,
                }
            }

            /// Applies the function across slices. It is inlined so that the caller's SIMD
            /// features apply.
            #[inline(always)]
            #[allow(clippy::redundant_closure, reason = "only a closure can be marked for inlining")]
            pub fn apply(self, lane: Lane, out: &mut [u32], operands: [&[u32]; 3]) {
                match (self, lane) {
                    $($($((Self::$name, <$lane as Number>::LANE) => {
                        $arity::<$lane, _>(out, operands, #[inline(always)] $rust)
                    })+)+)+
                    _ => unreachable!("the tensor API refuses {self:?} on {lane:?}"),
                }
            }
        }
    };
}

functions! {
    Identity: unary { f32, i32, u32, i64: "a", |a| a; }
    Neg: unary {
        f32: "-a", |a| -a;
        i32: "0 - a", |a| a.wrapping_neg();
        i64: "long_neg(a)", |a| a.wrapping_neg();
    }
    Abs: unary {
        f32: "abs(a)", |a| a.abs();
        i32: "abs(a)", |a| a.wrapping_abs();
        i64: "long_abs(a)", |a| a.wrapping_abs();
        u32: "a", |a| a;
    }
    Exp: unary { f32: "exp(a)", |a| math::exp(a); }
    Log: unary { f32: "log_at_zero(a, log(a))", |a| libm::logf(a); }
    Sqrt: unary { f32: "sqrt(a)", |a| a.sqrt(); }
    Rsqrt: unary { f32: "inverseSqrt(a)", |a| 1.0 / a.sqrt(); }
    Tanh: unary { f32: "safe_tanh(a)", |a| math::tanh(a); }
    Sigmoid: unary { f32: "sigmoid(a)", |a| math::sigmoid(a); }
    Erf: unary { f32: "erf(a)", |a| math::erf(a); }

    Erfc: unary { f32: "erfc(a)", |a| libm::erfcf(a); }
    Expm1: unary { f32: "expm1(a)", |a| libm::expm1f(a); }
    Exp2: unary { f32: "exp2(a)", |a| libm::exp2f(a); }
    Log1p: unary { f32: "log1p(a)", |a| libm::log1pf(a); }
    Log2: unary { f32: "log_at_zero(a, log2(a))", |a| libm::log2f(a); }
    Sin: unary { f32: "sine_after_quarters(a, 0u)", |a| libm::sinf(a); }
    Cos: unary { f32: "sine_after_quarters(a, 1u)", |a| libm::cosf(a); }
    Tan: unary { f32: "sine_after_quarters(a, 0u) / sine_after_quarters(a, 1u)", |a| libm::tanf(a); }
    Asin: unary { f32: "angle_of(a, sqrt((1.0 - a) * (1.0 + a)))", |a| libm::asinf(a); }
    Acos: unary { f32: "angle_of(sqrt((1.0 - a) * (1.0 + a)), a)", |a| libm::acosf(a); }
    Sinh: unary { f32: "safe_sinh(a)", |a| libm::sinhf(a); }
    Cosh: unary { f32: "half_exp(a) + half_exp(-a)", |a| libm::coshf(a); }
    Asinh: unary { f32: "safe_asinh(a)", |a| libm::asinhf(a); }
    Acosh: unary { f32: "safe_acosh(a)", |a| if a < 1.0 { f32::NAN } else { libm::acoshf(a) }; }
    Atanh: unary { f32: "0.5 * (log1p(a) - log1p(-a))", |a| libm::atanhf(a); }
    Floor: unary { f32: "floor(a)", |a| a.floor(); i32, u32, i64: "a", |a| a; }
    Ceil: unary { f32: "ceil(a)", |a| a.ceil(); i32, u32, i64: "a", |a| a; }
    Trunc: unary { f32: "trunc(a)", |a| a.trunc(); i32, u32, i64: "a", |a| a; }
    Round: unary { f32: "round(a)", |a| a.round_ties_even(); i32, u32, i64: "a", |a| a; }
    Sign: unary {
        f32: "f32(a > 0.0) - f32(a < 0.0)", |a| f32::from(a > 0.0) - f32::from(a < 0.0);
        i32: "sign(a)", |a| a.signum();
        i64: "select(long_of_bool(long_is_nonzero(a)), ~Long(), long_is_negative(a))", |a| a.signum();
        u32: "a != 0", |a| a != 0;
    }
    Relu: unary {
        f32: "keep_nan(a, max(a, 0.0))", |a| if a < 0.0 { 0.0 } else { a };
        i32: "max(a, 0)", |a| a.max(0);
        i64: "select(a, Long(), long_is_negative(a))", |a| a.max(0);
        u32: "a", |a| a;
    }
    // Here and in the comparisons the bits decide, since fast math assumes that all is finite.
    IsFinite: unary { f32: "magnitude_bits(a) < INFINITY_BITS", |a| a.is_finite(); }
    IsInfinite: unary { f32: "magnitude_bits(a) == INFINITY_BITS", |a| a.is_infinite(); }

    Add: binary {
        f32: "a + b", |a, b| a + b;
        i32, u32: "a + b", |a, b| a.wrapping_add(b);
        i64: "long_add(a, b)", |a, b| a.wrapping_add(b);
    }
    Sub: binary {
        f32: "a - b", |a, b| a - b;
        i32, u32: "a - b", |a, b| a.wrapping_sub(b);
        i64: "long_sub(a, b)", |a, b| a.wrapping_sub(b);
    }
    Mul: binary {
        f32: "a * b", |a, b| a * b;
        i32, u32: "a * b", |a, b| a.wrapping_mul(b);
        i64: "long_mul(a, b)", |a, b| a.wrapping_mul(b);
    }
    Div: binary { f32: "a / b", |a, b| a / b; }
    // An integer divided by zero gives zero, and so does the remainder.
    TruncDiv: binary {
        f32: "truncated_quotient(a, b)", |a, b| (a / b).trunc();
        i32: "select(a / select(b, 1, b == 0 || b == -1), a * b, b == 0 || b == -1)",
            |a, b| if b == 0 { 0 } else { a.wrapping_div(b) };
        u32: "select(a / max(b, 1), 0, b == 0)", |a, b| a.checked_div(b).unwrap_or(0);
        i64: "long_quotient(a, b)", |a, b| if b == 0 { 0 } else { a.wrapping_div(b) };
    }
    Fmod: binary {
        f32: "exact_fmod(a, b)", |a, b| a % b;
        i32: "select(1, -1, a < 0) * i32(u32(abs(a)) % max(u32(abs(b)), 1))",
            |a, b| a.checked_rem(b).unwrap_or(0);
        u32: "a % max(b, 1)", |a, b| a.checked_rem(b).unwrap_or(0);
        i64: "select(Long(), long_sub(a, long_mul(long_quotient(a, b), b)), long_is_nonzero(b))",
            |a, b| a.checked_rem(b).unwrap_or(0);
    }
    Pow: binary {
        f32: "safe_pow(a, b)", |a, b| libm::powf(a, b);
        i32: "select(0, i32(integer_pow(u32(a), u32(b))), b >= 0 || abs(a) == 1)",
            |a, b| if b >= 0 || a.unsigned_abs() == 1 { a.wrapping_pow(b.cast_unsigned()) } else { 0 };
        u32: "integer_pow(a, b)", |a, b| a.wrapping_pow(b);
        i64: "long_pow(a, b)", |a, b| integer::long_pow(a, b);
    }
    // The gradient of ReLU. As a comparison and a select, it would take three times as long.
    IfPositive: binary { f32: "select(b, 0.0, a <= 0.0)", |a, b| if a <= 0.0 { 0.0 } else { b }; }
    Atan2: binary { f32: "angle_of(a, b)", |a, b| libm::atan2f(a, b); }
    Hypot: binary { f32: "hypot(a, b)", |a, b| libm::hypotf(a, b); }
    Maximum: binary {
        f32: "keep_nan(a, keep_nan(b, max(a, b)))", |a, b| math::maximum(a, b);
        i32, u32: "max(a, b)", |a, b| a.max(b);
        i64: "select(a, b, long_less(a, b))", |a, b| a.max(b);
    }
    Minimum: binary {
        f32: "keep_nan(a, keep_nan(b, min(a, b)))", |a, b| math::minimum(a, b);
        i32, u32: "min(a, b)", |a, b| a.min(b);
        i64: "select(b, a, long_less(a, b))", |a, b| a.min(b);
    }

    And: binary { i32, u32, i64: "a & b", |a, b| a & b; }
    Or: binary { i32, u32, i64: "a | b", |a, b| a | b; }
    Xor: binary { i32, u32, i64: "a ^ b", |a, b| a ^ b; }
    Shl: binary {
        i32: "select(0, a << u32(b), u32(b) < 32)", |a, b| a.unbounded_shl(b.cast_unsigned());
        u32: "select(0, a << b, b < 32)", |a, b| a.unbounded_shl(b);
        i64: "long_shl(a, shift_count(b))", |a, b| a.unbounded_shl(b.try_into().unwrap_or(64));
    }
    Shr: binary {
        i32: "a >> min(u32(b), 31)", |a, b| a.unbounded_shr(b.cast_unsigned());
        u32: "select(0, a >> b, b < 32)", |a, b| a.unbounded_shr(b);
        i64: "long_shr(a, shift_count(b))", |a, b| a.unbounded_shr(b.try_into().unwrap_or(64));
    }
    MulHigh: binary { u32: "high_product(a, b)", |a, b| ((u64::from(a) * u64::from(b)) >> 32) as u32; }
    Threefry: ternary { u32: "threefry(a, b, c)", |a, b, c| integer::threefry(a, b, c); }

    Eq: binary {
        f32: "a == b && !is_nan(a) && !is_nan(b)", |a, b| a == b;
        i32, u32: "a == b", |a, b| a == b;
        i64: "long_of_bool(all(a == b))", |a, b| a == b;
    }
    Ne: binary {
        f32: "a != b || is_nan(a) || is_nan(b)", |a, b| a != b;
        i32, u32: "a != b", |a, b| a != b;
        i64: "long_of_bool(any(a != b))", |a, b| a != b;
    }
    Lt: binary {
        f32: "a < b && !is_nan(a) && !is_nan(b)", |a, b| a < b;
        i32, u32: "a < b", |a, b| a < b;
        i64: "long_of_bool(long_less(a, b))", |a, b| a < b;
    }
    Le: binary {
        f32: "a <= b && !is_nan(a) && !is_nan(b)", |a, b| a <= b;
        i32, u32: "a <= b", |a, b| a <= b;
        i64: "long_of_bool(!long_less(b, a))", |a, b| a <= b;
    }

    Select: ternary {
        f32: "select(c, b, a != 0.0)", |a, b, c| if a != 0.0 { b } else { c };
        i32, u32: "select(c, b, a != 0)", |a, b, c| if a != 0 { b } else { c };
        i64: "select(c, b, long_is_nonzero(a))", |a, b, c| if a != 0 { b } else { c };
    }
}

impl Function {
    /// The name in printed programs and in WGSL.
    pub fn name(self) -> String {
        format!("{self:?}").to_ascii_lowercase()
    }
}
