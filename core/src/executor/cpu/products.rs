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

pub(super) fn multiply(
    left: &Floats<'_>,
    right: &Floats<'_>,
    [rows, depth, columns]: [usize; 3],
    results: &mut [f32],
) {
    assert_eq!(results.len(), rows * columns);
    // It wants its results in column-major order, so it gets the transposed product.
    // SAFETY: `Panel::floats` makes each slice span its panel at these strides, and `results` is a
    // dense [rows, columns] of its own.
    unsafe {
        gemm_f32::gemm::f32::get_gemm_fn()(
            columns,
            rows,
            depth,
            results.as_mut_ptr(),
            columns as isize,
            1,
            false,
            right.values.as_ptr(),
            right.depth_stride,
            right.line_stride,
            left.values.as_ptr(),
            left.line_stride,
            left.depth_stride,
            0.0,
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
