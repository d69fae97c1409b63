//! Factorisations of one matrix. All matrices are row-major, and a result starts as zeros.
//! One that cannot be found is filled with NaN.

use faer::{
    Auto, Mat, MatMut, MatRef, Par, Side,
    diag::Diag,
    dyn_stack::{MemBuffer, MemStack},
    linalg::{
        cholesky::llt,
        lu::partial_pivoting,
        svd::{self, ComputeSvdVectors, SvdParams},
        triangular_solve,
    },
    traits::{
        RealField,
        math_utils::{abs, from_f64, is_finite, nan, zero},
    },
};

use crate::householder;

/// Which part of a matrix counts in a triangular solve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Triangle {
    /// The part above the diagonal, and not that below.
    pub is_upper: bool,
    /// The diagonal counts as ones.
    pub is_unit: bool,
}

/// A float that matrices hold.
pub trait Real: Sized {
    /// The lower factor, from the lower triangle.
    fn cholesky(matrix: &[Self], size: usize, result: &mut [Self]);

    /// `L` below the diagonal and `U` from it on, then the row that each row came from, then the sign of that order.
    fn lu(matrix: &[Self], shape: [usize; 2], result: &mut [Self]);

    /// The `X` for which the triangle times `X` is `right`.
    fn solve_triangular(
        matrix: &[Self],
        triangle: Triangle,
        right: &[Self],
        shape: [usize; 2],
        result: &mut [Self],
    );

    /// `Q` with `width` columns, and then `R` with as many rows.
    fn qr(matrix: &[Self], shape: [usize; 2], width: usize, result: &mut [Self]);

    /// The singular values, largest first. If the result is longer, `U` and the transpose of `V` follow.
    fn svd(matrix: &[Self], shape: [usize; 2], is_full: bool, result: &mut [Self]);

    /// The eigenvalues of a symmetric matrix, smallest first. If the result is longer, the eigenvectors follow as columns.
    fn eigh(matrix: &[Self], size: usize, result: &mut [Self]);
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Real for $type {
            fn cholesky(matrix: &[Self], size: usize, result: &mut [Self]) {
                cholesky(matrix, size, result);
            }

            fn lu(matrix: &[Self], shape: [usize; 2], result: &mut [Self]) {
                lu(matrix, shape, result);
            }

            fn solve_triangular(matrix: &[Self], triangle: Triangle, right: &[Self], shape: [usize; 2], result: &mut [Self]) {
                solve_triangular(matrix, triangle, right, shape, result);
            }

            fn qr(matrix: &[Self], shape: [usize; 2], width: usize, result: &mut [Self]) {
                qr(matrix, shape, width, result);
            }

            fn svd(matrix: &[Self], shape: [usize; 2], is_full: bool, result: &mut [Self]) {
                svd(matrix, shape, is_full, result).unwrap_or_else(|| result.fill(Self::NAN));
            }

            fn eigh(matrix: &[Self], size: usize, result: &mut [Self]) {
                eigh(matrix, size, result).unwrap_or_else(|| result.fill(Self::NAN));
            }
        }
    )*};
}
reals!(f32, f64);

/// The threads of the caller's pool. Small matrices come in batches, which have those already.
fn threads(size: usize) -> Par {
    if size < 128 { Par::Seq } else { faer::get_global_parallelism() }
}

/// Copies a matrix into one whose rows and columns lie the other way, in squares that stay in the cache.
fn copy<T: Copy>(from: MatRef<'_, T>, mut to: MatMut<'_, T>) {
    const SIDE: usize = 16;
    let (rows, columns) = from.shape();
    for row in (0..rows).step_by(SIDE) {
        for column in (0..columns).step_by(SIDE) {
            let (height, width) = (SIDE.min(rows - row), SIDE.min(columns - column));
            let square = to.as_mut().submatrix_mut(row, column, height, width);
            faer::zip!(square, from.submatrix(row, column, height, width))
                .for_each(|faer::unzip!(to, from)| *to = *from);
        }
    }
}

/// Column-major, as faer is fastest on it.
fn owned<T: RealField + Copy>(matrix: &[T], [rows, columns]: [usize; 2]) -> Mat<T> {
    let mut owned = Mat::zeros(rows, columns);
    copy(MatRef::from_row_major_slice(matrix, rows, columns), owned.as_mut());
    owned
}

