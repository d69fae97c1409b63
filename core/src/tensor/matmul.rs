//! Matrix products.

use super::{
    Tensor,
    autocast::{autocast, is_exact, of_product},
    blocks::{block_sizes, in_blocks},
    dims::{MAX_INTERMEDIATE, broadcast_shapes},
    promote::promote,
};
use crate::{
    DType, DeviceKind, MatmulPrecision, Result,
    base::require,
    ir::graph::{Dims, Op},
};

#[coracle_derive::ops]
impl Tensor {
    /// The matrix product. Leading dimensions are batches and broadcast, and a 1-d operand is a
    /// vector. Mixed floats are read as they are stored, so f32 by 16-bit weights needs no cast.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let (left, right) = (self.shape(), other.shape());
        require!(
            !left.is_empty() && !right.is_empty(),
            "matmul",
            "shapes {left:?} and {right:?} need a dimension each"
        );
        let (depth, other_depth) = (left[left.len() - 1], right[right.len().saturating_sub(2)]);
        require!(
            depth == other_depth,
            "matmul",
            "shapes {left:?} and {right:?} do not match; the inner sizes {depth} and {other_depth} must be equal"
        );
        match (left.len(), right.len()) {
            (_, 1) => self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
            (1, _) => self.unsqueeze(0)?.matmul(other)?.squeeze(-2),
            // Batches that share the right operand are more rows of one product.
            (3.., 2) => {
                let shape = self.shape_with(left.len() - 1, right[1]);
                self.flatten(0, -2)?.product(other)?.reshaped(&shape)
            }
            _ => self.product(other),
        }
    }

    fn product(&self, other: &Self) -> Result<Self> {
        let ((left_batch, left), (right_batch, right)) =
            (self.shape().split_at(self.ndim() - 2), other.shape().split_at(other.ndim() - 2));
        let batch = broadcast_shapes("matmul", left_batch, right_batch)?;
        let batched = |matrix: &[usize]| -> Dims { batch.iter().chain(matrix).copied().collect() };
        let shape = batched(&[left[0], right[1]]);
        let dtype = of_product(promote(self.dtype(), other.dtype()));
        require!(dtype != DType::Bool, "matmul", "it does not take bool; cast with to_dtype");
        if left[1] == 0 {
            return Ok(Self::zeros(&shape[..], dtype, &self.0.device)?.ignoring(&[self, other]));
        }
        if dtype.is_computed_complex() {
            return self.complex_product(other);
        }
        let factor = |tensor: &Self| {
            let is_float = tensor.dtype().is_float() && dtype != DType::F64;
            let factor = if is_float { tensor.as_factor() } else { tensor.to_dtype(dtype) }?;
            factor.with_ndim(shape.len())
        };
        let (a, b) = (factor(self)?, factor(other)?);
        if !dtype.is_float() {
            let sizes = block_sizes(&shape[..=batch.len()], other.matrix_len(), MAX_INTERMEDIATE);
            return in_blocks(&[a.unsqueeze(-1)?, b.unsqueeze(-3)?], &sizes, &|it, _| {
                it[0].mul(&it[1])?.count(-2, false)?.to_dtype(dtype)
            });
        }
        let operands =
            [(&a, left), (&b, right)].map(|(it, sizes)| it.detach().broadcast(&batched(sizes)));
        let precision =
            if is_exact() { MatmulPrecision::Highest } else { self.device().matmul_precision() };
        let op = Op::Matmul(precision.of([a.dtype(), b.dtype()]));
        let product = match dtype.is_computed_f64() {
            true => Self::product_of_doubles(&operands, &shape)?,
            false => Self::compute("matmul", op, &operands.each_ref(), &[], &shape, dtype)?,
        };
        if !(a.requires_grad() || b.requires_grad()) {
            return Ok(product);
        }
        // Each operand is saved only for the other's gradient.
        let saved =
            [(&b, &a), (&a, &b)].map(|(saved, of)| of.requires_grad().then(|| saved.clone()));
        let by_columns = [&a, &b].map(|it| !it.0.view.layout.strides.ends_with(&[1]));
        let batches = [&a, &b].map(|it| Dims::from_slice(&it.shape()[..batch.len()]));
        Ok(product.record(&[&a, &b], move |grad, operand| {
            let swap = |it: &Self| it.transpose(-2, -1);
            let other = swap(saved[operand].as_ref().expect("this gradient is wanted"))?;
            let (left, right) = if operand == 0 { (grad, &other) } else { (&other, grad) };
            // A gradient is laid out like its operand, so that a weight's is dense.
            if by_columns[operand] {
                swap(&swap(right)?.product_summed_to(&swap(left)?, &batches[operand])?)
            } else {
                left.product_summed_to(right, &batches[operand])
            }
        }))
    }

    /// It is made of real products, which have the fast kernels.
    fn complex_product(&self, other: &Self) -> Result<Self> {
        let product = |a: Self, b: Self| autocast(DType::F32, || a.product(&b));
        if !self.dtype().is_complex() {
            let [real, imag] = [other.real()?, other.imag()?].map(|it| product(self.clone(), it));
            return Self::complex(&real?, &imag?);
        }
        let [real, imag] = [self.real()?, self.imag()?].map(|it| product(it, other.clone()));
        let (real, imag) = (real?, imag?);
        match other.dtype().is_complex() {
            true => {
                Self::complex(&real.real()?.sub(imag.imag()?)?, &real.imag()?.add(imag.real()?)?)
            }
            false => Self::complex(&real, &imag),
        }
    }

    /// With no gradient, of operands that have the same batches. A long sum is made in parts.
    fn product_of_doubles([a, b]: &[Self; 2], shape: &[usize]) -> Result<Self> {
        /// A GPU's kernel would leave most of its threads idle on fewer rows or columns.
        const MIN_SIDE: usize = 16;
        let (device, last) = (a.device(), shape.len() - 1);
        let is_thin =
            device.info().kind != DeviceKind::Cpu && shape[last - 1].min(shape[last]) < MIN_SIDE;
        if is_thin {
            return a.unsqueeze(-1)?.mul(b.unsqueeze(-3)?)?.sum(-2, false);
        }
        let most = device.target().max_serial_steps;
        let parts = a.split(most, -1)?.into_iter().zip(b.split(most, -2)?).map(|(a, b)| {
            Self::compute(
                "matmul",
                Op::Matmul(MatmulPrecision::Highest),
                &[&a, &b],
                &[],
                shape,
                DType::F64,
            )
        });
        parts.reduce(|sum, part| sum?.add(part?)).expect("the depth is not zero")
    }

    fn matrix_len(&self) -> usize {
        self.shape()[self.ndim() - 2..].iter().product()
    }

    /// The products, summed over the batch dimensions in which `batch` has size 1. Both operands
    /// have all of those.
    fn product_summed_to(&self, other: &Self, batch: &[usize]) -> Result<Self> {
        let (rows, columns) = (batch.len(), batch.len() + 1);
        let (summed, kept): (Vec<_>, Vec<_>) =
            (0..batch.len()).partition(|&axis| batch[axis] == 1 && self.shape()[axis] != 1);
        let shape = [batch, &[self.shape()[rows], other.shape()[columns]]].concat();
        // A product for each batch entry is fine as long as it is no larger than its factors.
        if summed.is_empty()
            || shape[rows] * shape[columns] <= self.matrix_len() + other.matrix_len()
        {
            return self.product(other)?.summed_to(&shape);
        }
        // Otherwise those dimensions become more depth.
        let (first, count) = (kept.len() as isize, summed.len() as isize);
        let left = self.permuted(&[&kept[..], &[rows], &summed, &[columns]].concat());
        let right = other.permuted(&[&kept[..], &summed, &[rows, columns]].concat());
        left.flatten(first + 1, -1)?
            .product(&right.flatten(first, first + count)?)?
            .reshaped(&shape)
    }

    /// Every element of this 1-d tensor times every element of another.
    pub fn outer(&self, other: &Self) -> Result<Self> {
        let (left, right) = (self.shape(), other.shape());
        require!(
            left.len() == 1 && right.len() == 1,
            "outer",
            "shapes {left:?} and {right:?} must be 1-d"
        );
        self.unsqueeze(1)?.mul(other)
    }

    /// `self * weightᵀ + bias`, for a weight of shape [outputs, inputs].
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        require!(
            matches!(weight.ndim(), 1 | 2) && self.shape().last() == weight.shape().last(),
            "linear",
            "input {:?} does not match weight {:?}; their last sizes must be equal",
            self.shape(),
            weight.shape()
        );
        let product = self.matmul(&weight.transpose(0, -1)?)?;
        bias.map_or(Ok(product.clone()), |bias| product.add(bias.as_factor()?))
    }
}
