//! The backward pass of flash attention. It computes the scores again, and so takes memory linear in
//! the length. A hardware GPU has a kernel for it. The fallback takes one block of queries at a time
//! through matrix products, which the pager can split further, and which can be differentiated again.

use super::{
    Tensor,
    attention::Sight,
    tape::{Pull, is_recording, with_recording},
};
use crate::{
    DType, Result,
    graph::{AttentionPass, Routine},
};

const BLOCK_QUERIES: usize = 256;

/// With larger heads the kernel's sums would not fit in registers.
const MAX_KERNEL_HEAD_SIZE: usize = 128;

/// All are [batch, heads, length, head size].
pub(super) fn gradients(
    pull: &Pull<'_>,
    operands: &[Tensor; 3],
    result: &Tensor,
    (scale, sight): (f32, Sight),
) -> Result<Vec<Option<Tensor>>> {
    let ([_, heads, tokens, head_size], [_, key_heads, keys, _]) =
        (operands[0].dims4(), operands[1].dims4());
    let (queries, target) = (heads / key_heads * tokens, result.device().target());
    let longest = queries.max(keys);
    // In a browser the kernel would not be worth its download.
    let has_kernel = (cfg!(not(target_arch = "wasm32")) && target.has_attention_backward)
        && (!is_recording() && result.numel() > 0 && head_size <= MAX_KERNEL_HEAD_SIZE)
        && longest <= target.max_serial_steps
        && DType::F32.bytes(longest * (2 * head_size + 4)) <= target.max_whole_bytes;
    if !has_kernel {
        return by_blocks(pull, operands, scale, sight);
    }
    let Sight { position, window } = sight;
    let first_pass =
        AttentionPass { number: 0, queries, tokens, keys, head_size, position, window };
    by_kernel(pull, operands, result, scale, first_pass)
}

fn by_kernel(
    pull: &Pull<'_>,
    [query, key, value]: &[Tensor; 3],
    result: &Tensor,
    scale: f32,
    first_pass: AttentionPass,
) -> Result<Vec<Option<Tensor>>> {
    let (size, key_heads) = (first_pass.head_size, key.shape()[0] * key.shape()[1]);
    let rows =
        |it: &Tensor| it.widened()?.reshaped(&[key_heads, it.numel() / key_heads / size, size]);
    let (scaled, grad) = (rows(query)?.mul(scale)?, rows(pull.grad)?);
    let key_rows = Tensor::cat(&[rows(key)?, rows(value)?], 2)?;
    let run = |number, query_rows: &Tensor| {
        let pass = AttentionPass { number, ..first_pass };
        let ([.., [rows, width]], routine) = (pass.shapes(), Routine::AttentionBackward(pass));
        Tensor::routine(
            "attention",
            routine,
            &[query_rows, &key_rows],
            &[key_heads, rows, width],
            DType::F32,
        )
    };
    let (log_totals, mean_pulls) = (run(0, &scaled)?, grad.mul(rows(result)?)?.sum(2, true)?);
    let padding = Tensor::zeros(&scaled.shape_with(2, 2)[..], DType::F32, query.device())?;
    let query_rows = Tensor::cat(&[scaled, grad, log_totals, mean_pulls, padding], 2)?;
    pull.each(|operand| match operand {
        0 => run(1, &query_rows)?.mul(scale)?.reshaped(query.shape()),
        _ => run(1 + operand, &query_rows)?.reshaped(key.shape()),
    })
}

fn by_blocks(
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
