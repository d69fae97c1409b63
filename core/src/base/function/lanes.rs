//! Loops that apply a closure across slices of raw 32-bit words.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use num_complex::Complex32;

use crate::base::Lane;

/// Named like the other lanes, for the table.
#[expect(non_camel_case_types)]
pub(crate) type c64 = Complex32;

/// The Rust type of a lane.
pub(crate) trait Number: Pod + Outcome<Self> {
    const LANE: Lane;
    /// The same bytes, which need be aligned only as a word is.
    type Words: Pod;
}

/// What a closure over `T` may return: a `T`, or a truth value that becomes one.
pub(crate) trait Outcome<T> {
    fn number(self) -> T;
}

macro_rules! numbers {
    ($($type:ty => $lane:ident of $part:ty, in $words:ty),*) => {$(
        impl Number for $type {
            const LANE: Lane = Lane::$lane;
            type Words = $words;
        }
        impl Outcome<$type> for $type {
            #[inline(always)]
            fn number(self) -> $type {
                self
            }
        }
        impl Outcome<$type> for bool {
            #[inline(always)]
            fn number(self) -> $type {
                <$part>::from(self).into()
            }
        }
    )*};
}
numbers!(f32 => F32 of f32, in u32, i32 => I32 of i32, in u32, u32 => U32 of u32, in u32);
numbers!(i64 => I64 of i64, in [u32; 2], f64 => F64 of f64, in [u32; 2], c64 => C64 of f32, in [u32; 2]);

#[inline(always)]
pub(crate) fn elements<T: Number>(words: &[u32]) -> &[T::Words] {
    cast_slice(words)
}

#[inline(always)]
pub(crate) fn elements_mut<T: Number>(words: &mut [u32]) -> &mut [T::Words] {
    cast_slice_mut(words)
}

#[inline(always)]
pub(super) fn unary<T: Number, R: Outcome<T>>(
    out: &mut [u32],
    [a, ..]: [&[u32]; 3],
    function: impl Fn(T) -> R,
) {
    for (out, &a) in elements_mut::<T>(out).iter_mut().zip(elements::<T>(a)) {
        *out = cast(function(cast(a)).number());
    }
}

#[inline(always)]
pub(super) fn binary<T: Number, R: Outcome<T>>(
    out: &mut [u32],
    [a, b, _]: [&[u32]; 3],
    function: impl Fn(T, T) -> R,
) {
    let (out, a, b) = (elements_mut::<T>(out), elements::<T>(a), elements::<T>(b));
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = cast(function(cast(a), cast(b)).number());
    }
}

#[inline(always)]
pub(super) fn ternary<T: Number, R: Outcome<T>>(
    out: &mut [u32],
    [a, b, c]: [&[u32]; 3],
    function: impl Fn(T, T, T) -> R,
) {
    let (a, b, c) = (elements::<T>(a), elements::<T>(b), elements::<T>(c));
    for (((out, &a), &b), &c) in elements_mut::<T>(out).iter_mut().zip(a).zip(b).zip(c) {
        *out = cast(function(cast(a), cast(b), cast(c)).number());
    }
}
