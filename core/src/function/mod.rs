//! The table of scalar functions. A row gives both devices' versions, side by side.

mod lanes;
pub(crate) mod math;

use lanes::{Word, binary, ternary, unary};

use crate::dtype::Lane;

/// Each row is `Name: arity { lanes: "WGSL over a, b, c", closure; ... }`. Operands share one lane
/// type, and the result has that type too. Truth is 1 and falsehood 0.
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
                    $($((Self::$name, $(<$lane as Word>::LANE)|+) => Some($wgsl),)+)+
                    _ => None,
                }
            }

            /// Applies the function across slices. It is inlined so that the caller's SIMD
            /// features apply.
            #[inline(always)]
            #[allow(clippy::redundant_closure, reason = "only a closure can be marked for inlining")]
            pub fn apply(self, lane: Lane, out: &mut [u32], operands: [&[u32]; 3]) {
                match (self, lane) {
                    $($($((Self::$name, <$lane as Word>::LANE) => {
                        $arity::<$lane, _>(out, operands, #[inline(always)] $rust)
                    })+)+)+
                    _ => unreachable!("the tensor API refuses {self:?} on {lane:?}"),
                }
            }
        }
    };
}

functions! {
    Identity: unary { f32, i32, u32: "a", |a| a; }
    Neg: unary {
        f32: "-a", |a| -a;
        i32: "0 - a", |a| a.wrapping_neg();
    }
    Abs: unary {
        f32: "abs(a)", |a| a.abs();
        i32: "abs(a)", |a| a.wrapping_abs();
        u32: "a", |a| a;
    }
    Exp: unary { f32: "exp(a)", |a| math::exp(a); }
    Log: unary { f32: "log(a)", |a| libm::logf(a); }
    Sqrt: unary { f32: "sqrt(a)", |a| a.sqrt(); }
    Rsqrt: unary { f32: "inverseSqrt(a)", |a| 1.0 / a.sqrt(); }
    Tanh: unary { f32: "safe_tanh(a)", |a| math::tanh(a); }
    Sigmoid: unary { f32: "sigmoid(a)", |a| math::sigmoid(a); }
    Erf: unary { f32: "erf(a)", |a| math::erf(a); }

    Add: binary {
        f32: "a + b", |a, b| a + b;
        i32, u32: "a + b", |a, b| a.wrapping_add(b);
    }
    Sub: binary {
        f32: "a - b", |a, b| a - b;
        i32, u32: "a - b", |a, b| a.wrapping_sub(b);
    }
    Mul: binary {
        f32: "a * b", |a, b| a * b;
        i32, u32: "a * b", |a, b| a.wrapping_mul(b);
    }
    Div: binary { f32: "a / b", |a, b| a / b; }
    Maximum: binary {
        f32: "keep_nan(a, keep_nan(b, max(a, b)))", |a, b| math::maximum(a, b);
        i32, u32: "max(a, b)", |a, b| a.max(b);
    }
    Minimum: binary {
        f32: "keep_nan(a, keep_nan(b, min(a, b)))", |a, b| math::minimum(a, b);
        i32, u32: "min(a, b)", |a, b| a.min(b);
    }

    Eq: binary {
        f32: "a == b && !is_nan(a) && !is_nan(b)", |a, b| a == b;
        i32, u32: "a == b", |a, b| a == b;
    }
    Ne: binary {
        f32: "a != b || is_nan(a) || is_nan(b)", |a, b| a != b;
        i32, u32: "a != b", |a, b| a != b;
    }
    Lt: binary { f32, i32, u32: "a < b", |a, b| a < b; }
    Le: binary { f32, i32, u32: "a <= b", |a, b| a <= b; }

    Select: ternary {
        f32: "select(c, b, a != 0.0)", |a, b, c| if a != 0.0 { b } else { c };
        i32, u32: "select(c, b, a != 0)", |a, b, c| if a != 0 { b } else { c };
    }
}

impl Function {
    /// The name in printed programs and in WGSL.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
