//! Splitting, repeating and shifting.

use super::{
    Ints, Tensor,
    dims::{collect, element_count, shape_from},
};
use crate::{
    Result,
    base::require,
    ir::graph::{Dims, Layout},
};

#[coracle_derive::ops]
impl Tensor {
    /// Moves some dimensions to new places, and keeps the others in order.
    pub fn movedim(&self, source: impl Ints, destination: impl Ints) -> Result<Self> {
        let (from, to) = (self.axes("movedim", &source)?, self.axes("movedim", &destination)?);
        require!(from.len() == to.len(), "movedim", "{from:?} and {to:?} must be equally long");
        let mut others = (0..self.ndim()).filter(|axis| !from.contains(axis));
        let moved_to = |place| to.iter().position(|&it| it == place).map(|at| from[at]);
        let order = (0..self.ndim()).filter_map(|place| moved_to(place).or_else(|| others.next()));
        Ok(self.permuted(&order.collect::<Dims>()))
    }

    /// Views of consecutive parts of a dimension, with these sizes.
    pub fn split_with_sizes(&self, sizes: &[usize], dim: isize) -> Result<Vec<Self>> {
        let axis = self.axis("split", dim)?;
        require!(
            sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size)) == self.shape()[axis],
            "split",
            "{sizes:?} do not add up to dimension {dim} of shape {:?}",
            self.shape()
        );
        let starts = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)));
        Ok(starts.zip(sizes).map(|(start, &size)| self.sliced(axis, start, size, 1)).collect())
    }

    /// Views of `size` positions each. The last may be shorter.
    pub fn split(&self, size: usize, dim: isize) -> Result<Vec<Self>> {
        let total = self.shape()[self.axis("split", dim)?];
        require!(size > 0 || total == 0, "split", "the size must be positive");
        let starts = (0..total.max(1)).step_by(size.max(1));
        self.split_with_sizes(&starts.map(|start| size.min(total - start)).collect::<Vec<_>>(), dim)
    }

    /// At most `chunks` views of equal size. The last may be shorter.
    pub fn chunk(&self, chunks: usize, dim: isize) -> Result<Vec<Self>> {
        require!(chunks > 0, "chunk", "the number of chunks must be positive");
        match self.shape()[self.axis("chunk", dim)?] {
            0 => Ok(vec![self.clone(); chunks]),
            total => self.split(total.div_ceil(chunks), dim),
        }
    }

    /// A view of each position of a dimension, which is removed.
    pub fn unbind(&self, dim: isize) -> Result<Vec<Self>> {
        (0..self.shape()[self.axis("unbind", dim)?])
            .map(|at| self.select(dim, at as isize))
            .collect()
    }

    /// Tiles it so many times along each dimension. More counts add leading dimensions.
    pub fn repeat(&self, counts: impl Ints) -> Result<Self> {
        let counts = shape_from("repeat", &counts)?;
        require!(
            counts.len() >= self.ndim(),
            "repeat",
            "{counts:?} is shorter than shape {:?}",
            self.shape()
        );
        let sizes = [&vec![1; counts.len() - self.ndim()], self.shape()].concat();
        let pairs = |outer: &dyn Fn(usize) -> usize| -> Dims {
            (0..sizes.len()).flat_map(|at| [outer(at), sizes[at]]).collect()
        };
        let tiled = pairs(&|at| counts[at]);
        element_count("repeat", &tiled)?;
        let shape: Dims = tiled.chunks(2).map(|pair| pair[0] * pair[1]).collect();
        self.reshaped(&pairs(&|_| 1))?.broadcast(&tiled).reshaped(&shape)
    }

    /// Repeats each position of a dimension in place. With no `dim`, it is flattened first.
    pub fn repeat_interleave(&self, repeats: usize, dim: impl Into<Option<isize>>) -> Result<Self> {
        let Some(dim) = dim.into() else {
            return self.flatten(0, -1)?.repeat_interleave(repeats, 0);
        };
        let axis = self.axis("repeat_interleave", dim)? as isize;
        let lifted = self.unsqueeze(axis + 1)?;
        lifted.expand(&lifted.shape_with(axis as usize + 1, repeats)[..])?.flatten(axis, axis + 1)
    }

    /// Shifts along some dimensions, and what leaves one end enters the other. With `()` for `dims`,
    /// it shifts the flattened elements.
    pub fn roll(&self, shifts: impl Ints, dims: impl Ints) -> Result<Self> {
        let (shifts, dims) = (collect(&shifts), collect(&dims));
        require!(
            shifts.len() == dims.len().max(1),
            "roll",
            "shifts {shifts:?} do not match dimensions {dims:?}"
        );
        if dims.is_empty() {
            return self.flatten(0, -1)?.roll(shifts[0], 0)?.reshaped(self.shape());
        }
        shifts.iter().zip(dims).try_fold(self.clone(), |tensor, (shift, dim)| {
            let axis = tensor.axis("roll", dim as isize)?;
            let size = tensor.shape()[axis];
            let moved = shift.rem_euclid(size.max(1) as i64) as usize;
            Self::cat(
                &[
                    tensor.sliced(axis, size - moved, moved, 1),
                    tensor.sliced(axis, 0, size - moved, 1),
                ],
                dim as isize,
            )
        })
    }

    /// Zeros above a diagonal of the last two dimensions. 0 is the main one, and higher ones lie above.
    pub fn tril(&self, diagonal: i32) -> Result<Self> {
        self.diagonals("tril")?.le(diagonal)?.where_cond(self, false)
    }

    /// Zeros below a diagonal of the last two dimensions.
    pub fn triu(&self, diagonal: i32) -> Result<Self> {
        self.diagonals("triu")?.ge(diagonal)?.where_cond(self, false)
    }

    /// The diagonal that each element lies on.
    fn diagonals(&self, op: &'static str) -> Result<Self> {
        let [row, column] =
            [-2, -1].map(|dim| Self::positions(self.shape(), self.axis(op, dim)?, &self.0.device));
        column?.sub(row?)
    }

    /// A view of a diagonal of two dimensions, which it replaces as the last one.
    pub fn diagonal(&self, offset: isize, dim1: isize, dim2: isize) -> Result<Self> {
        self.axis("diagonal", dim1)?;
        let axes = self.axes("diagonal", &[dim1, dim2])?;
        let starts = [offset.min(0), offset.max(0)].map(isize::unsigned_abs);
        let [rows, columns] =
            [0, 1].map(|side| self.shape()[axes[side]].saturating_sub(starts[side]));
        let count = rows.min(columns);
        let starts = if count == 0 { [0, 0] } else { starts };
        let others: Dims = (0..self.ndim()).filter(|axis| !axes.contains(axis)).collect();
        let view = |layout: &Layout| {
            let square =
                layout.slice(axes[0], starts[0], count, 1).slice(axes[1], starts[1], count, 1);
            let mut diagonal = square.permute(&others);
            diagonal.shape.push(count);
            diagonal.strides.push(square.strides[axes[0]] + square.strides[axes[1]]);
            diagonal
        };
        self.restrided("diagonal", view, false)
    }

    /// A view of every window of `size` positions, `step` apart, as a new last dimension.
    pub fn unfold(&self, dim: isize, size: usize, step: usize) -> Result<Self> {
        let (x, axis) = self.with_axis("unfold", dim)?;
        let total = x.shape()[axis];
        require!(
            size <= total && step > 0,
            "unfold",
            "windows of {size}, {step} apart, do not fit dimension {dim} of shape {:?}",
            self.shape()
        );
        if self.ndim() == 0 {
            return Ok(x.sliced(0, 0, size, 1));
        }
        let count = (total - size) / step + 1;
        let mut layout = x.0.view.layout.slice(axis, 0, count, step.min(total) as isize);
        layout.shape.push(size);
        layout.strides.push(x.0.view.layout.strides[axis]);
        element_count("unfold", &layout.shape)?;
        let shape = Dims::from_slice(self.shape());
        Ok(x.with_layout(layout).record_stateless(&[self], move |grad, _| {
            let places =
                Self::arange(total, grad.device())?.unfold(0, size, step)?.flatten(0, 1)?;
            let windows = grad.movedim(-1, axis + 1)?.flatten(axis as isize, axis as isize + 1)?;
            let bins = super::scatter::Bins::new(&places.along(axis, shape.len())?, axis, total)?;
            bins.fold(crate::ir::graph::Fold::Sum, &windows)
        }))
    }

    /// From [.., C * r * r, H, W] to [.., C, H * r, W * r], where `r` is the factor.
    pub fn pixel_shuffle(&self, upscale_factor: usize) -> Result<Self> {
        let area = upscale_factor.saturating_mul(upscale_factor);
        require!(
            self.ndim() >= 3 && area > 0 && self.size(-3)?.is_multiple_of(area),
            "pixel_shuffle",
            "shape {:?} must be [.., C, H, W], where the square of {upscale_factor} divides C",
            self.shape()
        );
        let split = self.unflatten(-3, [self.size(-3)? / area, upscale_factor, upscale_factor])?;
        split.movedim([-4, -3], [-3, -1])?.flatten(-2, -1)?.flatten(-3, -2)
    }
}
