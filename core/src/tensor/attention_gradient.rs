//! The backward pass of flash attention. It computes the scores again, and so takes memory linear in
//! the length. A hardware GPU has a kernel for it. The fallback goes through the definition, which
//! the pager can split further, and which can be differentiated again.

use super::{
    Tensor,
    attention::Sight,
    attention_blocks::Definition,
    tape::{Pull, is_recording},
};
use crate::{
    DType, Result,
    ir::graph::{AttentionPass, Routine},
};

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
    let has_kernel = (cfg!(not(target_arch = "wasm32")) && target.has_fast_workgroups)
        && (!is_recording() && result.numel() > 0 && head_size <= MAX_KERNEL_HEAD_SIZE)
        && longest <= target.max_serial_steps
        && DType::F32.bytes(longest * (2 * head_size + 4)) <= target.max_whole_bytes;
    if !has_kernel {
        return pull.through(operands, |it| Definition { scale, sight, dropout: 0.0 }.attend(it));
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
