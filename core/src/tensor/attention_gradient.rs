//! The backward pass of flash attention. It computes the scores again, and so takes memory linear in
//! the length. A hardware GPU has kernels for it. The fallback goes through the definition, which
//! the pager can split further, and which can be differentiated again.

use super::{
    Tensor,
    attention::Sight,
    attention_blocks::Definition,
    tape::{Pull, is_recording},
};
use crate::{
    DType, MatmulPrecision, Result,
    base::IS_NATIVE,
    ir::{
        graph::{AttentionPass, Extras, Op},
        program::MIN_WORK_FOR_MATRIX_UNITS,
    },
};

/// With larger heads the sums of the kernel without matrix units would not fit in registers.
const MAX_PLAIN_HEAD_SIZE: usize = 128;
/// Rows of f16 are scaled to at most this power of two. `attention_backward_cooperative.wgsl` counts on that.
const TOP_POWER: i32 = 12;

/// The operands are those of the definition.
pub(super) fn gradients(
    pull: &Pull<'_>,
    operands: &[Tensor],
    result: &Tensor,
    definition: Definition,
) -> Result<Vec<Option<Tensor>>> {
    let (query, key, device) = (&operands[0], &operands[1], result.device());
    let ([_, heads, tokens, head_size], [_, key_heads, keys, _]) = (query.dims4(), key.dims4());
    let (queries, target) = (heads / key_heads * tokens, device.target());
    let is_narrowed = (target.uses_matrix_units() && head_size.is_multiple_of(16))
        && device.matmul_precision().of([query.dtype(), key.dtype()]) != MatmulPrecision::Highest
        && 2 * keys as u64 * result.numel() as u64 >= MIN_WORK_FOR_MATRIX_UNITS;
    let (Sight { position, window }, mask) = (definition.sight, definition.extras.mask);
    let pass = AttentionPass {
        number: 0,
        queries,
        tokens,
        keys,
        head_size,
        position,
        window,
        is_narrowed,
        extras: Extras { sinks: None, ..definition.extras },
        is_capped: definition.soft_cap.is_some(),
    };
    let longest = pass.padded(queries.max(keys));
    // The gradient of a mask is as large as the scores, and a part of one that is copied may be too.
    let suits_mask = |mask: &Tensor| {
        !mask.requires_grad()
            && DType::F32.bytes(mask.numel() / mask.shape()[0]) <= target.max_whole_bytes
    };
    let has_kernel = (IS_NATIVE && target.has_fast_workgroups && !is_recording())
        && (result.numel() > 0 && (is_narrowed || head_size <= MAX_PLAIN_HEAD_SIZE))
        && (longest <= target.max_serial_steps && mask.is_none_or(|()| suits_mask(&operands[3])))
        && DType::F32.bytes(longest * 2 * head_size) <= target.max_whole_bytes;
    match has_kernel {
        true => by_kernels(pull, operands, result, definition, pass),
        false => pull.through(operands, |it| definition.attend(it)),
    }
}

/// One of the four operands of the products, as [batch, key heads, rows, head size].
struct Factor {
    rows: Tensor,
    /// For each key head, the value that a 1 in its rows stands for.
    unit: Tensor,
}

impl Factor {
    fn new(heads: &Tensor, key_heads: usize, is_narrowed: bool) -> Result<Self> {
        let [batch, own_heads, length, size] = heads.dims4();
        let rows =
            heads.widened()?.reshaped(&[batch, key_heads, own_heads / key_heads * length, size])?;
        if !is_narrowed {
            return Ok(Self {
                rows,
                unit: Tensor::ones([1, 1, 1, 1], DType::F32, heads.device())?,
            });
        }
        // An infinity would scale all else to zero.
        let largest = rows.isfinite()?.where_cond(rows.abs()?, 0)?.amax([2, 3], true)?;
        let unit = largest.log2()?.ceil()?.sub(TOP_POWER)?.clamp_min(-126)?.exp2()?;
        Ok(Self { rows: rows.div(&unit)?.to_dtype(DType::F16)?, unit })
    }
}

