//! Work in blocks, for ops whose definition has an intermediate that is far larger than their result.

use super::{
    Tensor,
    autocast::{autocast, of_product},
    tape::with_recording,
};
use crate::{DType, Result, Shareable, ir::graph::Dims};

/// Gets the operands of one block, and where it starts along each leading dimension.
type Block<'a> = &'a dyn Fn(&[Tensor], &[usize]) -> Result<Tensor>;

/// How many positions of each dimension a block takes, so that it holds about `most` elements, given
/// that each position holds `each`. Inner dimensions stay whole for longest.
pub(super) fn block_sizes(sizes: &[usize], mut each: usize, most: usize) -> Dims {
    let mut block = Dims::from_slice(sizes);
    for size in block.iter_mut().rev() {
        *size = (most / each.max(1)).min(*size).max(1);
        each = each.saturating_mul(*size);
    }
    block
}

/// The size to which operands with equally many dimensions broadcast along one of them.
fn common_size(operands: &[Tensor], axis: usize) -> usize {
    operands.iter().map(|it| it.shape()[axis]).find(|&size| size != 1).unwrap_or(1)
}

/// Cuts the leading dimensions, along which the operands broadcast, into blocks of `sizes`, and joins
/// the results along the same dimensions.
pub(super) fn in_blocks(operands: &[Tensor], sizes: &[usize], block: Block<'_>) -> Result<Tensor> {
    from_corner(operands, sizes, &[], block)
}

fn from_corner(
    operands: &[Tensor],
    sizes: &[usize],
    corner: &[usize],
    block: Block<'_>,
) -> Result<Tensor> {
    let axis = corner.len();
    let Some(&step) = sizes.get(axis) else { return block(operands, corner) };
    let (size, mut operands) = (common_size(operands, axis), operands.to_vec());
    if size <= step {
        return from_corner(&operands, sizes, &[corner, &[0]].concat(), block);
    }
    let mut results = Vec::new();
    // Last first, so that a backward pass starts with the first. Causal blocks then grow, and each
    // takes over the buffers of the one before.
    for start in (0..size).step_by(step).rev() {
        let own = |it: &mut Tensor| match it.shape()[axis] {
            // Each block passes a shared operand on, so that its gradient is a running sum.
            1 => {
                *it = it.with_early_gradient();
                it.clone()
            }
            _ => it.sliced(axis, start, step.min(size - start), 1).with_early_gradient(),
        };
        let own: Vec<_> = operands.iter_mut().map(own).collect();
        let result = from_corner(&own, sizes, &[corner, &[start]].concat(), block)?;
        result.node().keep_unfused();
        results.push(result);
    }
    results.reverse();
    Tensor::cat(&results, axis as isize)
}

impl Tensor {
    /// The same tensor, whose gradient is computed as soon as it is whole. Use it on each part of
    /// a tensor that is [split](Self::split) to save memory. Fused with what joins the parts' gradients,
    /// a part's would run at the end, and hold on to its intermediates until then.
    #[must_use]
    pub fn with_early_gradient(&self) -> Self {
        self.clone().record_stateless(&[self], |grad, _| {
            grad.node().keep_unfused();
            Ok(grad.clone())
        })
    }

    /// Runs `definition`, and saves nothing but the operands: the backward pass runs it again.
    pub(super) fn recomputed(
        operands: &[Self],
        definition: impl Fn(&[Self]) -> Result<Self> + Shareable + 'static,
    ) -> Result<Self> {
        let (saved, products) = (operands.to_vec(), of_product(DType::F32));
        let result = with_recording(false, || definition(operands))?;
        Ok(result.record_jointly(&operands.iter().collect::<Vec<_>>(), move |pull| {
            pull.through(&saved, |it| autocast(products, || definition(it)))
        }))
    }
}
