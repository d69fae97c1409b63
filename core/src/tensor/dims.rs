//! Shapes and dimensions as users write them.

use super::Tensor;
use crate::{
    Error, Result,
    base::require,
    ir::graph::{Dims, MAX_ELEMENTS},
};

/// What is only on the way to a result may be larger, since it is split before a kernel sees it. That
/// takes a `usize` of 64 bits.
pub(super) const MAX_INTERMEDIATE: usize =
    if usize::BITS < 64 { MAX_ELEMENTS } else { (1u64 << 38) as usize };

/// An integer in a shape or a list of dimensions.
pub trait Int: Copy {
    /// Its value, saturated.
    fn to_i64(self) -> i64;
}

/// A shape or a list of dimensions: an array, slice or `Vec` of integers, a single one, or a tuple,
/// which may mix types as in `(batch, -1)`. The empty list is `()`.
pub trait Ints {
    /// Passes each integer on, in order.
    fn for_each(&self, visit: &mut dyn FnMut(i64));
}

macro_rules! ints {
    ($($type:ty),*) => {$(
        impl Int for $type {
            fn to_i64(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }
        impl Ints for $type {
            fn for_each(&self, visit: &mut dyn FnMut(i64)) {
                visit(self.to_i64());
            }
        }
    )*};
}
ints!(i32, i64, isize, usize);

impl<T: Int> Ints for [T] {
    fn for_each(&self, visit: &mut dyn FnMut(i64)) {
        self.iter().for_each(|value| visit(value.to_i64()));
    }
}

impl<T: Int, const N: usize> Ints for [T; N] {
    fn for_each(&self, visit: &mut dyn FnMut(i64)) {
        self[..].for_each(visit);
    }
}

impl<T: Int> Ints for Vec<T> {
    fn for_each(&self, visit: &mut dyn FnMut(i64)) {
        self[..].for_each(visit);
    }
}

impl<T: Ints + ?Sized> Ints for &T {
    fn for_each(&self, visit: &mut dyn FnMut(i64)) {
        (**self).for_each(visit);
    }
}

macro_rules! tuples {
    ($(($($type:ident $field:tt),*))*) => {$(
        impl<$($type: Int),*> Ints for ($($type,)*) {
            fn for_each(&self, _visit: &mut dyn FnMut(i64)) {
                $(_visit(self.$field.to_i64());)*
            }
        }
    )*};
}
tuples!(() (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));

pub(crate) fn collect(ints: &dyn Ints) -> Dims<i64> {
    let mut values = Dims::new();
    ints.for_each(&mut |value| values.push(value));
    values
}

/// Sizes that are all given.
pub(super) fn shape_from(op: &'static str, shape: &dyn Ints) -> Result<Dims> {
    let sizes = sizes_from(op, shape)?;
    element_count(op, &sizes)?;
    Ok(sizes)
}

/// The same, however many elements they make.
pub(super) fn sizes_from(op: &'static str, shape: &dyn Ints) -> Result<Dims> {
    let given = collect(shape);
    let sizes: Option<Dims> = given.iter().map(|&size| usize::try_from(size).ok()).collect();
    sizes.ok_or_else(|| Error::invalid(op, format!("{given:?} is not a valid shape")))
}

pub(super) fn element_count(op: &'static str, shape: &[usize]) -> Result<usize> {
    let span = shape.iter().fold(1usize, |span, &size| span.saturating_mul(size.max(1)));
    require!(span <= MAX_ELEMENTS, op, "shape {shape:?} has more than {MAX_ELEMENTS} elements");
    Ok(shape.iter().product())
}

/// The same for a tensor that need never be stored.
pub(super) fn intermediate_count(op: &'static str, shape: &[usize]) -> Result<usize> {
    let span = shape.iter().fold(1usize, |span, &size| span.saturating_mul(size.max(1)));
    match span <= MAX_INTERMEDIATE && shape.iter().all(|&size| size <= MAX_ELEMENTS) {
        true => Ok(shape.iter().product()),
        false => element_count(op, shape),
    }
}

/// One size of at least `least` for each of `count` dimensions. A single size serves for all.
pub(crate) fn sizes_for(
    op: &'static str,
    name: &str,
    given: &[i64],
    count: usize,
    least: i64,
) -> Result<Dims> {
    require!(
        (given.len() == 1 || given.len() == count)
            && given.iter().all(|size| (least..=MAX_ELEMENTS as i64).contains(size)),
        op,
        "the {name} is {given:?}, and must be one size or {count}, each at least {least}"
    );
    Ok(given.iter().cycle().take(count).map(|&size| size as usize).collect())
}

pub(super) fn broadcast_shapes(op: &'static str, a: &[usize], b: &[usize]) -> Result<Dims> {
    let (mut shape, shorter) =
        if a.len() >= b.len() { (Dims::from_slice(a), b) } else { (Dims::from_slice(b), a) };
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        require!(
            *size == other || *size == 1 || other == 1,
            op,
            "shapes {a:?} and {b:?} do not broadcast; counted from the end, sizes must be equal or 1"
        );
        *size = if other == 1 { *size } else { other };
    }
    intermediate_count(op, &shape)?;
    Ok(shape)
}

