//! NEON, with its instruction for products of bytes where the processor has that.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::{Pod, Zeroable, cast};

use super::{
    Multiplier, Product,
    products::multiply,
    vector::{Codes, Pair, RunVector, Vector, field_mask},
};

/// The fastest comes first.
pub(super) fn multipliers() -> Vec<Multiplier> {
    #[target_feature(enable = "dotprod")]
    fn with_dot_products(product: Product<'_>) {
        multiply::<Pair<Neon<true>>, Pair<Neon<true>>>(product);
    }

    let mut all: Vec<Multiplier> = Vec::new();
    if is_aarch64_feature_detected!("dotprod") {
        // SAFETY: the processor has its feature.
        all.push(|product| unsafe { with_dot_products(product) });
    }
    all.push(multiply::<Pair<Neon<false>>, Pair<Neon<false>>>);
    all
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Neon<const DOT: bool>(uint32x4_t);

/// Runs instructions that work on registers alone.
macro_rules! checked {
    ($instructions:expr) => {
        // SAFETY: every such processor has NEON, and `DOT` is only set once `multipliers` has found that.
        unsafe { $instructions }
    };
}

/// `vdotq_s32`, which is not stable yet.
#[target_feature(enable = "dotprod")]
#[inline]
fn dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    checked!(asm!(
        "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
        sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b,
        options(pure, nomem, nostack, preserves_flags)
    ));
    sums
}

impl<const DOT: bool> Vector for Neon<DOT> {
    const HAS_UNSIGNED_BYTES: bool = false;

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self(checked!(vdupq_n_u32(word)))
    }

    #[inline(always)]
    fn add_products(self, weights: Self, activations: Self, _: Codes) -> Self {
        let (a, b): (int8x16_t, int8x16_t) = (cast(weights), cast(activations));
        cast(checked!(if DOT {
            dot(cast(self), a, b)
        } else {
            // No activation is -128, so a pair of products fits in 16 bits.
            let low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
            vpadalq_s16(cast(self), vpaddq_s16(low, vmull_high_s8(a, b)))
        }))
    }

    #[inline(always)]
    fn sums(self, _: Codes) -> Self {
        cast(checked!(vcvtq_f32_s32(cast(self))))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        cast(checked!(vmulq_f32(cast(self), cast(other))))
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        cast(checked!(vfmaq_f32(cast(self), cast(a), cast(b))))
    }
}

impl<const DOT: bool> RunVector for Pair<Neon<DOT>> {
    #[inline(always)]
    fn nibbles(packed: &[u8; 16]) -> Self {
        // SAFETY: it reads those bytes, and needs no alignment.
        let packed = unsafe { vld1q_u8(packed.as_ptr()) };
        cast(checked!([vandq_u8(packed, vdupq_n_u8(15)), vshrq_n_u8::<4>(packed)]))
    }

    #[inline(always)]
    fn fifth_bits(bits: u32) -> Self {
        const EACH: u64 = 0x0101_0101_0101_0101;
        let spread = |sources: [u64; 2]| {
            let bytes = checked!(vqtbl1q_u8(cast(vdupq_n_u32(bits)), cast(sources)));
            let own_bit = cast([0x8040_2010_0804_0201_u64; 2]);
            checked!(vandq_u8(vtstq_u8(bytes, own_bit), vdupq_n_u8(16)))
        };
        cast([spread([0, EACH]), spread([2 * EACH, 3 * EACH])])
    }

    #[inline(always)]
    fn field(self, from: usize, count: usize, to: usize) -> Self {
        let (distance, mask) = (to as i32 - from as i32, field_mask(count, to));
        let moved = |Neon(it): Neon<DOT>| {
            checked!(vandq_u32(vshlq_u32(it, vdupq_n_s32(distance)), vdupq_n_u32(mask)))
        };
        cast([moved(self.0[0]), moved(self.0[1])])
    }

    #[inline(always)]
    fn xor(self, Self(other): Self) -> Self {
        cast(checked!([veorq_u32(self.0[0].0, other[0].0), veorq_u32(self.0[1].0, other[1].0)]))
    }

    #[inline(always)]
    fn looked_up(self, table: [u8; 16]) -> Self {
        let look_up = |half: Neon<DOT>| checked!(vqtbl1q_u8(cast(table), cast(half)));
        cast([look_up(self.0[0]), look_up(self.0[1])])
    }

    #[inline(always)]
    fn halves([first, second]: [f32; 2]) -> Self {
        Self([Neon::splat_float(first), Neon::splat_float(second)])
    }

    #[inline(always)]
    fn transposed(rows: [Self; 8]) -> [Self; 8] {
        let mut columns = rows;
        for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let row = |at: usize| rows[4 * down + at].0[across].0;
            let (even, odd) = checked!((vzipq_u32(row(0), row(2)), vzipq_u32(row(1), row(3))));
            let (left, right) = checked!((vzipq_u32(even.0, odd.0), vzipq_u32(even.1, odd.1)));
            for (at, column) in [left.0, left.1, right.0, right.1].into_iter().enumerate() {
                columns[4 * across + at].0[down].0 = column;
            }
        }
        columns
    }
}
