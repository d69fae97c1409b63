//! Writing by index.
//!
//! The indices are sorted, and the values that share one are folded by a scan. So there is no
//! atomic, and every run gives the same bits.

use super::{Operand, Tensor, promote::Yields, tape::is_recording};
use crate::{
    DType, Result,
    base::{Site, require},
    ir::graph::{Fold, Layout},
};

/// How [`Tensor::scatter_reduce`] combines values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduce {
    /// Their sum.
    Sum,
    /// Their product. Its gradient cannot be differentiated again.
    Prod,
    /// Their mean, rounded down for integers.
    Mean,
    /// The largest. Ties share the gradient.
    Amax,
    /// The smallest. Ties share the gradient.
    Amin,
}

/// Which sources go to each of the places along an axis. Where the index has size 1, so have these
/// tensors, and the sources' other dimensions share one sort.
#[derive(Clone)]
pub(super) struct Bins {
    axis: usize,
    index: Tensor,
    /// For each place, whether any source goes there.
    is_filled: Tensor,
    /// `None` with at most one source.
    sorted: Option<Sorted>,
}

#[derive(Clone)]
struct Sorted {
    keys: Tensor,
    order: Tensor,
    /// For each place, where its last source stands in `order`.
    last: Tensor,
}

impl Bins {
    /// The indices are known to be below `size`.
    pub fn new(index: &Tensor, axis: usize, size: usize) -> Result<Self> {
        let (index, dim) = (index.to_dtype(DType::I32)?, axis as isize);
        let places = Tensor::positions(&index.shape_with(axis, size), axis, index.device())?;
        let (is_filled, sorted) = match index.shape()[axis] {
            0 => (places.lt(0)?, None),
            1 => (places.eq(&index)?, None),
            _ => {
                let order = index.along_rows(axis, |rows| {
                    rows.order_of_rows(false, size.saturating_sub(1) as u32)
                })?;
                let keys = index.pick(axis, &order)?;
                let ends =
                    keys.transpose(dim, -1)?.searchsorted(&places.transpose(dim, -1)?, true)?;
                let last = ends.transpose(dim, -1)?.sub(1)?.relu()?;
                (keys.pick(axis, &last)?.eq(places)?, Some(Sorted { keys, order, last }))
            }
        };
        Ok(Self { axis, index, is_filled, sorted })
    }

    /// For each place its last source, or with a `fold` that of all its sources. It holds anything
    /// where there is none. Whatever the fold, the gradient is that of a sum.
    fn collect(&self, fold: Option<Fold>, source: &Tensor) -> Result<Tensor> {
        let (axis, values) = (self.axis, source.detach().widened()?);
        let shape = source.shape_with(axis, self.is_filled.shape()[axis]);
        let collected = match (&self.sorted, fold) {
            _ if source.numel() == 0 => Tensor::zeros(&shape[..], values.dtype(), source.device())?,
            (None, _) => values.broadcast(&shape),
            (Some(Sorted { order, last, .. }), None) => {
                values.pick(axis, &order.pick(axis, last)?)?
            }
            (Some(Sorted { keys, order, last }), Some(fold)) => {
                let keys = keys.broadcast(source.shape());
                values.pick(axis, order)?.scan(fold, axis, Some(&keys))?.pick(axis, last)?
            }
        };
        let index = self.index.clone();
        Ok(collected.record(&[source], move |grad, _| grad.pick(axis, &index)))
    }

    /// In 32 bits, and zero where there is no source.
    pub fn fold(&self, fold: Fold, source: &Tensor) -> Result<Tensor> {
        self.is_filled.where_cond(self.collect(Some(fold), source)?, 0)
    }

    /// For each element of the base and of the source, the product of the other factors at its place.
    fn products_of_others(
        &self,
        base: &Tensor,
        source: &Tensor,
        include_self: bool,
    ) -> Result<[Tensor; 2]> {
        let nonzero = |it: &Tensor| it.eq(0)?.where_cond(1, it);
        let (counted, spread) =
            (if include_self { base.clone() } else { base.ones_like() }, |it: &Tensor| {
                it.pick(self.axis, &self.index)
            });
        let zeros = self.fold(Fold::Sum, &source.eq(0)?)?.add(counted.eq(0)?)?;
        let product =
            self.reduce(&nonzero(&counted)?, &nonzero(source)?, ScatterReduce::Prod, true)?;
        let without = |own: &Tensor, zeros: &Tensor, product: &Tensor| {
            zeros.gt(own.eq(0)?)?.where_cond(0, product.div(nonzero(own)?)?)
        };
        let of_base = if include_self {
            without(base, &zeros, &product)?
        } else {
            self.is_filled.logical_not()?
        };
        Ok([of_base, without(source, &spread(&zeros)?, &spread(&product)?)?])
    }

