//! Systems whose matrix is a triangle.

use coracle_dense::linalg::Triangle as Form;

use super::{
    kernels::{Kernel, first_block, takes_whole},
    operands::{on_reals, require_right_side, require_square},
};
use crate::{PadMode, Result, Tensor, base::Violation, tensor::autocast::exactly};

/// The part of a matrix that counts. The rest is not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// The diagonal, and what lies below it.
    Lower,
    /// The diagonal, and what lies above it.
    Upper,
    /// What lies below the diagonal, which counts as ones.
    UnitLower,
    /// What lies above the diagonal, which counts as ones.
    UnitUpper,
}

impl Triangle {
    fn form(self) -> Form {
        Form {
            is_upper: matches!(self, Self::Upper | Self::UnitUpper),
            is_unit: matches!(self, Self::UnitLower | Self::UnitUpper),
        }
    }

    fn from_form(Form { is_upper, is_unit }: Form) -> Self {
        [[Self::Lower, Self::Upper], [Self::UnitLower, Self::UnitUpper]][usize::from(is_unit)]
            [usize::from(is_upper)]
    }

    pub(super) fn transposed(self) -> Self {
        Self::from_form(Form { is_upper: !self.form().is_upper, ..self.form() })
    }

    /// The elements that are read, and zeros.
    pub(super) fn of(self, a: &Tensor) -> Result<Tensor> {
        let Form { is_upper, is_unit } = self.form();
        if is_upper { a.triu(is_unit.into()) } else { a.tril(-i32::from(is_unit)) }
    }

    /// `A⁻¹ B` for real matrices, with no check.
    pub(super) fn solve(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let solution = exactly(|| self.in_blocks(&a.detach(), &b.detach()))?;
        let (saved, result, shape) = (a.clone(), solution.clone(), b.shape().to_vec());
        Ok(solution.record_jointly(&[a, b], move |pull| {
            let of_right = self.transposed().solve(&saved.mt()?, pull.grad)?;
            pull.each(|operand| match operand {
                0 => self
                    .of(&of_right.matmul(&pull.result(&result).mt()?)?)?
                    .neg()?
                    .summed_to(saved.shape()),
                _ => of_right.summed_to(&shape),
            })
        }))
    }

    /// `B A⁻¹`
    pub(super) fn solve_from_right(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.transposed().solve(&a.mt()?, &b.mt()?)?.mt()
    }

    fn in_blocks(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if takes_whole(a) || a.numel() == 0 || b.numel() == 0 {
            return self.by_kernel(a, b);
        }
        let first = first_block(a.sides()[0]);
        let ([top, bottom], [upper_rows, lower_rows]) = (a.cut(-2, first)?, b.cut(-2, first)?);
        let ([top_left, top_right], [bottom_left, bottom_right]) =
            (top.cut(-1, first)?, bottom.cut(-1, first)?);
        let parts = if self.form().is_upper {
            let lower = self.in_blocks(&bottom_right, &lower_rows)?;
            [self.in_blocks(&top_left, &upper_rows.sub(top_right.matmul(&lower)?)?)?, lower]
        } else {
            let upper = self.in_blocks(&top_left, &upper_rows)?;
            let lower =
                self.in_blocks(&bottom_right, &lower_rows.sub(bottom_left.matmul(&upper)?)?)?;
            [upper, lower]
        };
        Tensor::cat(&parts, -2)
    }

    /// Many columns go in groups, each of which is an item of the kernel.
    fn by_kernel(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (kernel, [rows, columns]) = (Kernel::Triangular(self.form()), b.sides());
        let mut width = if b.is_on_cpu() { columns } else { 128 };
        while width > 1 && !b.has_room_for(rows * width) {
            width /= 2;
        }
        if columns <= width || b.numel() == 0 {
            return kernel.apply(&[a, b]);
        }
        let padded =
            b.pad([0, columns.next_multiple_of(width) - columns], PadMode::Constant(0.0))?;
        let groups = padded.unflatten(-1, (-1, width))?.movedim(-2, -3)?;
        kernel
            .apply(&[&a.unsqueeze(-3)?, &groups])?
            .movedim(-3, -2)?
            .flatten(-2, -1)?
            .narrow(-1, 0, columns)
    }
}

/// The `X` for which `A X = B`, where `A` is a triangle of `a`. For `X A = B`, transpose both and the result.
#[coracle_derive::ops]
#[track_caller]
pub fn solve_triangular(a: &Tensor, b: &Tensor, triangle: Triangle) -> Result<Tensor> {
    let _site = crate::base::Site::enter("solve_triangular");
    checked_solve("solve_triangular", a, b, triangle)
}

pub(super) fn checked_solve(
    op: &'static str,
    a: &Tensor,
    b: &Tensor,
    triangle: Triangle,
) -> Result<Tensor> {
    require_square(op, a)?;
    require_right_side(op, a, b)?;
    let solve = |a: &Tensor, b: &Tensor, triangle: Triangle| {
        on_reals(op, [a, b], |[a, b]| triangle.solve(&a, &b))
    };
    if triangle.form().is_unit {
        // The diagonal's blocks would otherwise be read.
        return if a.dtype().is_complex() {
            solve(&triangle.of(a)?, b, triangle)
        } else {
            solve(a, b, triangle)
        };
    }
    let diagonal = a.main_diagonal()?;
    let solution = if a.dtype().is_complex() {
        // A complex diagonal would make the blocks stick out of the triangle, so it is divided out.
        let (scales, unit) = (
            diagonal.unsqueeze(-1)?,
            Triangle::from_form(Form { is_unit: true, ..triangle.form() }),
        );
        solve(&unit.of(a)?.div(&scales)?, &b.div(&scales)?, unit)?
    } else {
        solve(a, b, triangle)?
    };
    solution.unless_matrix(&diagonal.eq(0)?.any(-1, false)?, Violation::Singular)
}
