//! From diagonals to matrices, and back.

use super::Tensor;
use crate::{Result, base::require};

#[coracle_derive::ops]
impl Tensor {
    /// The sum of a matrix's diagonal.
    pub fn trace(&self) -> Result<Self> {
        require!(self.ndim() == 2, "trace", "shape {:?} is no matrix", self.shape());
        self.diagonal(0, 0, 1)?.sum(0, false)
    }

    /// A matrix with this vector on a diagonal, or a diagonal of this matrix.
    pub fn diag(&self, diagonal: isize) -> Result<Self> {
        let shape = self.shape();
        require!(matches!(shape.len(), 1 | 2), "diag", "shape {shape:?} is no vector or matrix");
        if shape.len() == 1 {
            self.diag_embed(diagonal, 0, 1)
        } else {
            self.diagonal(diagonal, 0, 1)
        }
    }

    /// Puts the last dimension on a diagonal of two new ones, which are `dim1` and `dim2` of the result.
    pub fn diag_embed(&self, offset: isize, dim1: isize, dim2: isize) -> Result<Self> {
        let count = self.shape()[self.axis("diag_embed", -1)?];
        let at = Self::arange(count, self.device())?;
        let square = at.unsqueeze(1)?.eq(&at)?.where_cond(self.unsqueeze(-1)?, false)?;
        let (above, below) = (offset.max(0), offset.min(0).saturating_neg());
        square
            .pad([above, below, below, above], super::PadMode::Constant(0.0))?
            .movedim([-2, -1], [dim1, dim2])
    }
}
