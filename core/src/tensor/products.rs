//! Products that are made of [`Tensor::matmul`], or of plain multiplication.

use super::{Ints, Tensor, dims::broadcast_shapes};
use crate::{Result, base::require, ir::graph::Dims};

#[coracle_derive::ops]
impl Tensor {
    fn product_of_ranks(&self, op: &'static str, other: &Self, ranks: [usize; 2]) -> Result<Self> {
        let (left, right) = (self.shape(), other.shape());
        require!(
            [left.len(), right.len()] == ranks && (ranks[0] < 3 || left[0] == right[0]),
            op,
            "shapes {left:?} and {right:?} need {} and {} dimensions, and do not broadcast; see matmul",
            ranks[0],
            ranks[1]
        );
        self.matmul(other)
    }

    /// The sum of the products of two vectors' elements.
    pub fn dot(&self, other: &Self) -> Result<Self> {
        self.product_of_ranks("dot", other, [1, 1])
    }

    /// This matrix times a vector.
    pub fn mv(&self, vector: &Self) -> Result<Self> {
        self.product_of_ranks("mv", vector, [2, 1])
    }

    /// The product of two matrices.
    pub fn mm(&self, other: &Self) -> Result<Self> {
        self.product_of_ranks("mm", other, [2, 2])
    }

    /// The products of two batches of matrices.
    pub fn bmm(&self, other: &Self) -> Result<Self> {
        self.product_of_ranks("bmm", other, [3, 3])
    }

    /// `beta * self + alpha * left.mm(right)`. With a `beta` of 0, this tensor's NaN do not count.
    pub fn addmm(&self, left: &Self, right: &Self, beta: f64, alpha: f64) -> Result<Self> {
        self.plus_product(&left.product_of_ranks("addmm", right, [2, 2])?, beta, alpha)
    }

    /// [`addmm`](Self::addmm) for batches of matrices.
    pub fn baddbmm(&self, left: &Self, right: &Self, beta: f64, alpha: f64) -> Result<Self> {
        self.plus_product(&left.product_of_ranks("baddbmm", right, [3, 3])?, beta, alpha)
    }

    fn plus_product(&self, product: &Self, beta: f64, alpha: f64) -> Result<Self> {
        // A whole factor leaves integers as they are.
        let scaled = |x: &Self, by: f64| {
            if by == f64::from(by as i32) { x.mul(by as i32) } else { x.mul(by) }
        };
        let (base, product) = (self.expand(product.shape())?, scaled(product, alpha)?);
        if beta == 0.0 { Ok(product.ignoring(&[self])) } else { product.add(scaled(&base, beta)?) }
    }

    /// The Kronecker product: `other` times each element, side by side.
    pub fn kron(&self, other: &Self) -> Result<Self> {
        let ndim = self.ndim().max(other.ndim());
        let (outer, inner) = (self.with_ndim(ndim)?, other.with_ndim(ndim)?);
        let spaced = |it: &Self, pair: fn(usize) -> [usize; 2]| {
            it.reshaped(&it.shape().iter().copied().flat_map(pair).collect::<Dims>())
        };
        let shape: Dims = outer.shape().iter().zip(inner.shape()).map(|(a, b)| a * b).collect();
        spaced(&outer, |size| [size, 1])?.mul(spaced(&inner, |size| [1, size])?)?.reshaped(&shape)
    }

    /// Sums the products over pairs of dimensions. The result has the others, with this tensor's first.
    pub fn tensordot(&self, other: &Self, dims: impl Ints, other_dims: impl Ints) -> Result<Self> {
        const OP: &str = "tensordot";
        let summed = [self.axes(OP, &dims)?, other.axes(OP, &other_dims)?];
        let sizes = |it: &Self, axes: &[usize]| {
            axes.iter().map(|&axis| it.shape()[axis]).collect::<Vec<_>>()
        };
        let (depth, other_depth) = (sizes(self, &summed[0]), sizes(other, &summed[1]));
        let pairs = || depth.iter().zip(&other_depth);
        let fits =
            depth.len() == other_depth.len() && pairs().all(|(a, b)| a == b || *a == 1 || *b == 1);
        require!(fits, OP, "the summed sizes {depth:?} and {other_depth:?} must be equal, or 1");
        let depth: Vec<_> = pairs().map(|(&a, &b)| if a == 1 { b } else { a }).collect();
        // As [kept, summed], with the sizes that are kept.
        let as_matrix = |it: &Self, summed: &[usize]| {
            let kept: Vec<_> = (0..it.ndim()).filter(|axis| !summed.contains(axis)).collect();
            let shape = [sizes(it, &kept).iter().product(), depth.iter().product()];
            let whole = it
                .permuted(&[&kept, summed].concat())
                .expand([&sizes(it, &kept)[..], &depth].concat())?;
            Result::<_>::Ok((whole.reshaped(&shape)?, sizes(it, &kept)))
        };
        let ((left, rows), (right, columns)) =
            (as_matrix(self, &summed[0])?, as_matrix(other, &summed[1])?);
        left.matmul(&right.t()?)?.reshaped(&[rows, columns].concat())
    }

    /// The cross products of vectors of three elements along a dimension. The others broadcast.
    pub fn cross(&self, other: &Self, dim: isize) -> Result<Self> {
        let (left, right) = (self.shape(), other.shape());
        require!(
            left.len() == right.len() && self.size(dim)? == 3 && other.size(dim)? == 3,
            "cross",
            "shapes {left:?} and {right:?} need equally many dimensions, and the size 3 along {dim}"
        );
        broadcast_shapes("cross", left, right)?;
        let term = |own: i32, theirs: i32| self.roll(own, dim)?.mul(other.roll(theirs, dim)?);
        term(-1, 1)?.sub(term(1, -1)?)
    }
}
