//! Statistics of the order of elements.

use super::{Operand, Tensor, promote::promote};
use crate::{
    DType, Result,
    base::{Violation, require},
};

/// What [`Tensor::quantile`] gives where it falls between two elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantileMethod {
    /// A point on the line between them.
    #[default]
    Linear,
    /// The smaller.
    Lower,
    /// The larger.
    Higher,
    /// Their mean.
    Midpoint,
    /// The nearer, and of two that are equally near, the one at an even position.
    Nearest,
}

#[coracle_derive::ops]
impl Tensor {
    /// The `k`-th smallest element along a dimension, counted from 1, and where it is.
    pub fn kthvalue(&self, k: usize, dim: isize, keepdim: bool) -> Result<(Self, Self)> {
        let (x, axis) = self.with_axis("kthvalue", dim)?;
        let size = x.shape()[axis];
        require!((1..=size).contains(&k), "kthvalue", "k is {k}, and must be from 1 to {size}");
        self.values_at(&x.argsort(dim, false)?.sliced(axis, k - 1, 1, 1), dim, keepdim)
    }

    /// The middle element along a dimension, and where it is. Of two it takes the smaller, and it is NaN if any is.
    pub fn median(&self, dim: isize, keepdim: bool) -> Result<(Self, Self)> {
        let (x, axis) = self.with_axis("median", dim)?;
        let size = x.shape()[axis];
        require!(size > 0, "median", "dimension {dim} of shape {:?} is empty", x.shape());
        let (middle, is_nan) =
            (x.argsort(dim, false)?.sliced(axis, (size - 1) / 2, 1, 1), x.isnan()?);
        self.values_at(
            &is_nan.any(dim, true)?.where_cond(is_nan.argmax(dim, true)?, middle)?,
            dim,
            keepdim,
        )
    }

    fn values_at(&self, index: &Self, dim: isize, keepdim: bool) -> Result<(Self, Self)> {
        let index = if self.ndim() == 0 { index.reshaped(&[])? } else { index.clone() };
        self.with_values(index, dim, keepdim)
    }

    /// The value below which a share `q` of the elements lie, along a dimension or among all. `q` is a number, or a
    /// vector, which gives the result a first dimension. It is NaN if any element is.
    pub fn quantile<'a>(
        &self,
        q: impl Into<Operand<'a>>,
        dim: impl Into<Option<isize>>,
        keepdim: bool,
        method: QuantileMethod,
    ) -> Result<Self> {
        self.require_float("quantile")?;
        let shares = q.into().into_tensor(|share| {
            require!(
                (0.0..=1.0).contains(&share.as_f64()),
                "quantile",
                "q is {share}, and must be from 0 to 1"
            );
            Self::full((), share, self.dtype().widened(), self.device())
        })?;
        self.quantiles(&shares.to_dtype(self.dtype().widened())?, dim.into(), keepdim, method)
    }

    fn quantiles(
        &self,
        shares: &Self,
        dim: Option<isize>,
        keepdim: bool,
        method: QuantileMethod,
    ) -> Result<Self> {
        const OP: &str = "quantile";
        require!(
            shares.ndim() <= 1 && self.numel() > 0,
            OP,
            "{self:?} is empty, or {shares:?} is no vector"
        );
        let (rows, reduced) = match dim {
            Some(dim) => (self.with_axis(OP, dim)?.0.movedim(dim, -1)?, self.axes(OP, &dim)?),
            None => (self.flatten(0, -1)?, (0..self.ndim()).collect()),
        };
        let (sorted, last) = (rows.widened()?.sort(-1, false)?.0, rows.ndim() - 1);
        let is_outside = shares.ge(0)?.logical_and(&shares.le(1)?)?.logical_not()?;
        let highest = rows.shape()[last] as i64 - 1;
        let rank =
            shares.unless(&is_outside, Violation::Share)?.mul(highest)?.along(last, last + 1)?;
        let at = |rank: Self| sorted.pick(last, &rank.to_dtype(DType::I32)?.minimum(highest)?);
        let found = match method {
            QuantileMethod::Linear => at(rank.floor()?)?.lerp(&at(rank.ceil()?)?, rank.frac()?)?,
            QuantileMethod::Midpoint => at(rank.floor()?)?.lerp(&at(rank.ceil()?)?, 0.5)?,
            QuantileMethod::Lower => at(rank.floor()?)?,
            QuantileMethod::Higher => at(rank.ceil()?)?,
            QuantileMethod::Nearest => at(rank.round()?)?,
        };
        let largest = sorted.narrow(-1, -1, 1)?;
        let found = largest.isnan()?.where_cond(largest, found)?.movedim(-1, 0)?;
        let kept = (0..self.ndim()).filter(|axis| keepdim || !reduced.contains(axis));
        let sizes = kept.map(|axis| if reduced.contains(&axis) { 1 } else { self.shape()[axis] });
        found
            .reshaped(&shares.shape().iter().copied().chain(sizes).collect::<Vec<_>>())?
            .cast_like(self)
    }

    /// How many elements fall into each of some equal bins from `min` to `max`. If those two are equal, the bins span the
    /// elements, of which NaN and the infinities are left out.
    pub fn histc(&self, bins: usize, min: f64, max: f64) -> Result<Self> {
        const OP: &str = "histc";
        self.require_float(OP)?;
        let is_range = min <= max && (max - min).is_finite();
        require!(
            bins > 0 && is_range,
            OP,
            "it needs a bin, and a finite range, not {min} to {max}"
        );
        let (values, zeros) = (
            self.detach().widened()?.flatten(0, -1)?,
            Self::zeros(bins, DType::I32, self.device())?,
        );
        if self.numel() == 0 {
            return zeros.cast_like(self);
        }
        let finite_or = |other: f64| values.isfinite()?.where_cond(&values, other);
        let (low, high) = match min == max {
            true => (finite_or(f64::INFINITY)?.min()?, finite_or(f64::NEG_INFINITY)?.max()?),
            false => (values.full_like(min)?, values.full_like(max)?),
        };
        let is_point = low.eq(&high)?;
        let (low, high) = (low.sub(&is_point)?, high.add(&is_point)?);
        let counts = values.ge(&low)?.logical_and(&values.le(&high)?)?.to_dtype(DType::I32)?;
        let bin =
            values.sub(&low)?.mul(bins as i64)?.div_trunc(high.sub(low)?)?.to_dtype(DType::I32)?;
        zeros.scatter_add(0, &bin.clamp(0, bins as i64 - 1)?, &counts)?.cast_like(self)
    }

    /// Whether each element is among those of `others`.
    pub fn isin(&self, others: &Self) -> Result<Self> {
        if others.numel() == 0 {
            return Self::zeros(self.shape(), DType::Bool, self.device());
        }
        let sorted = others
            .detach()
            .to_dtype(promote(self.dtype(), others.dtype()))?
            .flatten(0, -1)?
            .sort(0, false)?
            .0;
        let places = sorted.searchsorted(self, false)?.minimum(others.numel() as i64 - 1)?;
        sorted.pick(0, &places.flatten(0, -1)?)?.reshaped(self.shape())?.eq(self)
    }
}
