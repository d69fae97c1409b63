//! `Attention` and `RotaryEmbedding`.

use super::{
    Call, Op,
    Rule::{Same, Several},
    call::plus,
    op,
};
use crate::{
    AttentionOptions, DType, PadMode, Result, Tensor,
    onnx::{masks::attend_within, value::Value},
};

pub(super) const OPS: &[Op] = &[
    // The softmax is in f32, whatever float is asked for.
    op(
        "Attention",
        23,
        "TTTmttt",
        "is_causal:i kv_num_heads:i q_num_heads:i qk_matmul_output_mode:i=0|1|2|3 scale:f softcap:f \
         softmax_precision:i=1|10|11|16",
        Several(attention),
    ),
    op(
        "RotaryEmbedding",
        23,
        "TSSt",
        "interleaved:i num_heads:i rotary_embedding_dim:i",
        Same(rotate),
    ),
];

/// As [batch, heads, length, size]. With three dimensions, the heads lie side by side.
pub(super) fn in_heads(call: &Call<'_>, x: Tensor, attribute: &str) -> Result<Tensor> {
    match (x.ndim(), call.int(attribute, 0)) {
        (4, heads) if heads == 0 || heads == x.shape()[1] as i64 => Ok(x),
        (3, heads @ 1..) => x.unflatten(2, (heads, -1))?.transpose(1, 2),
        _ => Err(refusal!("{x:?} does not fit its {attribute}")),
    }
}

pub(super) fn like_input(call: &Call<'_>, heads: Tensor) -> Result<Tensor> {
    if call.rank() == 3 { heads.transpose(1, 2)?.flatten(2, 3) } else { Ok(heads) }
}

/// What is added to the scores, if anything.
fn bias(call: &Call<'_>, [queries, keys, past]: [usize; 3]) -> Result<Option<Tensor>> {
    let (hiding, places) = (
        |sees: Tensor| sees.where_cond(0.0, f64::NEG_INFINITY),
        Tensor::arange(keys, call.device)?,
    );
    let mut terms = Vec::new();
    if call.given(3).is_some() {
        let mask = call.stored(3)?;
        let mask = if mask.dtype() == DType::Bool {
            hiding(mask)?
        } else {
            mask.to_dtype(if mask.dtype() == DType::F64 { DType::F64 } else { DType::F32 })?
        };
        terms.push(
            mask.pad(
                (0, keys.saturating_sub(mask.size(-1)?)),
                PadMode::Constant(f64::NEG_INFINITY),
            )?,
        );
    }
    if call.flag("is_causal") {
        terms.push(hiding(
            places.le(Tensor::arange(queries, call.device)?.add(past as i64)?.unsqueeze(1)?)?,
        )?);
    }
    if let Some(lengths) = call.optional(6)? {
        terms.push(hiding(places.lt(lengths.reshape([-1, 1, 1, 1])?)?)?);
    }
    terms.into_iter().try_fold(None, |sum: Option<Tensor>, it| {
        sum.map_or(Ok(it.clone()), |sum| sum.add(it)).map(Some)
    })
}

fn attention(call: &Call<'_>) -> Result<Vec<Value>> {
    let query = in_heads(call, call.tensor(0)?, "q_num_heads")?;
    let [key, value] = [1, 2].map(|at| {
        let new = in_heads(call, call.stored(at)?, "kv_num_heads")?;
        call.given(at + 3).map_or(Ok(new.clone()), |_| Tensor::cat(&[call.stored(at + 3)?, new], 2))
    });
    let operands = [query, key?, value?];
    let [query, key, value] = &operands;
    let past = call.given(4).map_or(0, |it| it.shape()[2]);
    let (sizes, cap) = ([query.shape()[2], key.shape()[2], past], call.float("softcap", 0.0));
    let scale = call.float("scale", (query.shape()[3] as f64).sqrt().recip());
    let present =
        [Value::of(call.value(1).element, key)?, Value::of(call.value(2).element, value)?];
    let results = |mixed: Tensor| {
        Result::<_>::Ok([&[call.like_first(&like_input(call, mixed)?)?], &present[..]].concat())
    };

    if cap <= 0.0 && !call.wants(3) && query.dtype() != DType::F64 {
        let scale = scale as f32;
        let (mask, is_causal) = (call.given(3), call.flag("is_causal"));
        let fused = match mask {
            _ if call.given(6).is_some() => None,
            None if is_causal => Some(query.scaled_dot_product_attention(
                key,
                value,
                &AttentionOptions::causal_from(past).scale(scale),
            )?),
            Some(mask) if is_causal || mask.shape().last() != Some(&sizes[1]) => None,
            _ => attend_within(mask, &operands, scale, call.context)?,
        };
        let masked = || {
            let options =
                bias(call, sizes)?.iter().fold(AttentionOptions::default(), AttentionOptions::mask);
            query.scaled_dot_product_attention(key, value, &options.scale(scale))
        };
        return results(fused.map_or_else(masked, Ok)?);
    }

    let shared = |it: &Tensor| it.repeat_interleave(query.shape()[1] / it.shape()[1].max(1), 1);
    let scores = query.matmul(&shared(key)?.transpose(2, 3)?)?.mul(scale)?;
    let capped = if cap > 0.0 { scores.div(cap)?.tanh()?.mul(cap)? } else { scores.clone() };
    let biased = plus(capped.clone(), bias(call, sizes)?)?;
    let weights = biased.softmax(-1)?;
    let mut outputs = results(weights.matmul(&shared(value)?)?)?;
    outputs.push(call.like_first(
        &[scores, capped, biased, weights][call.int("qk_matmul_output_mode", 0) as usize],
    )?);
    Ok(outputs)
}

fn rotate(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    let x = in_heads(call, x, "num_heads")?;
    let size = x.shape()[3];
    let turned = usize::try_from(call.int("rotary_embedding_dim", 0))
        .map(|it| if it == 0 { size } else { it });
    let turned = turned.unwrap_or(usize::MAX);
    let [cos, sin] = [1, 2].map(|at| {
        let table = call.tensor(at)?;
        call.optional(3)?
            .map_or(Ok(table.clone()), |positions| positions.embedding(&table))?
            .unsqueeze(1)
    });
    like_input(call, rotated(&x, turned, [cos?, sin?], call.flag("interleaved"))?)
}

/// Heads whose first `turned` elements are rotated, as halves or as neighbours.
pub(super) fn rotated(
    x: &Tensor,
    turned: usize,
    [cos, sin]: [Tensor; 2],
    is_interleaved: bool,
) -> Result<Tensor> {
    // Neighbours are put in halves, and back.
    let regrouped = |it: Tensor, sizes: [i64; 2]| match is_interleaved {
        true => it.unflatten(3, sizes)?.transpose(3, 4)?.flatten(3, 4),
        false => Ok(it),
    };
    let front = regrouped(regrouped(x.narrow(3, 0, turned)?, [-1, 2])?.rope(&cos, &sin)?, [2, -1])?;
    match x.shape()[3] - turned {
        0 => Ok(front),
        rest => Tensor::cat(&[front, x.narrow(3, turned as isize, rest)?], 3),
    }
}