/// Writes a matrix to the start of `result`, and gives the rest.
fn put<'a, T: Copy>(matrix: MatRef<'_, T>, result: &'a mut [T]) -> &'a mut [T] {
    let (rows, columns) = matrix.shape();
    let (own, rest) = result.split_at_mut(rows * columns);
    copy(matrix, MatMut::from_row_major_slice_mut(own, rows, columns));
    rest
}

fn cholesky<T: RealField + Copy>(matrix: &[T], size: usize, result: &mut [T]) {
    let (mut factor, threads) = (owned(matrix, [size; 2]), threads(size));
    let mut scratch = MemBuffer::new(llt::factor::cholesky_in_place_scratch::<T>(
        size,
        threads,
        Default::default(),
    ));
    let stack = MemStack::new(&mut scratch);
    match llt::factor::cholesky_in_place(
        factor.as_mut(),
        Default::default(),
        threads,
        stack,
        Default::default(),
    ) {
        Ok(_) => {
            put(factor.as_ref(), result);
            result.chunks_mut(size).enumerate().for_each(|(at, row)| row[at + 1..].fill(zero()));
        }
        Err(_) => result.fill(nan()),
    }
}

fn lu<T: RealField + Copy>(matrix: &[T], [rows, columns]: [usize; 2], result: &mut [T]) {
    let (mut factors, threads) = (owned(matrix, [rows, columns]), threads(rows.min(columns)));
    let needs = partial_pivoting::factor::lu_in_place_scratch::<usize, T>(
        rows,
        columns,
        threads,
        Default::default(),
    );
    let (mut order, mut inverse, mut scratch) =
        (vec![0usize; rows], vec![0usize; rows], MemBuffer::new(needs));
    let stack = MemStack::new(&mut scratch);
    let (found, _) = partial_pivoting::factor::lu_in_place(
        factors.as_mut(),
        &mut order,
        &mut inverse,
        threads,
        stack,
        Default::default(),
    );
    let mut swaps = found.transposition_count;
    put(factors.as_ref(), result);
    let (own, rest) = result.split_at_mut(rows * columns);
    // faer divides by a pivot of zero, where LAPACK passes over it.
    let has_no_inverse = |pivot: &T| is_finite(pivot) && !is_finite(&(from_f64::<T>(1.0) / *pivot));
    if factors.diagonal().column_vector().iter().any(has_no_inverse) {
        own.copy_from_slice(matrix);
        (order, swaps) = eliminate(own, [rows, columns]);
    }
    let numbers =
        order.iter().map(|&row| row as f64).chain([if swaps % 2 == 0 { 1.0 } else { -1.0 }]);
    rest.iter_mut().zip(numbers).for_each(|(place, number)| *place = from_f64(number));
}

/// Plain Gaussian elimination, which gives the order of the rows and the number of swaps.
fn eliminate<T: RealField + Copy>(
    matrix: &mut [T],
    [rows, columns]: [usize; 2],
) -> (Vec<usize>, usize) {
    let (mut order, mut swaps) = ((0..rows).collect::<Vec<_>>(), 0);
    for step in 0..rows.min(columns) {
        let size = |row: usize| abs(&matrix[row * columns + step]);
        let best =
            (step..rows).fold(step, |best, row| if size(row) > size(best) { row } else { best });
        (0..columns)
            .for_each(|column| matrix.swap(step * columns + column, best * columns + column));
        order.swap(step, best);
        swaps += usize::from(best != step);
        let (done, below) = matrix.split_at_mut((step + 1) * columns);
        let pivots = &done[step * columns + step..];
        for row in below.chunks_mut(columns).filter(|_| pivots[0] != zero()) {
            let factor = row[step] / pivots[0];
            row[step] = factor;
            row[step + 1..]
                .iter_mut()
                .zip(&pivots[1..])
                .for_each(|(it, pivot)| *it -= factor * *pivot);
        }
    }
    (order, swaps)
}