/// A position among `count`, counted from the end if negative.
pub(super) fn wrap(position: i64, count: usize) -> Option<usize> {
    let wrapped = if position < 0 { position + count as i64 } else { position };
    usize::try_from(wrapped).ok().filter(|&wrapped| wrapped < count)
}

impl Tensor {
    /// The shape that tensors of these two shapes broadcast to.
    pub fn broadcast_shapes(a: impl Ints, b: impl Ints) -> Result<Vec<usize>> {
        const OP: &str = "broadcast_shapes";
        Ok(broadcast_shapes(OP, &sizes_from(OP, &a)?, &sizes_from(OP, &b)?)?.into_vec())
    }

    fn axis_among(&self, op: &'static str, dim: i64, count: usize) -> Result<usize> {
        wrap(dim, count).ok_or_else(|| {
            Error::invalid(
                op,
                format!("dimension {dim} is out of range for shape {:?}", self.shape()),
            )
        })
    }

    /// A dimension that exists.
    pub(crate) fn axis(&self, op: &'static str, dim: isize) -> Result<usize> {
        self.axis_among(op, dim as i64, self.ndim())
    }

    /// The tensor with at least one dimension, and one of them, since a 0-d tensor accepts 0 and -1.
    pub(super) fn with_axis(&self, op: &'static str, dim: isize) -> Result<(Self, usize)> {
        let axis = self.axis_among(op, dim as i64, self.ndim().max(1))?;
        Ok((if self.ndim() == 0 { self.reshaped(&[1])? } else { self.clone() }, axis))
    }

    /// Its shape with another size along one dimension.
    pub(super) fn shape_with(&self, axis: usize, size: usize) -> Dims {
        let mut shape = Dims::from_slice(self.shape());
        shape[axis] = size;
        shape
    }

    /// Its elements laid along one of `ndim` dimensions, so that they broadcast over the others.
    pub(super) fn along(&self, axis: usize, ndim: usize) -> Result<Self> {
        self.reshaped(
            &(0..ndim).map(|it| if it == axis { self.numel() } else { 1 }).collect::<Dims>(),
        )
    }

    /// With leading dimensions of size 1, up to `ndim` in all.
    pub(crate) fn with_ndim(&self, ndim: usize) -> Result<Self> {
        if ndim == self.ndim() {
            return Ok(self.clone());
        }
        self.reshaped(&[&vec![1; ndim - self.ndim()], self.shape()].concat())
    }

    /// A place for a new dimension.
    pub(super) fn new_axis(&self, op: &'static str, dim: isize) -> Result<usize> {
        self.axis_among(op, dim as i64, self.ndim() + 1)
    }

    /// Distinct dimensions. As in PyTorch a 0-d tensor accepts 0 and -1, which name nothing.
    pub(crate) fn axes(&self, op: &'static str, dims: &dyn Ints) -> Result<Dims> {
        let mut axes = Dims::new();
        for dim in collect(dims) {
            let axis = self.axis_among(op, dim, self.ndim().max(1))?;
            require!(!axes.contains(&axis), op, "dimension {dim} is named twice");
            axes.push(axis);
        }
        axes.retain(|axis| *axis < self.ndim());
        Ok(axes)
    }
}
