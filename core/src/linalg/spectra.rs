//! Singular values, and the eigenvalues of symmetric matrices. The signs of their vectors may differ between devices.

use super::{
    QrMode, Triangle,
    kernels::{Extent, Kernel, SMALL_TO_TURN, unpacked},
    operands::{factors_of, recorded, require_matrices, require_square, spectrum_of},
    qr,
};
use crate::{
    Result, Tensor,
    base::{Site, Violation, require},
    tensor::tape::is_recording,
};

fn is_turned_here(a: &Tensor) -> bool {
    !a.is_on_cpu() && a.sides().iter().all(|&side| side <= SMALL_TO_TURN)
}

/// Over the size of its largest element, so that no square overflows or vanishes, and that size.
fn normalised(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let largest = a.abs()?.amax([-2, -1], true)?;
    let scale = largest.eq(0)?.where_cond(1, largest)?;
    Ok((a.div(&scale)?, scale.squeeze(-1)?))
}

/// The orthogonal matrix that makes the columns of `a` orthogonal.
fn turns(a: &Tensor) -> Result<Tensor> {
    let [rows, columns] = a.sides();
    let rough = Kernel::Turns.apply(&[a])?.narrow(-2, rows as isize, columns)?;
    // A step of Newton's method takes out what rounding has added up over the turns.
    let excess = rough.mt()?.matmul(&rough)?.sub(rough.eye_like()?)?;
    rough.sub(rough.matmul(&excess)?.mul(0.5)?)
}

fn columns_in(order: &Tensor, a: &Tensor) -> Result<Tensor> {
    a.pick(a.ndim() - 1, &order.unsqueeze(-2)?)
}

/// Makes the evals of a matrix's factors fail if it is not finite.
fn of_finite<const N: usize>(a: &Tensor, mut factors: [Tensor; N]) -> Result<[Tensor; N]> {
    let is_bad = a.isfinite()?.all([-2, -1], false)?.logical_not()?;
    for factor in &mut factors {
        *factor = factor.unless_matrix(&is_bad, Violation::NotFinite)?;
    }
    Ok(factors)
}

/// `S`, `U` and the transpose of `V`, with no gradient.
pub(super) fn singular_factors(a: &Tensor, extent: Extent) -> Result<[Tensor; 3]> {
    let (a, [rows, columns]) = (&a.detach(), a.sides());
    let rank = rows.min(columns);
    let [left, right] = if extent == Extent::Full { [rows, columns] } else { [rank; 2] };
    if a.numel() == 0 {
        let zeros =
            |shape: &[usize]| Tensor::zeros([a.batch(), shape].concat(), a.dtype(), a.device());
        let eye = |shape: &[usize]| zeros(shape).and_then(|it| it.add(it.eye_like()?));
        return Ok([zeros(&[rank])?, eye(&[rows, left])?, eye(&[right, columns])?]);
    }
    if !is_turned_here(a) {
        let packed = Kernel::Svd { vectors: Some(extent) }.apply_on_host(a)?;
        return of_finite(a, unpacked(&packed, [&[rank], &[rows, left], &[right, columns]])?);
    }
    if rows < columns {
        let [values, left, right] = singular_factors(&a.mt()?, extent)?;
        return Ok([values, right.mt()?, left.mt()?]);
    }
    let (unit, scale) = normalised(a)?;
    let turns = turns(&unit)?;
    let turned = unit.matmul(&turns)?;
    let (lengths, order) = turned.vector_norm(2.0, -2, false)?.sort(-1, true)?;
    // Dividing the columns by their lengths would give no direction for those of length zero.
    let mode = if extent == Extent::Full { QrMode::Complete } else { QrMode::Reduced };
    let [directions, upper] = qr::factorised(&columns_in(&order, &turned)?, mode)?;
    let signs = upper.main_diagonal()?.lt(0)?.where_cond(-1, 1)?.unsqueeze(-2)?;
    of_finite(a, [lengths.mul(scale)?, directions, columns_in(&order, &turns)?.mul(signs)?.mt()?])
}

/// `1 / (x[j] - x[i])` at row `i` and column `j`, and zero on the diagonal.
fn inverse_gaps(values: &Tensor) -> Result<Tensor> {
    let gaps = values.unsqueeze(-2)?.sub(values.unsqueeze(-1)?)?;
    let is_diagonal = gaps.eye_like()?.ne(0)?;
    is_diagonal.where_cond(0, is_diagonal.where_cond(1, gaps)?.reciprocal()?)
}

/// The gradient of the left vectors gives that of the matrix, but for its factor of right vectors.
fn through_vectors(values: &Tensor, vectors: &Tensor, grad: &Tensor) -> Result<Tensor> {
    let (inner, values_row) = (vectors.mt()?.matmul(grad)?, values.unsqueeze(-2)?);
    let within = vectors.matmul(
        &inner.sub(inner.mt()?)?.mul(inverse_gaps(&values.square()?)?)?.mul(&values_row)?,
    )?;
    let [rows, rank] = vectors.sides();
    if rows == rank {
        Ok(within)
    } else {
        within.add(grad.sub(vectors.matmul(&inner)?)?.div(values_row)?)
    }
}