    fn reduce(
        &self,
        base: &Tensor,
        source: &Tensor,
        how: ScatterReduce,
        include_self: bool,
    ) -> Result<Tensor> {
        let (base, source) = (base.widened()?, source.widened()?);
        let fold = match how {
            ScatterReduce::Sum | ScatterReduce::Mean => Fold::Sum,
            ScatterReduce::Prod => Fold::Product,
            ScatterReduce::Amax => Fold::Max,
            ScatterReduce::Amin => Fold::Min,
        };
        let mut folded = self.collect(Some(fold), &source)?;
        if include_self {
            folded = Tensor::map(
                "scatter_reduce",
                fold.function(),
                Yields::Same,
                &[(&base).into(), folded.into()],
            )?;
        }
        if how == ScatterReduce::Mean {
            let count = self
                .fold(Fold::Sum, &self.index.ones_like())?
                .add(i32::from(include_self))?
                .maximum(1)?;
            folded = if base.dtype().is_inexact() {
                folded.div(count)?
            } else {
                folded.floor_divide(count.to_dtype(base.dtype())?)?
            };
        }
        let result = self.is_filled.where_cond(folded, &base)?;
        if fold == Fold::Sum {
            return Ok(result);
        }
        let (bins, saved) = (self.clone(), [base.detach(), source.detach(), result.detach()]);
        Ok(result.record_jointly(&[&base, &source], move |pull| {
            let ([base, source, result], spread) =
                (&saved, |it: &Tensor| it.pick(bins.axis, &bins.index));
            if fold == Fold::Product {
                require!(!is_recording(), "scatter_reduce", "a product has no second derivative");
                let others =
                    bins.products_of_others(&base.conj()?, &source.conj()?, include_self)?;
                return pull.each(|operand| match operand {
                    0 => pull.grad.mul(&others[0]),
                    _ => spread(pull.grad)?.mul(&others[1]),
                });
            }
            // As in PyTorch, a base that ties counts as a winner even where it is left out.
            let (base_wins, source_wins) = (base.eq(result)?, source.eq(spread(result)?)?);
            let share = pull.grad.div(bins.fold(Fold::Sum, &source_wins)?.add(&base_wins)?)?;
            pull.each(|operand| match operand {
                0 if include_self => share.mul(&base_wins),
                0 => bins.is_filled.where_cond(0, &share),
                _ => spread(&share)?.mul(&source_wins),
            })
        }))
    }
}

#[coracle_derive::ops]
impl Tensor {
    /// Writes each element of `src` to its own position, but with `index` in place of that along
    /// `dim`. Of several that go to one place, the last stays. `src` may be a number.
    #[track_caller]
    pub fn scatter<'a>(
        &self,
        dim: isize,
        index: &Self,
        src: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        let _site = Site::enter("scatter");
        let src = src.into().into_tensor(|number| {
            Self::filled("scatter", index.shape(), number, self.dtype().computed(), &self.0.device)
        })?;
        self.scatter_with("scatter", dim, index, &src, &|bins, base, source| {
            bins.is_filled.where_cond(bins.collect(None, source)?, base)
        })
    }

    /// Like [`scatter`](Self::scatter), but it adds.
    #[track_caller]
    pub fn scatter_add(&self, dim: isize, index: &Self, src: &Self) -> Result<Self> {
        let _site = Site::enter("scatter_add");
        self.scatter_with("scatter_add", dim, index, src, &|bins, base, source| {
            base.add(bins.fold(Fold::Sum, source)?)
        })
    }

    /// Like [`scatter`](Self::scatter), but it combines the values that go to one place, and with
    /// `include_self` the one that is there.
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        dim: isize,
        index: &Self,
        src: &Self,
        reduce: ScatterReduce,
        include_self: bool,
    ) -> Result<Self> {
        let _site = Site::enter("scatter_reduce");
        self.scatter_with("scatter_reduce", dim, index, src, &|bins, base, source| {
            bins.reduce(base, source, reduce, include_self)
        })
    }

    /// Adds position `i` of `source` along `dim` to position `index[i]`.
    #[track_caller]
    pub fn index_add(&self, dim: isize, index: &Self, source: &Self) -> Result<Self> {
        let _site = Site::enter("index_add");
        const OP: &str = "index_add";
        let ((base, axis), (rows, _)) = (self.with_axis(OP, dim)?, source.with_axis(OP, 0)?);
        require!(
            index.ndim() <= 1
                && rows.shape() == &base.shape_with(axis, index.numel())[..]
                && source.dtype() == self.dtype(),
            OP,
            "{source:?} at a 1-d index of shape {:?} does not fit dimension {dim} of {self:?}",
            index.shape()
        );
        let size = base.shape()[axis];
        let bins =
            Bins::new(&index.valid_indices(OP, size, None)?.along(axis, base.ndim())?, axis, size)?;
        base.add(bins.fold(Fold::Sum, &rows)?)?.cast_like(self)?.reshaped(self.shape())
    }

    /// Has `combine` work on the parts of this tensor and of `src` that the index covers.
    /// It is not generic, so that the scatters share one copy of it.
    fn scatter_with(
        &self,
        op: &'static str,
        dim: isize,
        index: &Self,
        src: &Self,
        combine: &dyn Fn(&Bins, &Self, &Self) -> Result<Self>,
    ) -> Result<Self> {
        let (base, axis) = self.with_axis(op, dim)?;
        require!(
            src.dtype() == self.dtype(),
            op,
            "the source is {}, and must be {}",
            src.dtype(),
            self.dtype()
        );
        if index.numel() == 0 {
            return Ok(self.ignoring(&[src]));
        }
        let (index, _) = index.with_axis(op, 0)?;
        let covered = base.corner(op, index.shape(), Some(axis))?;
        let source = src.with_axis(op, 0)?.0.corner(op, index.shape(), None)?;
        let size = base.shape()[axis];
        let bins = Bins::new(&index.valid_indices(op, size, None)?, axis, size)?;
        let combined = combine(&bins, &covered, &source)?.cast_like(self)?;
        if combined.shape() == base.shape() {
            return combined.reshaped(self.shape());
        }
        let window =
            Layout { shape: combined.0.view.layout.shape.clone(), ..Layout::dense(base.shape()) };
        base.written(op, window, &combined)
    }
}
