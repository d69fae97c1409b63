//! What the functions share: checks of their matrices, complex ones as real ones, and gradients of several factors.

use crate::{
    DType, Result, Tensor,
    base::{Violation, require},
    tensor::{autocast::exactly, promote::promote, tape::is_recording, wide::refuse_mixing},
};

impl Tensor {
    /// A Hermitian matrix's diagonal is real, whatever is stored there.
    pub(super) fn with_real_diagonal(&self) -> Result<Self> {
        match self.dtype().is_complex() {
            true => {
                self.real()?.eye_like()?.ne(0)?.where_cond(self.real()?.to_dtype(DType::C64)?, self)
            }
            false => Ok(self.clone()),
        }
    }

    /// The rows and columns of its matrices.
    pub(super) fn sides(&self) -> [usize; 2] {
        [2, 1].map(|back| self.shape()[self.ndim() - back])
    }

    pub(super) fn batch(&self) -> &[usize] {
        &self.shape()[..self.ndim() - 2]
    }

    pub(super) fn mt(&self) -> Result<Self> {
        self.transpose(-2, -1)
    }

    pub(super) fn main_diagonal(&self) -> Result<Self> {
        self.diagonal(0, -2, -1)
    }

    /// So many rows or columns, and the rest.
    pub(super) fn cut(&self, dim: isize, first: usize) -> Result<[Self; 2]> {
        Ok([
            self.narrow(dim, 0, first)?,
            self.narrow(dim, first as isize, self.size(dim)? - first)?,
        ])
    }

    /// Ones on the diagonal, with this shape but for the batch.
    pub(super) fn eye_like(&self) -> Result<Self> {
        let [rows, columns] = self.sides().map(|count| Self::arange(count, self.device()));
        rows?.unsqueeze(1)?.eq(columns?)?.cast_like(self)
    }

    /// These matrices, whose eval fails if `is_bad`, which has the shape of a batch, is true of one.
    pub(super) fn unless_matrix(&self, is_bad: &Self, violation: Violation) -> Result<Self> {
        const MOST_NAMED: i32 = 1 << 25;
        if is_bad.numel() == 0 {
            return Ok(self.clone());
        }
        let numbers = Self::arange(is_bad.numel(), self.device())?
            .add(i32::from(is_bad.ndim() > 0))?
            .minimum(MOST_NAMED)?;
        let codes = numbers.mul(Violation::MATRIX_STEP)?.add(violation.index())?;
        let first = is_bad.flatten(0, -1)?.where_cond(codes, 0)?.min()?;
        first.checked_zero()?.eq(0)?.where_cond(self, 0)
    }
}

pub(super) fn epsilon(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}

pub(super) fn require_matrices(op: &'static str, a: &Tensor) -> Result<()> {
    require!(a.ndim() >= 2 && a.dtype().is_inexact(), op, "it takes matrices of floats, not {a:?}");
    Ok(())
}

pub(super) fn require_square(op: &'static str, a: &Tensor) -> Result<()> {
    require_matrices(op, a)?;
    require!(a.sides()[0] == a.sides()[1], op, "it takes square matrices, not {a:?}");
    Ok(())
}

pub(super) fn require_right_side(op: &'static str, a: &Tensor, b: &Tensor) -> Result<()> {
    require!(
        b.ndim() >= 2 && b.sides()[0] == a.sides()[0],
        op,
        "{b:?} must have as many rows as {a:?}"
    );
    let fits = Tensor::broadcast_shapes(a.batch(), b.batch()).is_ok();
    require!(fits, op, "the batches of {a:?} and {b:?} do not broadcast");
    Ok(())
}

/// Has `work` see a right side that is a vector, or a batch of them, as columns.
pub(super) fn with_columns(
    a: &Tensor,
    b: &Tensor,
    work: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let is_vector = b.ndim() == 1 || b.shape() == &a.shape()[..a.ndim() - 1];
    if is_vector { work(&b.unsqueeze(-1)?)?.squeeze(-1) } else { work(b) }
}

