//! QR by reflections, on faer's products.
//!
//! faer's own QR takes a column for zero if little of it is new: less than 16 ε times the number of rows. For
//! 10,000 rows of f32 that is 2% of it.

use faer::{
    Accum, Mat, MatMut, MatRef, Par,
    linalg::matmul::matmul,
    reborrow::{Reborrow, ReborrowMut},
    traits::{
        RealField,
        math_utils::{hypot, one, zero},
    },
};

/// So many columns are reflected before the rest of the matrix follows.
const PANEL: usize = 48;

/// Multiplies by `I - V T Vᵀ`, which is a product of reflections.
fn reflect<T: RealField + Copy>(
    vectors: MatRef<'_, T>,
    triangle: MatRef<'_, T>,
    target: MatMut<'_, T>,
    threads: Par,
) {
    let product = |left: MatRef<'_, T>, right: MatRef<'_, T>| {
        let mut product = Mat::zeros(left.nrows(), right.ncols());
        matmul(product.as_mut(), Accum::Replace, left, right, one(), threads);
        product
    };
    let shares = product(triangle, product(vectors.transpose(), target.rb()).as_ref());
    matmul(target, Accum::Add, vectors, shares.as_ref(), -one::<T>(), threads);
}

/// Makes a panel upper triangular, and gives the `V` and the `T` whose transpose does that.
fn triangulate<T: RealField + Copy>(mut panel: MatMut<'_, T>) -> (Mat<T>, Mat<T>) {
    let (rows, columns) = panel.shape();
    let (mut vectors, mut triangle) =
        (Mat::<T>::identity(rows, columns), Mat::<T>::zeros(columns, columns));
    for at in 0..columns {
        let (head, tail) = (panel[(at, at)], panel.rb().col(at).get(at + 1..).norm_l2());
        if tail == zero() {
            continue;
        }
        let length = if head < zero() { hypot(&head, &tail) } else { -hypot(&head, &tail) };
        for row in at + 1..rows {
            vectors[(row, at)] = std::mem::replace(&mut panel[(row, at)], zero()) / (head - length);
        }
        (panel[(at, at)], triangle[(at, at)]) = (length, (length - head) / length);
        let vector = vectors.get(at.., at..at + 1);
        reflect(
            vector,
            triangle.get(at..at + 1, at..at + 1),
            panel.rb_mut().get_mut(at.., at + 1..),
            Par::Seq,
        );

        let (mut overlaps, weight) = (Mat::zeros(at, 1), -triangle[(at, at)]);
        matmul(
            overlaps.as_mut(),
            Accum::Replace,
            vectors.get(at.., ..at).transpose(),
            vector,
            weight,
            Par::Seq,
        );
        let (earlier, column) = triangle.get_mut(..at, ..at + 1).split_at_col_mut(at);
        matmul(column, Accum::Replace, earlier.rb(), overlaps.as_ref(), one(), Par::Seq);
    }
    (vectors, triangle)
}

/// Turns the matrix into `R`, and gives the first `width` columns of `Q`.
pub fn factorise<T: RealField + Copy>(
    mut matrix: MatMut<'_, T>,
    width: usize,
    threads: Par,
) -> Mat<T> {
    let (rank, mut panels) = (matrix.nrows().min(matrix.ncols()), Vec::new());
    for start in (0..rank).step_by(PANEL) {
        let (panel, rest) =
            matrix.rb_mut().get_mut(start.., start..).split_at_col_mut(PANEL.min(rank - start));
        let (vectors, triangle) = triangulate(panel);
        reflect(vectors.as_ref(), triangle.transpose(), rest, threads);
        panels.push((start, vectors, triangle));
    }
    let mut orthogonal = Mat::identity(matrix.nrows(), width);
    for (start, vectors, triangle) in panels.into_iter().rev() {
        reflect(vectors.as_ref(), triangle.as_ref(), orthogonal.get_mut(start.., start..), threads);
    }
    orthogonal
}
