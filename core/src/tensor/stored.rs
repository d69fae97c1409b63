//! Tensors that still lie in the file or list that they came from.

use super::Tensor;
use crate::storage::Home;

impl Tensor {
    /// Where its elements lie, if they are there in order.
    fn home(&self) -> Option<Home> {
        let (layout, dtype) = (&self.0.view.layout, self.dtype());
        let is_whole = (layout.offset | layout.len()).is_multiple_of(dtype.block_len());
        let home = self.node().value()?.source.clone().filter(|_| layout.is_dense() && is_whole)?;
        Some(home.skip(dtype.bytes(layout.offset)))
    }

    /// Like [`cat`](Self::cat) along the first dimension, for contiguous parts of tensors that still lie in their files or lists.
    /// Nothing is read or copied, so blocks stay quantised. The result is paged apart from the tensors that it is made of.
    ///
    /// It is `None` if a part is computed, strided or needs a gradient, or if they do not fit together.
    pub fn cat_stored(parts: &[Self]) -> Option<Self> {
        let first = parts.first()?;
        let (dtype, mut shape, mut pieces) = (first.dtype(), first.shape().to_vec(), Vec::new());
        *shape.first_mut()? = 0;
        for part in parts {
            let (rows, rest) = part.shape().split_first()?;
            let is_alike =
                (part.dtype(), part.device(), rest) == (dtype, first.device(), &shape[1..]);
            pieces.push((
                part.home().filter(|_| is_alike && !part.requires_grad())?,
                dtype.bytes(part.numel()),
            ));
            shape[0] += rows;
        }
        let Home { source, offset } = Home::joining(pieces);
        Self::from_source(source, offset, shape, dtype, first.device()).ok()
    }

    /// Whether the CPU device computes on it where it lies.
    pub(crate) fn is_mapped(&self) -> bool {
        self.home().is_some_and(|it| it.mapped().is_some())
    }
}