fn solve_triangular<T: RealField + Copy>(
    matrix: &[T],
    triangle: Triangle,
    right: &[T],
    [size, columns]: [usize; 2],
    result: &mut [T],
) {
    let (matrix, mut solution) =
        (MatRef::from_row_major_slice(matrix, size, size), owned(right, [size, columns]));
    let (right, threads) = (solution.as_mut(), threads(size.min(columns)));
    match (triangle.is_upper, triangle.is_unit) {
        (false, false) => triangular_solve::solve_lower_triangular_in_place(matrix, right, threads),
        (false, true) => {
            triangular_solve::solve_unit_lower_triangular_in_place(matrix, right, threads)
        }
        (true, false) => triangular_solve::solve_upper_triangular_in_place(matrix, right, threads),
        (true, true) => {
            triangular_solve::solve_unit_upper_triangular_in_place(matrix, right, threads)
        }
    }
    put(solution.as_ref(), result);
}

fn qr<T: RealField + Copy>(matrix: &[T], shape: [usize; 2], width: usize, result: &mut [T]) {
    let mut upper = owned(matrix, shape);
    let orthogonal = householder::factorise(upper.as_mut(), width, threads(shape[0].min(shape[1])));
    put(upper.subrows(0, width), put(orthogonal.as_ref(), result));
}

/// The matrix over its largest element, and that. faer's iterations need sizes near 1, and finite ones.
fn normalised<T: RealField + Copy>(matrix: &[T], shape: [usize; 2]) -> Option<(Mat<T>, T)> {
    let mut unit = matrix.iter().all(is_finite).then(|| owned(matrix, shape))?;
    let scale = Some(unit.norm_max()).filter(|&it| it > zero()).unwrap_or(from_f64(1.0));
    faer::zip!(unit.as_mut()).for_each(|faer::unzip!(it)| *it /= scale);
    Some((unit, scale))
}

/// Writes values, times a scale, to the start of `result`, and gives the rest.
fn put_scaled<'a, T: RealField + Copy + 'a>(
    values: impl Iterator<Item = &'a T>,
    scale: T,
    result: &mut [T],
) -> &mut [T] {
    let count = result.iter_mut().zip(values).map(|(place, value)| *place = *value * scale).count();
    &mut result[count..]
}

fn svd<T: RealField + Copy>(
    matrix: &[T],
    shape: [usize; 2],
    is_full: bool,
    result: &mut [T],
) -> Option<()> {
    let ((unit, scale), [rows, columns]) = (normalised(matrix, shape)?, shape);
    let rank = rows.min(columns);
    let (vectors, widths) = match is_full {
        _ if result.len() == rank => (ComputeSvdVectors::No, [0; 2]),
        true => (ComputeSvdVectors::Full, shape),
        false => (ComputeSvdVectors::Thin, [rank; 2]),
    };
    // It would start a tall matrix with its own QR, which drops small columns.
    let settings =
        SvdParams { qr_ratio_threshold: f64::INFINITY, ..<SvdParams as Auto<T>>::auto() };
    let (mut left, mut right) = (Mat::zeros(rows, widths[0]), Mat::zeros(columns, widths[1]));
    let (mut values, threads, has_vectors) =
        (Diag::zeros(rank), threads(rank), result.len() > rank);
    let mut scratch = MemBuffer::new(svd::svd_scratch::<T>(
        rows,
        columns,
        vectors,
        vectors,
        threads,
        settings.into(),
    ));
    let [u, v] = [&mut left, &mut right].map(|it| has_vectors.then(|| it.as_mut()));
    svd::svd(
        unit.as_ref(),
        values.as_mut(),
        u,
        v,
        threads,
        MemStack::new(&mut scratch),
        settings.into(),
    )
    .ok()?;
    let rest = put_scaled(values.column_vector().iter(), scale, result);
    put(right.transpose(), put(left.as_ref(), rest));
    Some(())
}

fn eigh<T: RealField + Copy>(matrix: &[T], size: usize, result: &mut [T]) -> Option<()> {
    let (unit, scale) = normalised(matrix, [size; 2])?;
    if result.len() == size {
        put_scaled(unit.self_adjoint_eigenvalues(Side::Lower).ok()?.iter(), scale, result);
        return Some(());
    }
    let factors = unit.self_adjoint_eigen(Side::Lower).ok()?;
    put(factors.U(), put_scaled(factors.S().column_vector().iter(), scale, result));
    Some(())
}
