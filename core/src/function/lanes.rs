//! Loops that apply a closure across slices of raw 32-bit lanes.

use bytemuck::{Pod, cast};

use crate::dtype::Lane;

pub(super) trait Word: Pod + Outcome<Self> {
    const LANE: Lane;
}

/// What a closure over `T` may return: a `T`, or a truth value that becomes one.
pub(super) trait Outcome<T> {
    fn bits(self) -> u32;
}

macro_rules! words {
    ($($type:ty => $lane:ident),*) => {$(
        impl Word for $type {
            const LANE: Lane = Lane::$lane;
        }
        impl Outcome<$type> for $type {
            #[inline(always)]
            fn bits(self) -> u32 {
                cast(self)
            }
        }
        impl Outcome<$type> for bool {
            #[inline(always)]
            fn bits(self) -> u32 {
                cast(<$type>::from(self))
            }
        }
    )*};
}
words!(f32 => F32, i32 => I32, u32 => U32);

#[inline(always)]
pub(super) fn unary<T: Word, R: Outcome<T>>(
    out: &mut [u32],
    [a, ..]: [&[u32]; 3],
    function: impl Fn(T) -> R,
) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = function(cast(a)).bits();
    }
}

#[inline(always)]
pub(super) fn binary<T: Word, R: Outcome<T>>(
    out: &mut [u32],
    [a, b, _]: [&[u32]; 3],
    function: impl Fn(T, T) -> R,
) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = function(cast(a), cast(b)).bits();
    }
}

#[inline(always)]
pub(super) fn ternary<T: Word, R: Outcome<T>>(
    out: &mut [u32],
    [a, b, c]: [&[u32]; 3],
    function: impl Fn(T, T, T) -> R,
) {
    for (((out, &a), &b), &c) in out.iter_mut().zip(a).zip(b).zip(c) {
        *out = function(cast(a), cast(b), cast(c)).bits();
    }
}
