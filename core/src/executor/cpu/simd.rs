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

/// Asks for some bytes ahead of their use. Any address will do.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "it has no stable hint"))]
pub(super) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..len).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: it is only a hint, and every such processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(at).cast()) };
    }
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

/// Folds a slice, keeping [`WIDTH`] partial results until the end.
#[inline(always)]
pub(super) fn fold<T: Copy>(values: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    fold_terms(values, |value| value, identity, combine)
}

/// The largest of the values and `least`, for a softmax. It passes over a NaN, which takes one instruction.
#[inline(always)]
pub(super) fn highest(values: &[f32], least: f32) -> f32 {
    fold(values, least, |a, b| if b > a { b } else { a })
}

/// The sum of a function of each value. In f64 its error does not grow with the length.
#[inline(always)]
pub(super) fn precise_sum(values: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    fold_terms(values, |value| term(value.into()), 0.0, |a, b| a + b)
}

#[inline(always)]
fn fold_terms<T: Copy, S: Copy>(
    values: &[T],
    term: impl Fn(T) -> S,
    identity: S,
    combine: impl Fn(S, S) -> S,
) -> S {
    let (chunks, tail) = values.as_chunks::<WIDTH>();
    let mut folded = identity;
    if !chunks.is_empty() {
        let mut partials = [identity; WIDTH];
        for chunk in chunks {
            for lane in 0..WIDTH {
                partials[lane] = combine(partials[lane], term(chunk[lane]));
            }
        }
        folded = fold_partials(partials, &combine);
    }
    tail.iter().fold(folded, |folded, &value| combine(folded, term(value)))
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
