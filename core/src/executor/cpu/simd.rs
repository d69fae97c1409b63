//! Loops that the compiler vectorises, for the widest instructions that the processor has.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::Element;

/// Accumulators in a loop: enough independent sums to fill the widest registers twice.
pub(super) const WIDTH: usize = 32;

/// Runs the loops of an `#[inline(always)]` closure with the best SIMD that is detected.
#[inline(always)]
pub(super) fn vectorised<T>(loops: impl FnOnce() -> T) -> T {
    #[cfg(not(target_arch = "wasm32"))]
    return pulp::Arch::new().dispatch(loops);
    // A wasm module cannot detect features, and has the ones that it was built with.
    #[cfg(target_arch = "wasm32")]
    loops()
}

/// Some lines of an operand of a matrix product. The slice spans them.
pub(super) struct Floats<'a> {
    pub values: &'a [f32],
    pub line_stride: isize,
    pub depth_stride: isize,
}

/// A float as it is stored.
pub(super) trait Float: Pod + Element {
    fn widen(self) -> f32;
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

// The conversions of `half` branch or call out, which keeps loops from vectorising.
impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let magnitude = bits & 0x7fff;
        let rebias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
        let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
        let wide = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias };
        f32::from_bits(wide | (bits & 0x8000) << 16)
    }
}

/// Calls a function that is generic over [`Float`] for a dtype.
macro_rules! for_float {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::F16 => $function::<half::f16>($($argument),*),
            $crate::DType::BF16 => $function::<half::bf16>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}
pub(super) use for_float;

/// Calls a function with one more argument: the closure that does a fold in a lane's type.
macro_rules! for_fold {
    ($fold:expr, $lane:expr, $($function:ident)::+($($argument:expr),*)) => {{
        use $crate::{dtype::Lane, function::math, graph::Fold};
        match ($lane, $fold) {
            (Lane::F32, Fold::Sum) => $($function)::+($($argument,)* |a: f32, b| a + b),
            (Lane::F32, Fold::Product) => $($function)::+($($argument,)* |a: f32, b| a * b),
            (Lane::F32, Fold::Max) => $($function)::+($($argument,)* math::maximum),
            (Lane::F32, Fold::Min) => $($function)::+($($argument,)* math::minimum),
            (_, Fold::Sum) => $($function)::+($($argument,)* u32::wrapping_add),
            (_, Fold::Product) => $($function)::+($($argument,)* u32::wrapping_mul),
            (Lane::I32, Fold::Max) => $($function)::+($($argument,)* i32::max),
            (Lane::I32, Fold::Min) => $($function)::+($($argument,)* i32::min),
            (Lane::U32, Fold::Max) => $($function)::+($($argument,)* u32::max),
            (Lane::U32, Fold::Min) => $($function)::+($($argument,)* u32::min),
        }
    }};
}
pub(super) use for_fold;

/// Folds a slice, keeping [`WIDTH`] partial results until the end.
#[inline(always)]
pub(super) fn fold<T: Copy>(values: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (chunks, tail) = values.as_chunks::<WIDTH>();
    let mut folded = identity;
    if !chunks.is_empty() {
        let mut partials = [identity; WIDTH];
        for chunk in chunks {
            for lane in 0..WIDTH {
                partials[lane] = combine(partials[lane], chunk[lane]);
            }
        }
        folded = fold_partials(partials, &combine);
    }
    tail.iter().fold(folded, |folded, &value| combine(folded, value))
}

#[inline(always)]
pub(super) fn fold_partials<T: Copy>(mut partials: [T; WIDTH], combine: impl Fn(T, T) -> T) -> T {
    for reach in [16, 8, 4, 2, 1] {
        for lane in 0..reach {
            partials[lane] = combine(partials[lane], partials[lane + reach]);
        }
    }
    partials[0]
}

#[cfg(test)]
mod tests {
    use super::{Float, f16};

    #[test]
    fn every_f16_widens_exactly() {
        for value in (0..=u16::MAX).map(f16::from_bits) {
            let (got, want) = (value.widen(), value.to_f32());
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{value}");
        }
    }
}
