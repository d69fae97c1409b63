//! Matrix products.

use super::{Tensor, autocast::of_product, dims::broadcast_shapes, promote::promote};
use crate::{
    DType, Result,
    error::require,
    graph::{Dims, Op},
};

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
        let dtype = of_product(promote("matmul", self.dtype(), other.dtype())?);
        require!(dtype != DType::Bool, "matmul", "it does not take bool; cast with to_dtype");
        if left[1] == 0 {
            return Ok(Self::zeros(&shape[..], dtype, &self.0.device)?.ignoring(&[self, other]));
        }
        if !dtype.is_float() {
            return self.unsqueeze(-1)?.mul(other.unsqueeze(-3)?)?.sum(-2, false)?.to_dtype(dtype);
        }
        let operand = |tensor: &Self, matrix: &[usize]| -> Result<Self> {
            let factor = if tensor.dtype().is_float() {
                tensor.as_factor()
            } else {
                tensor.to_dtype(dtype)
            }?;
            Ok(if batch.is_empty() { factor } else { factor.broadcast(&batched(matrix)) })
        };
        let (a, b) = (operand(self, left)?, operand(other, right)?);
        let op = Op::Matmul(self.device().matmul_precision());
        let product = Self::compute("matmul", op, &[&a, &b], &[], &shape, dtype)?;
        if !(a.requires_grad() || b.requires_grad()) {
            return Ok(product);
        }
        // Each operand is saved only for the other's gradient.
        let saved =
            [(&b, &a), (&a, &b)].map(|(saved, of)| of.requires_grad().then(|| saved.clone()));
        let by_columns = [&a, &b].map(|it| !it.0.view.layout.strides.ends_with(&[1]));
        Ok(product.record(&[&a, &b], move |grad, operand| {
            let swap = |it: &Self| it.transpose(-2, -1);
            let other = swap(saved[operand].as_ref().expect("this gradient is wanted"))?;
            let (left, right) = if operand == 0 { (grad, &other) } else { (&other, grad) };
            // A gradient is laid out like its operand, so that a weight's is dense.
            if by_columns[operand] {
                swap(&swap(right)?.product(&swap(left)?)?)
            } else {
                left.product(right)
            }
        }))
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