/// As in PyTorch, the vectors of the null spaces pass no gradient.
fn singular_pullback(
    [values, left, right]: &[Tensor; 3],
    which: usize,
    grad: &Tensor,
) -> Result<Tensor> {
    let rank = values.size(-1)?;
    let (left, right) = (left.narrow(-1, 0, rank)?, right.narrow(-2, 0, rank)?);
    match which {
        0 => left.mul(grad.unsqueeze(-2)?)?.matmul(&right),
        1 => through_vectors(values, &left, &grad.narrow(-1, 0, rank)?)?.matmul(&right),
        _ => left.matmul(
            &through_vectors(values, &right.mt()?, &grad.narrow(-2, 0, rank)?.mt()?)?.mt()?,
        ),
    }
}

/// `U`, `S` and `Vh` for which `U diag(S) Vh = A`, with the largest singular value first. With `full_matrices`, `U` and `Vh`
/// are square.
#[coracle_derive::ops]
#[track_caller]
pub fn svd(a: &Tensor, full_matrices: bool) -> Result<(Tensor, Tensor, Tensor)> {
    let _site = Site::enter("svd");
    require_matrices("svd", a)?;
    let extent = if full_matrices { Extent::Full } else { Extent::Thin };
    let [values, left, right] = factors_of("svd", a, |a| {
        Ok(recorded(a, &singular_factors(a, extent)?, singular_pullback))
    })?;
    Ok((left, values, right))
}

/// Whether the host can leave out the vectors, which a gradient would need.
fn needs_values_alone(a: &Tensor) -> bool {
    !(is_turned_here(a) || a.numel() == 0 || (a.requires_grad() && is_recording()))
}

/// The singular values, largest first.
#[coracle_derive::ops]
#[track_caller]
pub fn svdvals(a: &Tensor) -> Result<Tensor> {
    let _site = Site::enter("svdvals");
    require_matrices("svdvals", a)?;
    spectrum_of(a, |a| {
        if needs_values_alone(a) {
            let [values] = of_finite(a, [Kernel::Svd { vectors: None }.apply_on_host(a)?])?;
            return Ok(values);
        }
        let [values, ..] = recorded(a, &singular_factors(a, Extent::Thin)?, singular_pullback);
        Ok(values)
    })
}

/// The symmetric matrix that a triangle stands for, with no gradient.
fn mirrored(op: &'static str, a: &Tensor, triangle: Triangle) -> Result<Tensor> {
    require!(
        matches!(triangle, Triangle::Lower | Triangle::Upper),
        op,
        "it reads the diagonal too"
    );
    let lower = if triangle == Triangle::Upper { a.detach().mt()? } else { a.detach() };
    lower.tril(0)?.add(lower.tril(-1)?.mt()?)
}

/// The eigenvalues and eigenvectors, with no gradient.
fn eigen_factors(symmetric: &Tensor) -> Result<[Tensor; 2]> {
    let size = symmetric.sides()[0];
    if symmetric.numel() == 0 {
        return Ok([symmetric.main_diagonal()?, symmetric.clone()]);
    }
    if !is_turned_here(symmetric) {
        let packed = Kernel::Eigh { has_vectors: true }.apply_on_host(symmetric)?;
        return of_finite(symmetric, unpacked(&packed, [&[size], &[size, size]])?);
    }
    // Once it is shifted so that no eigenvalue is negative, its singular vectors are its eigenvectors.
    let (unit, scale) = normalised(symmetric)?;
    let vectors =
        turns(&unit.add(unit.eye_like()?.mul(unit.vector_norm(2.0, [-2, -1], true)?)?)?)?;
    let (values, order) = unit.matmul(&vectors)?.mul(&vectors)?.sum(-2, false)?.sort(-1, false)?;
    of_finite(symmetric, [values.mul(scale)?, columns_in(&order, &vectors)?])
}

fn eigen_pullback([values, vectors]: &[Tensor; 2], which: usize, grad: &Tensor) -> Result<Tensor> {
    if which == 0 {
        return vectors.mul(grad.unsqueeze(-2)?)?.matmul(&vectors.mt()?);
    }
    let inner = vectors.mt()?.matmul(grad)?;
    vectors
        .matmul(&inner.sub(inner.mt()?)?.mul(inverse_gaps(values)?)?.mul(0.5)?)?
        .matmul(&vectors.mt()?)
}

/// The eigenvalues of the symmetric matrix that a triangle of `a` stands for, smallest first, and its eigenvectors as
/// columns. The gradient is symmetric.
#[coracle_derive::ops]
#[track_caller]
pub fn eigh(a: &Tensor, triangle: Triangle) -> Result<(Tensor, Tensor)> {
    const OP: &str = "eigh";
    let _site = Site::enter(OP);
    require_square(OP, a)?;
    factors_of(OP, a, |a| {
        Ok(recorded(a, &eigen_factors(&mirrored(OP, a, triangle)?)?, eigen_pullback))
    })
    .map(Into::into)
}

/// The eigenvalues that [`eigh`] gives. The matrix may be complex too, and is then Hermitian.
#[coracle_derive::ops]
#[track_caller]
pub fn eigvalsh(a: &Tensor, triangle: Triangle) -> Result<Tensor> {
    const OP: &str = "eigvalsh";
    let _site = Site::enter(OP);
    require_square(OP, a)?;
    spectrum_of(&a.with_real_diagonal()?, |a| {
        let symmetric = mirrored(OP, a, triangle)?;
        if needs_values_alone(a) {
            let [values] = of_finite(
                &symmetric,
                [Kernel::Eigh { has_vectors: false }.apply_on_host(&symmetric)?],
            )?;
            return Ok(values);
        }
        let [values, _] = recorded(a, &eigen_factors(&symmetric)?, eigen_pullback);
        Ok(values)
    })
}
