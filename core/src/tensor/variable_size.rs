//! Ops whose result's shape depends on the data. They are async, since each reads back a count.

use super::{Tensor, dims::broadcast_shapes, scatter::Bins};
use crate::{DType, Result, base::require, ir::graph::Fold};

/// What [`Tensor::unique`] finds. Like any tensor, `inverse` and `counts` cost nothing unless used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct elements, in ascending order. As in PyTorch, they have no gradient.
    pub values: Tensor,
    /// For each element of the input, its position in `values`.
    pub inverse: Tensor,
    /// How often each of `values` occurs.
    pub counts: Tensor,
}

impl Tensor {
    /// Each flat position, as often as the element there says. No element is negative.
    pub(crate) async fn positions_by_count(&self) -> Result<Self> {
        let ends = self.flatten(0, -1)?.running_count()?;
        let total = if self.numel() == 0 { 0 } else { ends.select(0, -1)?.item::<i32>().await? };
        ends.searchsorted(&Self::arange(total as usize, &self.0.device)?, true)
    }

    /// The positions of the elements that are not zero, as [count, dimensions].
    pub async fn nonzero(&self) -> Result<Self> {
        let flat = self.ne(0)?.positions_by_count().await?.unsqueeze(1)?;
        let column = |values: Vec<i32>| Self::from_vec(values, self.ndim(), &self.0.device);
        let strides = crate::ir::graph::Layout::dense(self.shape())
            .strides
            .iter()
            .map(|&it| it as i32)
            .collect();
        flat.div_trunc(column(strides)?)?
            .fmod(column(self.shape().iter().map(|&it| it as i32).collect())?)
    }

    /// The elements where the bool `mask` is true, as one dimension. The two broadcast.
    pub async fn masked_select(&self, mask: &Self) -> Result<Self> {
        require!(
            mask.dtype() == DType::Bool,
            "masked_select",
            "the mask is {}, not bool",
            mask.dtype()
        );
        let shape = broadcast_shapes("masked_select", self.shape(), mask.shape())?;
        let positions = mask.broadcast(&shape).positions_by_count().await?;
        self.broadcast(&shape).flatten(0, -1)?.pick(0, &positions)
    }

    /// The distinct elements of the flattened tensor. Each NaN counts as distinct.
    pub async fn unique(&self) -> Result<Unique> {
        let (sorted, order) = self.detach().flatten(0, -1)?.sort(0, false)?;
        let is_first = Self::arange(self.numel(), &self.0.device)?.eq(0)?;
        let is_new = sorted.ne(sorted.shifted(0, 1, 0)?)?.logical_or(&is_first)?;
        let starts = is_new.positions_by_count().await?;
        let ranks = is_new.running_count()?.sub(1)?;
        Ok(Unique {
            values: sorted.pick(0, &starts)?,
            inverse: ranks.pick(0, &order.argsort(0, false)?)?.reshaped(self.shape())?,
            counts: starts.shifted(0, -1, self.numel() as i32)?.sub(&starts)?,
        })
    }

    /// How often each integer from 0 on occurs in this 1-d tensor, or the sum of its `weights`.
    pub async fn bincount(&self, weights: Option<&Self>, minlength: usize) -> Result<Self> {
        require!(
            self.ndim() == 1 && weights.is_none_or(|it| it.shape() == self.shape()),
            "bincount",
            "the input {:?} must be 1-d, and the weights {:?} the same",
            self.shape(),
            weights.map(Self::shape)
        );
        let (values, largest) = self.as_counts("bincount").await?;
        let size = minlength.max(largest.map_or(0, |largest| largest + 1));
        let ones = values.ones_like();
        let weights = weights.map(Self::as_terms).transpose()?.unwrap_or(ones);
        Bins::new(&values, 0, size)?.fold(Fold::Sum, &weights)?.cast_like(&weights)
    }

    /// [`repeat_interleave`](Self::repeat_interleave) with a count for each position, or one for all.
    pub async fn repeat_interleave_by(&self, repeats: &Self, dim: Option<isize>) -> Result<Self> {
        const OP: &str = "repeat_interleave";
        let x = if dim.is_some() { self.clone() } else { self.flatten(0, -1)? };
        let axis = x.axis(OP, dim.unwrap_or(0))?;
        let size = x.shape()[axis];
        require!(
            repeats.ndim() <= 1 && [1, size].contains(&repeats.numel()),
            OP,
            "the repeats have shape {:?}, and need 1 or {size} elements",
            repeats.shape()
        );
        let counts = repeats.as_counts(OP).await?.0.broadcast(&[size]);
        let total = counts.sum((), false)?.item::<i64>().await?;
        require!(total <= i32::MAX.into(), OP, "{total} positions are too many");
        x.pick(axis, &counts.positions_by_count().await?.along(axis, x.ndim())?)
    }

    /// As `i32`, checked not to be negative, with the largest element.
    async fn as_counts(&self, op: &'static str) -> Result<(Self, Option<usize>)> {
        require!(!self.dtype().is_inexact(), op, "it takes integers, not {}", self.dtype());
        let values = self.to_dtype(DType::I32)?;
        if self.numel() == 0 {
            return Ok((values, None));
        }
        let range = Self::stack(&[self.amin((), false)?, self.amax((), false)?], 0)?
            .to_vec::<i64>()
            .await?;
        require!(range[0] >= 0, op, "it takes no negative number, and found {}", range[0]);
        require!(range[1] < i32::MAX.into(), op, "{} is too large", range[1]);
        Ok((values, Some(range[1] as usize)))
    }
}
