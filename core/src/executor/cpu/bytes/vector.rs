//! What the products need of a set of instructions.
//!
//! The methods are safe to call because the types are private to the file of their instructions, which
//! names them only in functions that it has checked the processor for.

use bytemuck::{Pod, Zeroable};

/// The range of the weights' bytes, since smaller ones may be quicker to multiply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Codes {
    Below16,
    Below64,
    /// Signed, unless [`Vector::HAS_UNSIGNED_BYTES`].
    Whole,
}

/// Lanes of 32 bits, each of which holds a float, an integer or four bytes.
pub(super) trait Vector: Pod {
    const LANES: usize = size_of::<Self>() / 4;
    /// Whether it multiplies weights from 0 to 255, and not from -128 to 127.
    const HAS_UNSIGNED_BYTES: bool;

    fn splat(word: u32) -> Self;

    /// Adds to each lane the products of its four pairs of bytes. It starts from zeros, and takes at
    /// most eight steps before [`sums`](Self::sums).
    fn add_products(self, weights: Self, activations: Self, codes: Codes) -> Self;

    /// What [`add_products`](Self::add_products) has added up, as floats.
    fn sums(self, codes: Codes) -> Self;

    fn mul(self, other: Self) -> Self;

    /// `self + a * b`
    fn add_product(self, a: Self, b: Self) -> Self;

    #[inline(always)]
    fn splat_float(value: f32) -> Self {
        Self::splat(value.to_bits())
    }

    #[inline(always)]
    fn load(bytes: &[u8]) -> Self {
        // SAFETY: the slice is as long as the vector, for which any bits will do.
        unsafe { bytes[..size_of::<Self>()].as_ptr().cast::<Self>().read_unaligned() }
    }
}

/// Eight lanes, which hold the codes of one run.
pub(super) trait RunVector: Vector {
    /// The low nibbles of 16 bytes, and then the high ones.
    fn nibbles(packed: &[u8; 16]) -> Self;

    /// Each bit, as bit 4 of a byte of its own.
    fn fifth_bits(bits: u32) -> Self;

    /// Moves the bits of each byte from bit `from` on to bit `to`, and clears all but `count` of them.
    fn field(self, from: usize, count: usize, to: usize) -> Self;

    fn xor(self, other: Self) -> Self;

    /// The entry of the table that each byte names.
    fn looked_up(self, table: [u8; 16]) -> Self;

    /// One float in the first four lanes, and another in the rest.
    fn halves(values: [f32; 2]) -> Self;

    fn transposed(rows: [Self; 8]) -> [Self; 8];
}

/// A mask for `count` bits of each byte, from bit `to` on.
#[inline(always)]
pub(super) fn field_mask(count: usize, to: usize) -> u32 {
    (((1 << count) - 1) << to) * 0x0101_0101
}

/// Two registers side by side.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Pair<V>(pub [V; 2]);

impl<V: Vector> Vector for Pair<V> {
    const HAS_UNSIGNED_BYTES: bool = V::HAS_UNSIGNED_BYTES;

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self([V::splat(word); 2])
    }

    #[inline(always)]
    fn add_products(self, Self(weights): Self, Self(activations): Self, codes: Codes) -> Self {
        Self([
            self.0[0].add_products(weights[0], activations[0], codes),
            self.0[1].add_products(weights[1], activations[1], codes),
        ])
    }

    #[inline(always)]
    fn sums(self, codes: Codes) -> Self {
        Self([self.0[0].sums(codes), self.0[1].sums(codes)])
    }

    #[inline(always)]
    fn mul(self, Self(other): Self) -> Self {
        Self([self.0[0].mul(other[0]), self.0[1].mul(other[1])])
    }

    #[inline(always)]
    fn add_product(self, Self(a): Self, Self(b): Self) -> Self {
        Self([self.0[0].add_product(a[0], b[0]), self.0[1].add_product(a[1], b[1])])
    }
}
