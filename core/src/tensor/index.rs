//! Reading by index. An index that is out of range is an error: at the call if the indices came
//! from the host, and otherwise from the eval.

use super::Tensor;
use crate::{
    DType, Error, Result,
    error::require,
    graph::{Dims, Op},
};

impl Tensor {
    /// The positions of one dimension that a 1-d `index` lists.
    pub fn index_select(&self, dim: isize, index: &Self) -> Result<Self> {
        require!(
            index.ndim() <= 1,
            "index_select",
            "the index has shape {:?}, and must be 1-d",
            index.shape()
        );
        let axis = self.axis("index_select", dim)?;
        let mut shape = Dims::from_slice(self.shape());
        shape[axis] = index.numel();
        let mut column = vec![1; shape.len() - axis];
        column[0] = index.numel();
        self.pick("index_select", axis, &index.reshaped(&column)?, &shape)
    }

    /// For each of these indices, that row of `weight`. Only those rows are paged in.
    pub fn embedding(&self, weight: &Self) -> Result<Self> {
        require!(
            weight.ndim() == 2,
            "embedding",
            "the weight has shape {:?}, and must be 2-d",
            weight.shape()
        );
        let (rows, width) = (self.reshaped(&[self.numel(), 1])?, weight.shape()[1]);
        let picked = weight.pick("embedding", 0, &rows, &[self.numel(), width])?;
        picked.reshaped(&[self.shape(), &[width]].concat())
    }

    /// Each element of `shape` comes from its own position, but with `index`, which broadcasts to
    /// `shape`, in place of the position along `axis`.
    fn pick(&self, op: &'static str, axis: usize, index: &Self, shape: &[usize]) -> Result<Self> {
        let is_integer = matches!(index.dtype(), DType::I32 | DType::U32 | DType::U8);
        require!(is_integer, op, "indices must be integers, not {}", index.dtype());
        let (rows, row_stride) = (self.shape()[axis], self.view.layout.strides[axis]);
        let checked = index.check_on_host(rows)?;
        require!(
            rows > 0 || shape.contains(&0),
            op,
            "dimension {axis} of shape {:?} is empty",
            self.shape()
        );
        super::dims::element_count(op, shape)?;
        let table = self.sliced(axis, 0, 1, 1).broadcast(shape);
        let index = index.broadcast(shape).to_dtype(DType::I32)?;
        Self::compute(
            op,
            Op::Gather { rows, row_stride, checked },
            &[&table, &index],
            &[],
            shape,
            self.dtype(),
        )
    }

    /// Checks that indices are below `size` if the host has them, and says whether it had.
    fn check_on_host(&self, size: usize) -> Result<bool> {
        let value = self.view.node.value().filter(|_| self.dtype() == DType::I32);
        let Some(bytes) = value.as_ref().and_then(|value| value.host_bytes()) else {
            return Ok(false);
        };
        for address in self.view.layout.addresses() {
            let index: i32 = bytemuck::pod_read_unaligned(&bytes[4 * address..][..4]);
            if index.cast_unsigned() as usize >= size {
                return Err(Error::Index { index: index.into(), size });
            }
        }
        Ok(true)
    }
}
