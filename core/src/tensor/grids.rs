//! Tiling, turning and differencing of grids.

use std::borrow::Borrow;

use super::{Ints, Tensor, dims::collect};
use crate::{DType, Result, base::require};

/// Which dimension of a [`Tensor::meshgrid`] each of the first two vectors lies along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexing {
    /// Rows, and then columns, as in a matrix.
    Ij,
    /// Columns, and then rows, as in a plot.
    Xy,
}

#[coracle_derive::ops]
impl Tensor {
    /// [`repeat`](Self::repeat), but with fewer counts than dimensions, they are those of the last ones.
    pub fn tile(&self, counts: impl Ints) -> Result<Self> {
        let counts = collect(&counts);
        self.repeat([&vec![1; self.ndim().saturating_sub(counts.len())], &counts[..]].concat())
    }

    /// Each vector along a dimension of its own, and repeated along those of the others.
    pub fn meshgrid<T: Borrow<Self>>(vectors: &[T], indexing: Indexing) -> Result<Vec<Self>> {
        let vectors: Vec<&Self> = vectors.iter().map(Borrow::borrow).collect();
        require!(
            vectors.iter().all(|it| it.ndim() <= 1),
            "meshgrid",
            "it takes vectors, not {vectors:?}"
        );
        let is_swapped = indexing == Indexing::Xy && vectors.len() > 1;
        let axis_of = |at: usize| if is_swapped && at < 2 { 1 - at } else { at };
        let shape: Vec<_> = (0..vectors.len()).map(|at| vectors[axis_of(at)].numel()).collect();
        let grid = |(at, it): (usize, &&Self)| it.along(axis_of(at), shape.len())?.expand(&shape);
        vectors.iter().enumerate().map(grid).collect()
    }

    /// Turns it by so many right angles, from the first of two dimensions towards the second.
    pub fn rot90(&self, turns: i64, dims: impl Ints) -> Result<Self> {
        let axes = self.axes("rot90", &dims)?;
        require!(axes.len() == 2, "rot90", "it needs two dimensions, not {:?}", collect(&dims));
        let (first, second) = (axes[0] as isize, axes[1] as isize);
        (0..turns.rem_euclid(4))
            .try_fold(self.clone(), |it, _| it.flip(second)?.transpose(first, second))
    }

    /// The differences of neighbours along a dimension, taken `n` times. The other two tensors are joined on first.
    pub fn diff(
        &self,
        n: usize,
        dim: isize,
        prepend: Option<&Self>,
        append: Option<&Self>,
    ) -> Result<Self> {
        let axis = self.axis("diff", dim)?;
        if n == 0 {
            return Ok(self.ignoring(&prepend.into_iter().chain(append).collect::<Vec<_>>()));
        }
        let joined = match prepend.or(append) {
            Some(_) => Self::cat(
                &prepend.into_iter().chain([self]).chain(append).collect::<Vec<_>>(),
                dim,
            )?,
            None => self.clone(),
        };
        (0..n.min(joined.shape()[axis])).try_fold(joined, |it, _| {
            let [before, after] =
                [0, 1].map(|start| it.sliced(axis, start, it.shape()[axis] - 1, 1));
            if it.dtype() == DType::Bool { after.ne(before) } else { after.sub(before) }
        })
    }

    /// From [.., C, H * r, W * r] to [.., C * r * r, H, W], where `r` is the factor.
    pub fn pixel_unshuffle(&self, downscale_factor: usize) -> Result<Self> {
        let (shape, factor) = (self.shape(), downscale_factor);
        require!(
            shape.len() >= 3
                && factor > 0
                && shape[shape.len() - 2..].iter().all(|it| it.is_multiple_of(factor)),
            "pixel_unshuffle",
            "shape {shape:?} must be [.., C, H, W], where {factor} divides H and W"
        );
        let rows = self.unflatten(-2, [self.size(-2)? / factor, factor])?;
        let split = rows.unflatten(-1, [self.size(-1)? / factor, factor])?;
        split.movedim([-3, -1], [-4, -3])?.flatten(-5, -3)
    }
}
