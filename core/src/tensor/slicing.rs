//! Python's indexing, with tuples and ranges.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use super::{Int, Tensor};
use crate::{
    Error, Result,
    base::{Site, require},
};

/// What [`Tensor::i`] does with one dimension. Integers, ranges and tensors convert to it.
#[derive(Clone, Debug)]
pub struct Index(Kind);

#[derive(Clone, Debug)]
enum Kind {
    At(i64),
    Range { start: i64, end: i64, step: usize },
    Listed(Tensor),
    NewAxis,
    Rest,
}

/// Inserts a dimension of size 1, as Python's `None` does.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

/// All the dimensions that are not named, as Python's `...` is.
#[derive(Clone, Copy, Debug)]
pub struct Rest;

/// Every `step`-th position of a range.
pub fn step(range: impl Into<Index>, step: usize) -> Index {
    match range.into().0 {
        Kind::Range { start, end, .. } => Index(Kind::Range { start, end, step }),
        other => Index(other),
    }
}

fn range(start: i64, end: i64) -> Kind {
    Kind::Range { start, end, step: 1 }
}

fn after(last: i64) -> i64 {
    if last == -1 { i64::MAX } else { last.saturating_add(1) }
}

macro_rules! conversions {
    ($($(for<$int:ident>)? |$value:pat_param, $type:ty| $kind:expr;)*) => {$(
        impl$(<$int: Int>)? From<$type> for Index {
            fn from($value: $type) -> Self {
                Self($kind)
            }
        }
    )*};
}

conversions! {
    for<T> |at, T| Kind::At(at.to_i64());
    for<T> |it, Range<T>| range(it.start.to_i64(), it.end.to_i64());
    for<T> |it, RangeFrom<T>| range(it.start.to_i64(), i64::MAX);
    for<T> |it, RangeTo<T>| range(0, it.end.to_i64());
    for<T> |it, RangeInclusive<T>| range(it.start().to_i64(), after(it.end().to_i64()));
    for<T> |it, RangeToInclusive<T>| range(0, after(it.end.to_i64()));
    |_, RangeFull| range(0, i64::MAX);
    |indices, &Tensor| Kind::Listed(indices.clone());
    |_, NewAxis| Kind::NewAxis;
    |_, Rest| Kind::Rest;
}

/// One [`Index`], a tuple of them, or a `Vec`.
pub trait Indices {
    /// Each of them, in order.
    fn into_list(self) -> Vec<Index>;
}

impl<T: Into<Index>> Indices for T {
    fn into_list(self) -> Vec<Index> {
        vec![self.into()]
    }
}

impl Indices for Vec<Index> {
    fn into_list(self) -> Vec<Index> {
        self
    }
}

macro_rules! tuples {
    ($(($($type:ident $field:tt),*))*) => {$(
        impl<$($type: Into<Index>),*> Indices for ($($type,)*) {
            fn into_list(self) -> Vec<Index> {
                vec![$(self.$field.into()),*]
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

#[coracle_derive::ops]
impl Tensor {
    /// Indexes as Python's `x[...]` does. Negative positions count from the end, and ranges are
    /// clamped. The result is a view, unless one dimension is indexed by a tensor of integers, whose
    /// dimensions then take its place.
    ///
    /// ```
    /// # use coracle::{DType, Device, NewAxis, Rest, Tensor, step};
    /// let x = Tensor::zeros([4, 5, 6], DType::F32, &Device::cpu())?;
    /// assert_eq!(x.i((1..3, -1))?.shape(), [2, 6]); // x[1:3, -1]
    /// assert_eq!(x.i((.., NewAxis, ..-2))?.shape(), [4, 1, 3, 6]); // x[:, None, :-2]
    /// assert_eq!(x.i((Rest, step(1.., 2)))?.shape(), [4, 5, 3]); // x[..., 1::2]
    /// # Ok::<(), coracle::Error>(())
    /// ```
    #[track_caller]
    pub fn i(&self, indices: impl Indices) -> Result<Self> {
        let _site = Site::enter("index");
        self.indexed(indices.into_list())
    }

    fn indexed(&self, indices: Vec<Index>) -> Result<Self> {
        let count = |is: fn(&Kind) -> bool| indices.iter().filter(|it| is(&it.0)).count();
        let named = count(|it| !matches!(it, Kind::NewAxis | Kind::Rest));
        require!(
            named <= self.ndim(),
            "index",
            "{named} indices are too many for shape {:?}",
            self.shape()
        );
        require!(count(|it| matches!(it, Kind::Rest)) <= 1, "index", "Rest can stand only once");
        require!(
            count(|it| matches!(it, Kind::Listed(_))) <= 1,
            "index",
            "only one index can be a tensor; see gather"
        );
        let (mut tensor, mut dim) = (self.clone(), 0);
        for Index(kind) in indices {
            (tensor, dim) = match kind {
                Kind::At(at) => (
                    tensor.select(dim, at.clamp(isize::MIN as i64, isize::MAX as i64) as isize)?,
                    dim,
                ),
                Kind::Range { start, end, step } => (tensor.slice(dim, start, end, step)?, dim + 1),
                Kind::NewAxis => (tensor.unsqueeze(dim)?, dim + 1),
                Kind::Rest => (tensor, dim + (self.ndim() - named) as isize),
                Kind::Listed(list) => {
                    let (axis, shape) = (dim as usize, tensor.shape());
                    let rows = list.wrapped("index", shape[axis])?.along(axis, shape.len())?;
                    let shape = [&shape[..axis], list.shape(), &shape[axis + 1..]].concat();
                    (tensor.pick(axis, &rows)?.reshaped(&shape)?, dim + list.ndim() as isize)
                }
            };
        }
        Ok(tensor)
    }

    /// Python's `start:end:step` along one dimension.
    pub fn slice(&self, dim: isize, start: i64, end: i64, step: usize) -> Result<Self> {
        let axis = self.axis("slice", dim)?;
        let size = self.shape()[axis] as i64;
        let [start, end] =
            [start, end].map(|at| (if at < 0 { at + size } else { at }).clamp(0, size) as usize);
        if step == 0 {
            return Err(Error::invalid("slice", "the step must be positive"));
        }
        let count = end.saturating_sub(start).div_ceil(step);
        Ok(self.sliced(axis, start, count, step.min(size as usize) as isize))
    }
}
