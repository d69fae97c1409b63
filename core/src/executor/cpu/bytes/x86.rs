//! AVX2, and AVX-512 with its instruction for products of bytes (VNNI).

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{
    Multiplier, Product,
    products::multiply,
    vector::{Codes, Pair, RunVector, Vector, field_mask},
};

/// The fastest comes first.
pub(super) fn multipliers() -> Vec<Multiplier> {
    #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512vl,avx512vnni")]
    fn with_vnni(product: Product<'_>) {
        multiply::<Avx2<true>, Pair<Avx512>>(product);
    }
    #[target_feature(enable = "avx2,fma")]
    fn with_avx2(product: Product<'_>) {
        multiply::<Avx2<false>, Avx2<false>>(product);
    }

    let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    let has_vnni = (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw"))
        && (is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512vnni"));
    let mut all: Vec<Multiplier> = Vec::new();
    if has_avx2 && has_vnni {
        // SAFETY: the processor has its features.
        all.push(|product| unsafe { with_vnni(product) });
    }
    if has_avx2 {
        // SAFETY: as above.
        all.push(|product| unsafe { with_avx2(product) });
    }
    all
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Avx2<const VNNI: bool>(__m256i);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Avx512(__m512i);

/// Runs instructions that work on registers alone.
macro_rules! checked {
    ($instructions:expr) => {
        // SAFETY: these types are only used once `multipliers` has found their instructions.
        unsafe { $instructions }
    };
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    const HAS_UNSIGNED_BYTES: bool = VNNI;

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self(checked!(_mm256_set1_epi32(word.cast_signed())))
    }

    #[inline(always)]
    fn add_products(self, Self(weights): Self, Self(activations): Self, codes: Codes) -> Self {
        Self(checked!(match codes {
            _ if VNNI => _mm256_dpbusd_epi32(self.0, weights, activations),
            // Sixteen such products fit in 16 bits.
            Codes::Below16 => _mm256_add_epi16(self.0, _mm256_maddubs_epi16(weights, activations)),
            Codes::Below64 => {
                _mm256_add_epi32(self.0, add_pairs(_mm256_maddubs_epi16(weights, activations)))
            }
            // With unsigned weights a pair of products could saturate, so the signs change sides.
            Codes::Whole => {
                let signed = _mm256_sign_epi8(activations, weights);
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed);
                _mm256_add_epi32(self.0, add_pairs(pairs))
            }
        }))
    }

    #[inline(always)]
    fn sums(self, codes: Codes) -> Self {
        let whole = if !VNNI && codes == Codes::Below16 { add_pairs(self.0) } else { self.0 };
        cast(checked!(_mm256_cvtepi32_ps(whole)))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        cast(checked!(_mm256_mul_ps(cast(self), cast(other))))
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        cast(checked!(_mm256_fmadd_ps(cast(a), cast(b), cast(self))))
    }
}

/// The sum of the two 16-bit integers in each lane.
#[inline(always)]
fn add_pairs(pairs: __m256i) -> __m256i {
    checked!(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
}

impl<const VNNI: bool> RunVector for Avx2<VNNI> {
    #[inline(always)]
    fn nibbles(packed: &[u8; 16]) -> Self {
        // SAFETY: it reads those bytes, and needs no alignment. A cast would be compiled to a load of each.
        let twice = unsafe { _mm256_broadcastsi128_si256(_mm_loadu_si128(packed.as_ptr().cast())) };
        Self(checked!(_mm256_srlv_epi32(twice, cast([0, 0, 0, 0, 4, 4, 4, 4])))).field(0, 4, 0)
    }

    #[inline(always)]
    fn fifth_bits(bits: u32) -> Self {
        const EACH: u64 = 0x0101_0101_0101_0101;
        Self(checked!(if VNNI {
            _mm256_maskz_set1_epi8(bits, 16)
        } else {
            let bytes =
                _mm256_shuffle_epi8(Self::splat(bits).0, cast([0, EACH, 2 * EACH, 3 * EACH]));
            let own_bit = cast([0x8040_2010_0804_0201_u64; 4]);
            let is_set = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit);
            _mm256_and_si256(is_set, _mm256_set1_epi8(16))
        }))
    }

    #[inline(always)]
    fn field(self, from: usize, count: usize, to: usize) -> Self {
        let distance = Self::splat(from.abs_diff(to) as u32).0;
        let moved = checked!(match from > to {
            true => _mm256_srlv_epi32(self.0, distance),
            false => _mm256_sllv_epi32(self.0, distance),
        });
        Self(checked!(_mm256_and_si256(moved, Self::splat(field_mask(count, to)).0)))
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        Self(checked!(_mm256_xor_si256(self.0, other.0)))
    }

    #[inline(always)]
    fn looked_up(self, table: [u8; 16]) -> Self {
        Self(checked!(_mm256_shuffle_epi8(cast([table; 2]), self.0)))
    }

    #[inline(always)]
    fn halves([first, second]: [f32; 2]) -> Self {
        cast(checked!(_mm256_set_m128(_mm_set1_ps(second), _mm_set1_ps(first))))
    }

    #[inline(always)]
    fn transposed(rows: [Self; 8]) -> [Self; 8] {
        // Three rounds of interleaving: of lanes, of pairs of them, and of halves.
        let ([mut pairs, mut fours], mut columns) = ([[rows[0].0; 8]; 2], rows);
        for at in [0, 2, 4, 6] {
            pairs[at] = checked!(_mm256_unpacklo_epi32(rows[at].0, rows[at + 1].0));
            pairs[at + 1] = checked!(_mm256_unpackhi_epi32(rows[at].0, rows[at + 1].0));
        }
        for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
            fours[to] = checked!(_mm256_unpacklo_epi64(pairs[from], pairs[from + 2]));
            fours[to + 1] = checked!(_mm256_unpackhi_epi64(pairs[from], pairs[from + 2]));
        }
        for at in 0..4 {
            let (top, bottom) = (fours[at], fours[at + 4]);
            columns[at].0 = checked!(_mm256_permute2x128_si256::<0x20>(top, bottom));
            columns[at + 4].0 = checked!(_mm256_permute2x128_si256::<0x31>(top, bottom));
        }
        columns
    }
}

impl Vector for Avx512 {
    const HAS_UNSIGNED_BYTES: bool = true;

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self(checked!(_mm512_set1_epi32(word.cast_signed())))
    }

    #[inline(always)]
    fn add_products(self, weights: Self, activations: Self, _: Codes) -> Self {
        Self(checked!(_mm512_dpbusd_epi32(self.0, weights.0, activations.0)))
    }

    #[inline(always)]
    fn sums(self, _: Codes) -> Self {
        cast(checked!(_mm512_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        cast(checked!(_mm512_mul_ps(cast(self), cast(other))))
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        cast(checked!(_mm512_fmadd_ps(cast(a), cast(b), cast(self))))
    }
}
