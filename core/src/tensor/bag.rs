//! Lookups whose rows are combined in groups.

use super::{ScatterReduce, Tensor};
use crate::{
    DType, Result,
    base::{Site, Violation, require},
};

const OP: &str = "embedding_bag";

/// How the rows of a bag are combined. An empty bag gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BagMode {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// The largest element of each column.
    Max,
}

/// The settings of [`Tensor::embedding_bag`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BagOptions {
    mode: BagMode,
    offsets: Option<Tensor>,
    include_last_offset: bool,
    per_sample_weights: Option<Tensor>,
    padding_idx: Option<i64>,
}

impl BagOptions {
    /// In place of the mean.
    pub fn mode(self, mode: BagMode) -> Self {
        Self { mode, ..self }
    }

    /// Where each bag starts in a vector of indices.
    pub fn offsets(self, offsets: &Tensor) -> Self {
        Self { offsets: Some(offsets.clone()), ..self }
    }

    /// The offsets have one more element, which is where the last bag ends.
    pub fn include_last_offset(self, include_last_offset: bool) -> Self {
        Self { include_last_offset, ..self }
    }

    /// A factor for each index, in a sum.
    pub fn per_sample_weights(self, weights: &Tensor) -> Self {
        Self { per_sample_weights: Some(weights.clone()), ..self }
    }

    /// The index that counts for nothing. A negative one counts from the end.
    pub fn padding_idx(self, index: i64) -> Self {
        Self { padding_idx: Some(index), ..self }
    }

    /// The bag of each index, and how many bags there are. An index past the last is in one more.
    fn bags(&self, indices: &Tensor) -> Result<(Tensor, usize)> {
        let Some(offsets) = &self.offsets else {
            require!(
                indices.ndim() == 2,
                OP,
                "with no offsets, the indices {indices:?} must be [bags, length]"
            );
            return Ok((
                Tensor::positions(indices.shape(), 0, indices.device())?.flatten(0, 1)?,
                indices.shape()[0],
            ));
        };
        require!(
            indices.ndim() == 1
                && offsets.ndim() == 1
                && offsets.numel() > 0
                && offsets.dtype().is_integer(),
            OP,
            "{indices:?} and {offsets:?} must be vectors of integers, with at least one offset"
        );
        let offsets = offsets.as_indices(OP)?;
        let is_bad = (offsets
            .lt(offsets.shifted(0, 1, 0)?)?
            .logical_or(&offsets.gt(indices.numel() as i64)?)?)
        .logical_or(&offsets.narrow(0, 0, 1)?.ne(0)?)?;
        let places = Tensor::arange(indices.numel(), indices.device())?;
        let bags =
            offsets.searchsorted(&places, true)?.sub(1)?.unless(&is_bad, Violation::Offsets)?;
        Ok((bags, offsets.numel() - usize::from(self.include_last_offset)))
    }
}

#[coracle_derive::ops]
impl Tensor {
    /// Looks up these indices in `weight`, and combines the rows of each bag. A bag is a row of the indices, or a run of
    /// them that starts at an offset.
    #[track_caller]
    pub fn embedding_bag(&self, weight: &Self, options: &BagOptions) -> Result<Self> {
        let _site = Site::enter(OP);
        let (mut bags, count) = options.bags(self)?;
        let indices = self.flatten(0, -1)?;
        let mut rows = indices.embedding(weight)?.widened()?;
        if let Some(factors) = &options.per_sample_weights {
            let fits = factors.shape() == self.shape() && options.mode == BagMode::Sum;
            require!(
                fits,
                OP,
                "weights are for sums, and {factors:?} must have the shape of the indices"
            );
            rows = rows.mul(factors.flatten(0, -1)?.unsqueeze(1)?.cast_like(&rows)?)?;
        }
        if let Some(padding) = options.padding_idx {
            let padding = super::dims::wrap(padding, weight.shape()[0]);
            require!(padding.is_some(), OP, "the padding index is no row of {weight:?}");
            bags =
                indices.eq(padding.unwrap_or_default() as i64)?.where_cond(count as i64, bags)?;
        }
        let sizes = Self::zeros(count + 1, DType::I32, self.device())?.index_add(
            0,
            &bags,
            &bags.ones_like(),
        )?;
        let (sizes, zeros) = (
            sizes.unsqueeze(1)?,
            Self::zeros(&rows.shape_with(0, count + 1)[..], rows.dtype(), self.device())?,
        );
        let combined = match options.mode {
            BagMode::Sum => zeros.index_add(0, &bags, &rows)?,
            BagMode::Mean => zeros.index_add(0, &bags, &rows)?.div(sizes.maximum(1)?)?,
            BagMode::Max => {
                let (lowest, bags) = (
                    zeros.full_like(f64::NEG_INFINITY)?,
                    bags.unsqueeze(1)?.broadcast(rows.shape()),
                );
                sizes.gt(0)?.where_cond(
                    lowest.scatter_reduce(0, &bags, &rows, ScatterReduce::Amax, true)?,
                    0,
                )?
            }
        };
        combined.sliced(0, 0, count, 1).cast_like(weight)
    }
}
