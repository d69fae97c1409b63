//! The scalar functions of `table.rs`, as both devices compute them.

mod complex;
mod integer;
mod lanes;
pub(crate) mod math;

pub(crate) use integer::sort_key;
pub(crate) use lanes::{Number, c64, elements, elements_mut};
use lanes::{binary, ternary, unary};

use crate::base::Lane;

macro_rules! functions {
    ($($arity:ident {$(
        $($(#[$doc:meta])+ $method:ident $operands:tt -> $yields:ident;)*
        $name:ident { $($($lane:ident),+: $wgsl:literal, $rust:expr;)+ } => $gradients:tt
    )+})+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Function {
            $($($name,)+)+
        }

        impl Function {
            /// The WGSL expression, or `None` if the function is not defined for the lane.
            pub fn wgsl(self, lane: Lane) -> Option<&'static str> {
                match (self, lane) {
                    $($($($(
                        (Self::$name, <$lane as Number>::LANE) if const { <$lane>::LANE.is_built() } => Some($wgsl),
                    )+)+)+)+
                    _ => None,
                }
            }

            /// Applies the function across slices. It is inlined so that the caller's SIMD
            /// features apply.
            #[inline(always)]
            #[allow(clippy::redundant_closure, reason = "only a closure can be marked for inlining")]
            pub fn apply(self, lane: Lane, out: &mut [u32], operands: [&[u32]; 3]) {
                match (self, lane) {
                    $($($($((Self::$name, <$lane as Number>::LANE) if const { <$lane>::LANE.is_built() } => {
                        $arity::<$lane, _>(out, operands, #[inline(always)] $rust)
                    })+)+)+)+
                    _ => unreachable!("the tensor API refuses {self:?} on {lane:?}"),
                }
            }
        }
    };
}

include!("table.rs");

impl Function {
    /// The name in printed programs and in WGSL.
    pub fn name(self) -> String {
        format!("{self:?}").to_ascii_lowercase()
    }
}