fn by_kernels(
    pull: &Pull<'_>,
    operands: &[Tensor],
    result: &Tensor,
    definition: Definition,
    first_pass: AttentionPass,
) -> Result<Vec<Option<Tensor>>> {
    let AttentionPass { queries, tokens, head_size, is_narrowed, .. } = first_pass;
    let [batch, key_heads, keys, _] = operands[1].dims4();
    let factor = |heads| Factor::new(heads, key_heads, is_narrowed);
    let (query, key, value, grad) =
        (factor(&operands[0])?, factor(&operands[1])?, factor(&operands[2])?, factor(pull.grad)?);
    let side_by_side = |first: &Factor, second: &Factor| {
        let rows = Tensor::cat(&[&first.rows, &second.rows], 3)?;
        let padding = first_pass.padded(rows.shape()[2]) - rows.shape()[2];
        if padding == 0 {
            return rows.contiguous();
        }
        Tensor::cat(
            &[
                &rows,
                &Tensor::zeros(&rows.shape_with(2, padding)[..], rows.dtype(), rows.device())?,
            ],
            2,
        )
    };
    let (query_rows, key_rows) = (side_by_side(&query, &grad)?, side_by_side(&key, &value)?);
    let all_extras = definition.extras.filled(&operands[3..]);
    let by_key_head = |extra: &Tensor, last: usize| {
        let whole = extra.0.view.layout.broadcast(&operands[0].shape_with(3, last));
        let layout = whole.reshape(&[batch, key_heads, queries / tokens, tokens, last]);
        extra.with_layout(layout.expect("one dimension can always be split"))
    };
    let (mask, seeds) = (
        all_extras.mask.map(|it| by_key_head(it, keys)),
        all_extras.seeds.map(|it| by_key_head(it, 2)),
    );

    let run = |number: usize, notes: &Tensor| {
        let pass = AttentionPass { number, ..first_pass };
        let summed = match number {
            0 => None,
            1 => Some(key_rows.sliced(3, 0, head_size, 1)),
            _ => Some(query_rows.sliced(3, (number - 2) * head_size, head_size, 1)),
        };
        let columns = summed
            .filter(|_| is_narrowed)
            .map(|it| it.transpose(2, 3)?.contiguous())
            .transpose()?;
        let all =
            [&query_rows, &key_rows, notes].into_iter().chain(&columns).chain(&mask).chain(&seeds);
        let (op, shape) =
            (Op::AttentionBackward(Box::new(pass)), [[batch, key_heads], pass.result()].concat());
        Tensor::compute(
            "attention",
            op,
            &all.collect::<Vec<_>>(),
            &definition.adjustments(),
            &shape,
            DType::F32,
        )
    };
    let scale = query.unit.mul(definition.scale)?.mul(&key.unit)?;
    let for_each_query = |width| scale.broadcast(&[batch, key_heads, queries, width]);
    let softmax = run(0, &for_each_query(4).copy()?)?;
    let [mut highest, mut total] = [0, 1].map(|at| softmax.sliced(3, at, 1, 1));
    let results = result.widened()?.reshaped(grad.rows.shape())?.div(&value.unit)?;
    let mean_pulls = grad.rows.widened()?.mul(results)?.sum(3, true)?;
    let mut sink_pulls = None;
    if let Some(sinks) = all_extras.sinks {
        let sinks = by_key_head(sinks, 1).reshaped(highest.shape())?;
        let raised = highest.maximum(&sinks)?;
        let weights = sinks.sub(&raised)?.exp()?;
        total = total.mul(highest.sub(&raised)?.exp()?)?.add(&weights)?;
        (highest, sink_pulls) = (raised, Some(weights.div(total.maximum(1)?)?.mul(&mean_pulls)?));
    }
    let notes = [
        highest,
        total.maximum(1)?.reciprocal()?,
        mean_pulls.mul(1.0 - definition.dropout)?,
        for_each_query(1),
    ];
    let notes = Tensor::cat(&notes, 3)?;

    let of_pulls = |sums: Tensor| sums.mul(&grad.unit)?.mul(&value.unit);
    let of_scores = |sums, other: &Factor| {
        of_pulls(sums)?.mul(&other.unit)?.mul(definition.scale * definition.gain())
    };
    pull.each(|operand| {
        let gradient = match (operand, &sink_pulls) {
            (0, _) => of_scores(run(1, &notes)?, &key)?,
            (1, _) => of_scores(run(2, &notes)?, &query)?,
            (2, _) => run(3, &notes)?.mul(&grad.unit)?.mul(definition.gain())?,
            (_, pulls) => {
                let pulls = of_pulls(
                    pulls.clone().expect("of the extras only sinks have a gradient here"),
                )?;
                pulls.reshaped(&operands[0].shape()[..3])?.sum([0, 2], false)?.neg()?
            }
        };
        gradient.reshaped(operands[operand].shape())
    })
}
