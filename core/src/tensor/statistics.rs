//! Reductions that are made of others. `()` means all dimensions.

use super::{
    Ints, Tensor,
    promote::{Yields, promote},
};
use crate::{DType, Result, base::require};

#[coracle_derive::ops]
impl Tensor {
    /// The variance, with `n - correction` as the divisor. PyTorch's default correction is 1.
    pub fn var(&self, dims: impl Ints, correction: f64, keepdim: bool) -> Result<Self> {
        if self.dtype().is_computed_complex() {
            let [real, imag] = [self.real()?, self.imag()?]
                .map(|it| it.var(&dims as &dyn Ints, correction, keepdim));
            return real?.add(imag?);
        }
        let divisor = (self.reduced_count("var", &dims)? as f64 - correction).max(0.0);
        self.in_full_width("var", |x| {
            x.centred(&dims)?.1.square()?.sum(&dims, keepdim)?.div(divisor)
        })
    }

    /// The mean, and each element's distance from it. Rounding a large mean to f32 would shift all
    /// the distances, so what a first mean leaves over is taken off too.
    pub(super) fn centred(&self, dims: &dyn Ints) -> Result<(Self, Self)> {
        let rough = self.detach().mean(dims, true)?;
        // Each use computes the differences afresh, so that they are never stored.
        let rest = self.sub(&rough)?.mean(dims, true)?;
        Ok((rough.add(&rest)?, self.sub(&rough)?.sub(rest)?))
    }

    /// The square root of [`var`](Self::var).
    pub fn std(&self, dims: impl Ints, correction: f64, keepdim: bool) -> Result<Self> {
        let root = |x: Self| x.var(dims, correction, keepdim)?.unless_zero(0.0, Self::sqrt);
        if self.dtype().is_computed_complex() {
            root(self.clone())
        } else {
            self.in_full_width("std", root)
        }
    }

    /// `log(sum(e^x))`, with no overflow.
    pub fn logsumexp(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.reduced_count("logsumexp", &dims)?;
        Self::in_common_dtype("logsumexp", Yields::Float, [self.into()], |[x]| {
            if x.numel() == 0 {
                return x.sum(dims, keepdim)?.log();
            }
            let shift = x.detach().amax(&dims, true)?.nan_to_num(0.0, Some(0.0), Some(0.0))?;
            let sum = x.sub(&shift)?.exp()?.sum(&dims, keepdim)?;
            sum.log()?.add(shift.reshaped(sum.shape())?)
        })
    }

    /// The `ord`-norm. An `ord` of 0 counts non-zero elements, and an infinite one takes the largest
    /// or smallest magnitude.
    pub fn vector_norm(&self, ord: f64, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.reduced_count("vector_norm", &dims)?;
        let sizes = if self.dtype().is_computed_complex() { self.abs()? } else { self.clone() };
        sizes.in_full_width("vector_norm", |x| match ord {
            f64::INFINITY => x.abs()?.amax(dims, keepdim),
            f64::NEG_INFINITY => x.abs()?.amin(dims, keepdim),
            0.0 => x.ne(0)?.to_dtype(x.dtype())?.ignoring(&[&x]).sum(dims, keepdim),
            1.0 => x.abs()?.sum(dims, keepdim),
            2.0 => x.square()?.sum(dims, keepdim)?.unless_zero(0.0, Self::sqrt),
            _ => {
                let power = |x: Self, ord: f64| {
                    x.unless_zero(if ord < 0.0 { f64::INFINITY } else { 0.0 }, |x| x.pow(ord))
                };
                power(power(x.abs()?, ord)?.sum(dims, keepdim)?, 1.0 / ord)
            }
        })
    }

    /// The sum of the elements that are not NaN.
    pub fn nansum(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.isnan()?.where_cond(false, self)?.sum(dims, keepdim)
    }

    /// The mean of the elements that are not NaN.
    pub fn nanmean(&self, dims: impl Ints, keepdim: bool) -> Result<Self> {
        self.in_full_width("nanmean", |x| {
            x.nansum(&dims, keepdim)?.div(x.eq(&x)?.sum(&dims, keepdim)?)
        })
    }

    /// The covariances of some variables, each of which is a row of observations. `fweights` says how often each
    /// observation occurred, and `aweights` how much it counts. PyTorch's default correction is 1.
    pub fn cov(
        &self,
        correction: f64,
        fweights: Option<&Self>,
        aweights: Option<&Self>,
    ) -> Result<Self> {
        const OP: &str = "cov";
        require!(
            self.ndim() <= 2,
            OP,
            "shape {:?} must be [variables, observations]",
            self.shape()
        );
        let dtype = promote(self.dtype(), DType::F32);
        let rows = self.to_dtype(dtype)?.with_ndim(2)?;
        let [frequencies, trust] = [fweights, aweights].map(|given| {
            let Some(given) = given else {
                return Self::ones(rows.shape()[1], dtype.widened_float(), self.device());
            };
            require!(
                given.shape() == &rows.shape()[1..],
                OP,
                "{given:?} must have a weight for each observation"
            );
            given.to_dtype(dtype.widened_float())
        });
        let (trust, weights) = trust.and_then(|it| Ok((it.clone(), frequencies?.mul(it)?)))?;
        let total = weights.sum((), false)?;
        let deviations = rows.sub(rows.mul(&weights)?.sum(1, true)?.div(&total)?)?;
        let freedom =
            total.sub(weights.mul(trust)?.sum((), false)?.div(&total)?.mul(correction)?)?;
        let products =
            deviations.mul(weights)?.matmul(&deviations.adjoint()?)?.div(freedom.clamp_min(0)?)?;
        if self.dtype().is_float() { products.cast_like(self)? } else { products }.squeeze(())
    }

    /// Pearson's correlations of some variables, each of which is a row of observations.
    pub fn corrcoef(&self) -> Result<Self> {
        let covariances = self.cov(1.0, None, None)?;
        if covariances.ndim() == 0 {
            return covariances.div(&covariances);
        }
        let spreads = covariances.diagonal(0, 0, 1)?.real()?.sqrt()?;
        let ratios = covariances.div(&spreads)?.div(spreads.unsqueeze(1)?)?;
        if ratios.dtype().is_complex() { Ok(ratios) } else { ratios.clamp(-1, 1) }
    }

    /// A function whose slope at zero is infinite. There it gives `at_zero`, and no gradient.
    pub(super) fn unless_zero(
        &self,
        at_zero: f64,
        function: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        let is_zero = self.eq(0)?;
        is_zero.where_cond(at_zero, function(&is_zero.where_cond(1, self)?)?)
    }
}
