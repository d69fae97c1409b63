//! Writing to places that indices or masks name. Each gives a new tensor.

use super::{Operand, Tensor, dims::broadcast_shapes};
use crate::{
    DType, Result,
    base::{Site, Violation, require},
};

#[coracle_derive::ops]
impl Tensor {
    /// Python's `x[indices] = values`, or `+=` with `accumulate`. The indices are integers, one tensor for each of the first
    /// dimensions, or a single bool mask of those. They broadcast together, and `values` to what they select.
    #[track_caller]
    pub fn index_put(&self, indices: &[&Self], values: &Self, accumulate: bool) -> Result<Self> {
        const OP: &str = "index_put";
        let _site = Site::enter(OP);
        let values = values.cast_like(self)?;
        if let [mask] = indices
            && mask.dtype() == DType::Bool
        {
            return self.put_under(mask, &values, accumulate);
        }
        let count = indices.len();
        require!(
            (1..=self.ndim()).contains(&count),
            OP,
            "{count} indices do not fit shape {:?}",
            self.shape()
        );
        let (named, rest) = self.shape().split_at(count);
        let mut places = Self::zeros((), DType::I32, self.device())?;
        for (index, &size) in indices.iter().zip(named) {
            places = places.mul(size as i64)?.add(index.wrapped(OP, size)?)?;
        }
        let width = rest.iter().product();
        let rows =
            values.expand([places.shape(), rest].concat())?.reshaped(&[places.numel(), width])?;
        let (base, places) =
            (self.reshaped(&[named.iter().product(), width])?, places.flatten(0, -1)?);
        let written = match accumulate {
            true => base.index_add(0, &places, &rows)?,
            false => base.scatter(0, &places.unsqueeze(1)?.broadcast(rows.shape()), rows)?,
        };
        written.reshaped(self.shape())
    }

    fn put_under(&self, mask: &Self, values: &Self, accumulate: bool) -> Result<Self> {
        let (shape, named) = (self.shape(), mask.shape());
        require!(
            shape.starts_with(named),
            "index_put",
            "the mask {named:?} must be the start of shape {shape:?}"
        );
        let rest = &shape[named.len()..];
        let count = if values.ndim() > rest.len() { values.shape()[0] } else { 1 };
        let rows = values.expand([&[count], rest].concat())?;
        let rows = if count == 1 {
            rows
        } else {
            let is_miscounted = mask.count((), false)?.ne(count as i64)?;
            if count == 0 {
                return self.unless(&is_miscounted, Violation::MaskCount);
            }
            let ranks = mask.ranks()?.unless(&is_miscounted, Violation::MaskCount)?;
            rows.pick(0, &ranks.along(0, rows.ndim())?)?.reshaped(shape)?
        };
        let rows = if count == 1 { rows.squeeze(0)? } else { rows };
        let mask = mask.reshaped(&[named, &vec![1; rest.len()]].concat())?;
        mask.where_cond(if accumulate { self.add(rows)? } else { rows }, self)
    }

    /// For each true element of this flattened mask, how many come before it. The others get 0.
    fn ranks(&self) -> Result<Self> {
        let flat = self.flatten(0, -1)?;
        flat.where_cond(flat.running_count()?.sub(1)?, 0)
    }

    /// `value` at the positions of a dimension that `index` lists.
    #[track_caller]
    pub fn index_fill<'a>(
        &self,
        dim: isize,
        index: &Self,
        value: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        const OP: &str = "index_fill";
        let _site = Site::enter(OP);
        let (x, axis) = self.with_axis(OP, dim)?;
        require!(index.ndim() <= 1, OP, "the index has shape {:?}, and must be 1-d", index.shape());
        let size = x.shape()[axis];
        let is_listed = Self::zeros(size, DType::Bool, self.device())?.scatter(
            0,
            &index.wrapped(OP, size)?,
            true,
        )?;
        x.masked_fill(&is_listed.along(axis, x.ndim())?, value)?.reshaped(self.shape())
    }

    /// The elements of `source`, in order, where the bool `mask` is true. This tensor and the mask broadcast.
    #[track_caller]
    pub fn masked_scatter(&self, mask: &Self, source: &Self) -> Result<Self> {
        const OP: &str = "masked_scatter";
        let _site = Site::enter(OP);
        require!(mask.dtype() == DType::Bool, OP, "the mask is {}, not bool", mask.dtype());
        let mask = mask.broadcast(&broadcast_shapes(OP, self.shape(), mask.shape())?);
        let is_short = mask.count((), false)?.gt(source.numel() as i64)?;
        if source.numel() == 0 {
            return self.broadcast(mask.shape()).unless(&is_short, Violation::MaskCount);
        }
        let ranks = mask.ranks()?.unless(&is_short, Violation::MaskCount)?;
        mask.where_cond(
            source.cast_like(self)?.flatten(0, -1)?.pick(0, &ranks)?.reshaped(mask.shape())?,
            self,
        )
    }
}
