//! Reductions that are made of others. `()` means all dimensions.

use super::{Ints, Tensor, promote::Yields};
use crate::Result;

impl Tensor {
    /// The variance, with `n - correction` as the divisor. PyTorch's default correction is 1.
    pub fn var(&self, dims: impl Ints, correction: f64, keepdim: bool) -> Result<Self> {
        let divisor = (self.reduced_count("var", &dims)? as f64 - correction).max(0.0);
        self.in_f32("var", |x| x.centred(&dims)?.1.square()?.sum(&dims, keepdim)?.div(divisor))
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
        self.in_f32("std", |x| x.var(dims, correction, keepdim)?.unless_zero(0.0, Self::sqrt))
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
        self.in_f32("vector_norm", |x| match ord {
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
