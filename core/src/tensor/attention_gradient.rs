//! The backward pass of flash attention. It computes the scores again, for one block of queries at a
//! time, and so takes memory linear in the length. The work is in matrix products, which have the
//! best kernels on every device, and which the pager can split.

use super::{
    Tensor,
    attention::Sight,
    tape::{Pull, with_recording},
};
use crate::{DType, Result};

const BLOCK_QUERIES: usize = 256;

/// All are [batch, heads, length, head size].
pub(super) fn by_blocks(
    pull: &Pull<'_>,
    [query, key, value]: &[Tensor; 3],
    scale: f32,
    sight: Sight,
) -> Result<Vec<Option<Tensor>>> {
    let (tokens, keys) = (query.shape()[2], key.shape()[2]);
    let (mut of_queries, mut sums) = (Vec::new(), [None::<Tensor>, None]);
    for start in (0..tokens.max(1)).step_by(BLOCK_QUERIES) {
        let count = BLOCK_QUERIES.min(tokens - start);
        let position = (sight.position + start).min(keys);
        // A causal block leaves out the keys that come after it.
        let seen = (position + count).clamp(1, keys);
        // They must be on the tape to be differentiated, even where the backward pass is not.
        let operands = with_recording(true, || -> Result<_> {
            let [key, value] = [key, value].map(|it| it.sliced(2, 0, seen, 1).to_dtype(DType::F32));
            Ok([query.sliced(2, start, count, 1), key?, value?])
        })?;
        let block = Pull { grad: &pull.grad.sliced(2, start, count, 1), ..*pull };
        let mut grads = block.through(&operands, |it| {
            it[0].attend_by_definition(
                [&it[1], &it[2]],
                scale,
                Sight { position, ..sight },
                None,
                0.0,
            )
        })?;
        for (sum, grad) in sums.iter_mut().zip(grads.split_off(1)) {
            let Some(grad) = grad else { continue };
            let total = match sum.take() {
                Some(before) => lengthened(&before, seen)?.add(grad)?,
                None => grad,
            };
            *sum = Some(total);
        }
        // Fused with what joins the blocks, each would run at the end, and keep its scores until then.
        for part in grads.iter().chain(&sums).flatten().filter(|_| count < tokens) {
            part.node().keep_unfused();
        }
        of_queries.extend(grads.remove(0));
    }
    pull.each(|operand| match (operand, &of_queries[..]) {
        (0, [only]) => Ok(only.clone()),
        (0, all) => Tensor::cat(all, 2),
        _ => lengthened(sums[operand - 1].as_ref().expect("it is wanted"), keys),
    })
}

/// With zeros for the later keys.
fn lengthened(part: &Tensor, keys: usize) -> Result<Tensor> {
    let Some(missing @ 1..) = keys.checked_sub(part.shape()[2]) else { return Ok(part.clone()) };
    let zeros = Tensor::zeros(&part.shape_with(2, missing)[..], part.dtype(), part.device())?;
    Tensor::cat(&[part.clone(), zeros], 2)
}
