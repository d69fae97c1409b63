//! Sums of products: the loops in which the CPU device spends its time.

use std::hint::black_box;

use pulp::{Arch, Simd, WithSimd};

use super::{
    parallel::for_ranges,
    simd::{Float, Floats, WIDTH, fold_partials},
};

#[inline(always)]
pub(super) fn dot<T: Float>(left: &[f32], right: &[T]) -> f32 {
    let ((left, left_tail), (right, right_tail)) =
        (left.as_chunks::<WIDTH>(), right.as_chunks::<WIDTH>());
    let mut partials = [0.0; WIDTH];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..WIDTH {
            partials[lane] += left[lane] * right[lane].widen();
        }
    }
    let sum = fold_partials(partials, |a, b| a + b);
    left_tail.iter().zip(right_tail).fold(sum, |sum, (left, right)| sum + left * right.widen())
}

/// `sums += scale * values`
#[inline(always)]
pub(super) fn add_scaled<T: Float>(sums: &mut [f32], scale: f32, values: &[T]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value.widen();
    }
}

/// With fewer queries a tuned product spends its time in copying the keys.
const MIN_ROWS_TO_MULTIPLY: usize = 16;

/// The product of each query with each key, both of `size` elements, as [queries, keys].
pub(super) fn score(queries: &[f32], keys: &[f32], size: usize, scores: &mut [f32]) {
    struct Few<'a>(&'a [f32], &'a [f32], usize, &'a mut [f32]);
    impl WithSimd for Few<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(queries, keys, size, scores) = self;
            for (query, scores) in
                queries.chunks_exact(size).zip(scores.chunks_exact_mut(keys.len() / size))
            {
                let (query, query_tail) = S::as_simd_f32s(query);
                for (key, score) in keys.chunks_exact(size).zip(scores) {
                    let ((key, key_tail), mut sums) = (S::as_simd_f32s(key), simd.splat_f32s(0.0));
                    query
                        .iter()
                        .zip(key)
                        .for_each(|(&a, &b)| sums = simd.mul_add_e_f32s(a, b, sums));
                    let tail = query_tail.iter().zip(key_tail);
                    *score = tail.fold(simd.reduce_sum_f32s(sums), |sum, (a, b)| sum + a * b);
                }
            }
        }
    }
    let shape @ [rows, ..] = [queries.len() / size, size, keys.len() / size];
    match rows < MIN_ROWS_TO_MULTIPLY {
        true => Arch::new().dispatch(Few(queries, keys, size, scores)),
        false => multiply(&Floats::rows(queries, size), &Floats::rows(keys, size), shape, scores),
    }
}

/// Adds to each row of `sums` the values, of `size` elements, by that row of `weights`.
pub(super) fn mix(weights: &[f32], values: &[f32], size: usize, sums: &mut [f32]) {
    /// So many vectors of sums stay in registers.
    const HELD: usize = 4;
    struct Few<'a>(&'a [f32], &'a [f32], usize, &'a mut [f32]);
    impl WithSimd for Few<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(weights, values, size, sums) = self;
            for (weights, sums) in
                weights.chunks_exact(values.len() / size).zip(sums.chunks_exact_mut(size))
            {
                let groups = S::as_mut_simd_f32s(sums).0.as_chunks_mut::<HELD>().0;
                for (group, out) in groups.iter_mut().enumerate() {
                    let mut held = *out;
                    for (&weight, value) in weights.iter().zip(values.chunks_exact(size)) {
                        let value = &S::as_simd_f32s(value).0.as_chunks::<HELD>().0[group];
                        for (sum, &value) in held.iter_mut().zip(value) {
                            *sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), value, *sum);
                        }
                    }
                    *out = held;
                }
                let done = size_of_val(groups) / size_of::<f32>();
                for (&weight, value) in
                    weights.iter().zip(values.chunks_exact(size)).filter(|_| done < size)
                {
                    add_scaled(&mut sums[done..], weight, &value[done..]);
                }
            }
        }
    }
    let shape @ [rows, keys, _] = [sums.len() / size, values.len() / size, size];
    if rows < MIN_ROWS_TO_MULTIPLY {
        return Arch::new().dispatch(Few(weights, values, size, sums));
    }
    let values = Floats { values, line_stride: 1, depth_stride: size as isize };
    product(&Floats::rows(weights, keys), &values, shape, sums, true);
}

impl<'a> Floats<'a> {
    fn rows(values: &'a [f32], depth: usize) -> Self {
        Self { values, line_stride: depth as isize, depth_stride: 1 }
    }
}

pub(super) fn multiply(
    left: &Floats<'_>,
    right: &Floats<'_>,
    shape: [usize; 3],
    results: &mut [f32],
) {
    product(left, right, shape, results, false);
}

fn product(
    left: &Floats<'_>,
    right: &Floats<'_>,
    [rows, depth, columns]: [usize; 3],
    results: &mut [f32],
    adds: bool,
) {
    assert_eq!(results.len(), rows * columns);
    // It wants its results in column-major order, so it gets the transposed product.
    // SAFETY: each slice spans its panel at these strides, and `results` is a
    // dense [rows, columns] of its own.
    unsafe {
        gemm_f32::gemm::f32::get_gemm_fn()(
            columns,
            rows,
            depth,
            results.as_mut_ptr(),
            columns as isize,
            1,
            adds,
            right.values.as_ptr(),
            right.depth_stride,
            right.line_stride,
            left.values.as_ptr(),
            left.line_stride,
            left.depth_stride,
            f32::from(u8::from(adds)),
            1.0,
            false,
            false,
            false,
            gemm_common::Parallelism::None,
        );
    }
}

/// Does about so many, on all threads and in registers, and says how many.
pub(super) fn multiply_adds(about: u64) -> u64 {
    const CHAINS: usize = 12;
    const TURNS: usize = 1 << 14;
    struct Chains;
    impl WithSimd for Chains {
        type Output = u64;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> u64 {
            let factor = simd.splat_f32s(black_box(0.5));
            let mut chains = black_box([factor; CHAINS]).map(|it| simd.add_f32s(it, factor));
            for _ in 0..TURNS {
                chains = chains.map(|it| simd.mul_add_e_f32s(it, factor, factor));
            }
            black_box(chains);
            (TURNS * CHAINS * size_of::<S::f32s>() / 4) as u64
        }
    }
    let run = || Arch::new().dispatch(Chains);
    let each = run();
    let tasks = about.div_ceil(each);
    for_ranges(tasks as usize, TURNS, &|range| range.for_each(|_| _ = run()));
    (tasks + 1) * each
}
