//! Shapes and strides.

use std::hash::{Hash, Hasher};

use smallvec::{SmallVec, smallvec};

/// The most elements that are stored in one tensor. Kernels index with 32 bits, and indices are `i32`.
pub(crate) const MAX_ELEMENTS: usize = i32::MAX as usize;

pub(crate) type Dims<T = usize> = SmallVec<[T; 5]>;

/// Maps positions in a shape to elements of a dense array. Callers check their arguments.
#[derive(Debug, Eq)]
pub(crate) struct Layout {
    pub shape: Dims,
    /// Zero where a dimension is broadcast, and negative where it is flipped.
    pub strides: Dims<isize>,
    pub offset: usize,
}

/// `SmallVec` clones element by element, which shows in the time that building a graph takes.
impl Clone for Layout {
    fn clone(&self) -> Self {
        let (shape, strides) = (Dims::from_slice(&self.shape), Dims::from_slice(&self.strides));
        Self { shape, strides, offset: self.offset }
    }
}

/// These two go over every edge of every graph, and the derived ones call out for each short list.
impl PartialEq for Layout {
    fn eq(&self, other: &Self) -> bool {
        (self.offset, self.shape.len()) == (other.offset, other.shape.len())
            && self.dims().eq(other.dims())
    }
}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.dims().for_each(|dim| dim.hash(state));
        self.offset.hash(state);
    }
}

impl Layout {
    fn dims(&self) -> impl Iterator<Item = (&usize, &isize)> {
        self.shape.iter().zip(&self.strides[..])
    }

    pub fn dense(shape: &[usize]) -> Self {
        let mut strides: Dims<isize> = smallvec![1; shape.len()];
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim] * shape[dim] as isize;
        }
        Self { shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The fewest (size, stride) pairs that visit the same elements in the same order.
    pub fn runs(&self) -> Dims<(usize, isize)> {
        let mut runs = Dims::new();
        for (&size, &stride) in self.shape.iter().zip(&self.strides).filter(|(size, _)| **size != 1)
        {
            match runs.last_mut() {
                Some((outer, step)) if *step == stride * size as isize => {
                    (*outer, *step) = (*outer * size, stride);
                }
                _ => runs.push((size, stride)),
            }
        }
        runs
    }

    /// Whether it visits consecutive elements, from its offset on.
    pub fn is_dense(&self) -> bool {
        matches!(self.runs()[..], [] | [(_, 1)])
    }

    /// Whether it is all of an array of `len` elements, in order.
    pub fn covers(&self, len: usize) -> bool {
        self.len() == len && self.is_dense()
    }

    /// The same elements in another shape, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut runs = self.runs();
        let mut strides: Dims<isize> = smallvec![0; shape.len()];
        let (mut left, mut stride) = (1, 0);
        for (dim, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size > 1) {
            if left == 1 {
                (left, stride) = runs.pop()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            strides[dim] = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(Self { shape: Dims::from_slice(shape), strides, offset: self.offset })
    }

    /// Repeats it along new leading dimensions, and along those of size one.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let added = shape.len() - self.shape.len();
        let mut strides: Dims<isize> = smallvec![0; shape.len()];
        for own in (0..self.shape.len()).filter(|&own| self.shape[own] == shape[added + own]) {
            strides[added + own] = self.strides[own];
        }
        Self { shape: Dims::from_slice(shape), strides, offset: self.offset }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let (mut shape, mut strides) = (Dims::new(), Dims::new());
        for &dim in order {
            shape.push(self.shape[dim]);
            strides.push(self.strides[dim]);
        }
        Self { shape, strides, offset: self.offset }
    }

    /// `count` positions of one dimension, `step` apart from `start` on.
    pub fn slice(&self, dim: usize, start: usize, count: usize, step: isize) -> Self {
        let mut sliced = self.clone();
        sliced.offset = self.offset.wrapping_add_signed(start as isize * self.strides[dim]);
        sliced.shape[dim] = count;
        sliced.strides[dim] = if count > 1 { self.strides[dim] * step } else { 0 };
        sliced
    }

    /// The lowest and the highest element that it visits.
    pub fn reach(&self) -> (usize, usize) {
        self.runs().iter().fold((self.offset, self.offset), |(low, high), &(size, stride)| {
            let span = (size - 1) * stride.unsigned_abs();
            if stride < 0 { (low - span, high) } else { (low, high + span) }
        })
    }

    /// The elements that it visits, in order.
    pub fn addresses(&self) -> impl Iterator<Item = usize> + use<> {
        let (runs, offset) = (self.runs(), self.offset);
        (0..self.len()).map(move |mut rest| {
            runs.iter().rev().fold(offset, |address, &(size, stride)| {
                let position = rest % size;
                rest /= size;
                address.wrapping_add_signed(position as isize * stride)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Layout;

    #[test]
    fn reshape_keeps_the_order_of_elements_or_declines() {
        let swapped = Layout::dense(&[4, 3, 6]).permute(&[1, 0, 2]).slice(2, 5, 6, -1);
        for shape in [&[3, 2, 2, 2, 3][..], &[1, 3, 4, 1, 6]] {
            assert!(swapped.reshape(shape).unwrap().addresses().eq(swapped.addresses()));
        }
        for shape in [&[12, 6][..], &[3, 24], &[72]] {
            assert_eq!(swapped.reshape(shape), None);
        }
    }
}