/// Each element `x + iy` as the block [[x, -y], [y, x]]. Sums, products and adjoints of these are those of the complex matrices.
fn as_real(a: &Tensor) -> Result<Tensor> {
    let (real, imag) = (a.real()?, a.imag()?);
    let rows = [Tensor::stack(&[&real, &imag.neg()?], -1)?, Tensor::stack(&[&imag, &real], -1)?];
    Tensor::stack(&rows, -3)?.flatten(-2, -1)?.flatten(-3, -2)
}

fn as_complex(blocks: &Tensor) -> Result<Tensor> {
    let columns = blocks.slice(-1, 0, i64::MAX, 2)?;
    Tensor::complex(&columns.slice(-2, 0, i64::MAX, 2)?, &columns.slice(-2, 1, i64::MAX, 2)?)
}

/// Runs `work` on f32 or f64 matrices that stand for these. It gives matrices, which get the operands' common dtype.
pub(super) fn on_reals<const N: usize>(
    op: &'static str,
    operands: [&Tensor; N],
    work: impl FnOnce([Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let dtype = operands.iter().fold(operands[0].dtype(), |dtype, it| promote(dtype, it.dtype()));
    let reals = operands.iter().map(|it| {
        refuse_mixing(op, dtype, it)?;
        let wide = it.to_dtype(dtype.widened())?;
        if dtype.is_complex() { as_real(&wide) } else { Ok(wide) }
    });
    let reals = reals.collect::<Result<Vec<_>>>()?.try_into().expect("there is one for each");
    let result = exactly(|| work(reals))?;
    if dtype.is_complex() { as_complex(&result) } else { result.to_dtype(dtype) }
}

/// The same for sorted singular values or eigenvalues, each of which a complex matrix's blocks have twice.
pub(super) fn spectrum_of(
    a: &Tensor,
    work: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if !a.dtype().is_complex() {
        return exactly(|| work(&a.widened()?))?.cast_like(a);
    }
    let twice = exactly(|| work(&as_real(a)?))?;
    // Second derivatives would divide by the gaps within these pairs.
    let twice = twice.detach().record(&[&twice], |grad, _| {
        require!(
            !is_recording(),
            "linalg",
            "the spectrum of a c64 matrix has no second derivative, nor a jvp"
        );
        Ok(grad.clone())
    });
    twice.unflatten(-1, [twice.size(-1)? / 2, 2])?.mean(-1, false)
}

/// Runs `work`, which takes no complex matrix, in f32 or f64. Its results get the dtype of `a`.
pub(super) fn factors_of<const N: usize>(
    op: &'static str,
    a: &Tensor,
    work: impl FnOnce(&Tensor) -> Result<[Tensor; N]>,
) -> Result<[Tensor; N]> {
    require!(!a.dtype().is_complex(), op, "it does not take c64");
    let mut factors = exactly(|| work(&a.widened()?))?;
    for factor in &mut factors {
        *factor = factor.cast_like(a)?;
    }
    Ok(factors)
}

/// Gives a matrix's gradient from all its factors, the place of one, and the gradient of that one.
pub(super) type Pullback<const N: usize> = fn(&[Tensor; N], usize, &Tensor) -> Result<Tensor>;

/// Makes `factors` differentiable. Each has a step of its own, so that one which is not used adds no term: those of
/// vectors are infinite where values repeat. A rule records the others afresh, since holding them would make a cycle.
pub(super) fn recorded<const N: usize>(
    a: &Tensor,
    factors: &[Tensor; N],
    pullback: Pullback<N>,
) -> [Tensor; N] {
    std::array::from_fn(|which| {
        let (saved, plain) = (a.clone(), factors.each_ref().map(Tensor::detach));
        plain[which].clone().record(&[a], move |grad, _| {
            exactly(|| pullback(&recorded(&saved, &plain, pullback), which, grad))
        })
    })
}
