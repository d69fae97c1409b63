//! Sums of products, with wasm SIMD written out. A build for size vectorises nothing by itself.

use std::arch::wasm32::*;

use super::simd::{Float, Floats};
use crate::DType;

/// A tile of sums takes eight vectors, which leaves registers for the operands on x86-64.
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 8;

#[inline(always)]
fn load<T: Float>(four: &[T; 4]) -> v128 {
    let first = four.as_ptr();
    // SAFETY: each load reads just the four elements, and needs no alignment.
    unsafe {
        match T::DTYPE {
            DType::F32 => v128_load(first.cast()),
            DType::BF16 => u32x4_shl(u32x4_load_extend_u16x4(first.cast()), 16),
            _ => widen_f16(u32x4_load_extend_u16x4(first.cast())),
        }
    }
}

#[inline(always)]
fn widen_f16(bits: v128) -> v128 {
    let magnitude = v128_and(bits, u32x4_splat(0x7fff));
    let is_special = u32x4_ge(magnitude, u32x4_splat(0x7c00));
    let rebias = v128_bitselect(u32x4_splat(224 << 23), u32x4_splat(112 << 23), is_special);
    let normal = u32x4_add(u32x4_shl(magnitude, 13), rebias);
    let subnormal = f32x4_mul(f32x4_convert_i32x4(magnitude), f32x4_splat(1.0 / (1 << 24) as f32));
    let wide = v128_bitselect(subnormal, normal, u32x4_lt(magnitude, u32x4_splat(0x400)));
    v128_or(wide, u32x4_shl(v128_xor(bits, magnitude), 16))
}

#[inline(always)]
fn add_product(sum: v128, a: v128, b: v128) -> v128 {
    f32x4_add(sum, f32x4_mul(a, b))
}

#[inline(always)]
fn lanes(vector: v128) -> [f32; 4] {
    // SAFETY: both are sixteen bytes, and any bits are valid floats.
    unsafe { std::mem::transmute(vector) }
}

pub(super) fn dot<T: Float>(left: &[f32], right: &[T]) -> f32 {
    let (lefts, rights) = (left.as_chunks().0.as_chunks().0, right.as_chunks().0.as_chunks().0);
    let (steps, [mut s0, mut s1, mut s2, mut s3]) =
        (lefts.len().min(rights.len()), [f32x4_splat(0.0); 4]);
    for step in 0..steps {
        let ([a0, a1, a2, a3], [b0, b1, b2, b3]) = (&lefts[step], &rights[step]);
        (s0, s1) = (add_product(s0, load(a0), load(b0)), add_product(s1, load(a1), load(b1)));
        (s2, s3) = (add_product(s2, load(a2), load(b2)), add_product(s3, load(a3), load(b3)));
    }
    let [a, b, c, d] = lanes(f32x4_add(f32x4_add(s0, s1), f32x4_add(s2, s3)));
    let tails = left[16 * steps..].iter().zip(&right[16 * steps..]);
    tails.fold((a + b) + (c + d), |sum, (left, right)| sum + left * right.widen())
}

/// `sums += scale * values`
pub(super) fn add_scaled<T: Float>(sums: &mut [f32], scale: f32, values: &[T]) {
    let len = sums.len().min(values.len());
    let ((sums, sums_tail), (values, tail)) =
        (sums[..len].as_chunks_mut(), values[..len].as_chunks());
    for at in 0..sums.len() {
        sums[at] = lanes(add_product(load(&sums[at]), f32x4_splat(scale), load(&values[at])));
    }
    for (sum, value) in sums_tail.iter_mut().zip(tail) {
        *sum += scale * value.widen();
    }
}

/// The lines in groups of `width`, each step by step. The last line fills up the last group.
fn pack(operand: &Floats<'_>, lines: usize, depth: usize, width: usize) -> Vec<f32> {
    let mut packed = vec![0.0; lines.next_multiple_of(width) * depth];
    for line in 0..lines.next_multiple_of(width) {
        let from = line.min(lines - 1) * operand.line_stride as usize;
        let to = line / width * width * depth + line % width;
        for step in 0..depth {
            packed[to + step * width] = operand.values[from + step * operand.depth_stride as usize];
        }
    }
    packed
}

fn tile(left: &[[f32; TILE_ROWS]], right: &[[[f32; 4]; 2]]) -> [[v128; 2]; TILE_ROWS] {
    let [mut s0, mut s1, mut s2, mut s3] = [[f32x4_splat(0.0); 2]; TILE_ROWS];
    for step in 0..left.len().min(right.len()) {
        let (rows, [low, high]) = (&left[step], &right[step]);
        let (low, high) = (load(low), load(high));
        macro_rules! add_rows {
            ($($sums:ident $row:literal),*) => {$(
                let factor = f32x4_splat(rows[$row]);
                $sums = [add_product($sums[0], factor, low), add_product($sums[1], factor, high)];
            )*};
        }
        add_rows!(s0 0, s1 1, s2 2, s3 3);
    }
    [s0, s1, s2, s3]
}

/// The product of each query with each key, both of `size` elements, as [queries, keys].
pub(super) fn score(queries: &[f32], keys: &[f32], size: usize, scores: &mut [f32]) {
    for (query, scores) in queries.chunks(size).zip(scores.chunks_mut(keys.len() / size)) {
        keys.chunks(size).zip(scores).for_each(|(key, score)| *score = dot(query, key));
    }
}

/// Adds to each row of `sums` the values, of `size` elements, by that row of `weights`.
pub(super) fn mix(weights: &[f32], values: &[f32], size: usize, sums: &mut [f32]) {
    for (weights, sums) in weights.chunks(values.len() / size).zip(sums.chunks_mut(size)) {
        values
            .chunks(size)
            .zip(weights)
            .for_each(|(value, &weight)| add_scaled(sums, weight, value));
    }
}

pub(super) fn multiply(
    left: &Floats<'_>,
    right: &Floats<'_>,
    [rows, depth, columns]: [usize; 3],
    results: &mut [f32],
) {
    let (left, right) =
        (pack(left, rows, depth, TILE_ROWS), pack(right, columns, depth, TILE_COLUMNS));
    let (left, right) = (left.as_chunks().0, right.as_chunks().0.as_chunks().0);
    for (column, right) in (0..columns).step_by(TILE_COLUMNS).zip(right.chunks(depth)) {
        let width = TILE_COLUMNS.min(columns - column);
        for (results, left) in results.chunks_mut(TILE_ROWS * columns).zip(left.chunks(depth)) {
            for (row, [low, high]) in results.chunks_mut(columns).zip(tile(left, right)) {
                let sums = [lanes(low), lanes(high)];
                row[column..][..width].copy_from_slice(&sums.as_flattened()[..width]);
            }
        }
    }
}
