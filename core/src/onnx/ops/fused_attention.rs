//! The forms of attention that ONNX Runtime's tools write.

use super::{
    Call, Op,
    Rule::{Same, Several},
    attention::{in_heads, like_input, rotated},
    call::plus,
    op,
};
use crate::{AttentionOptions, DType, PadMode, Result, Tensor, onnx::value::Value};

pub(super) const OPS: &[Op] = &[
    op(
        "com.microsoft.GroupQueryAttention",
        1,
        "TttttHHssttt",
        "!num_heads:i !kv_num_heads:i do_rotary:i=0|1 local_window_size:i qk_output:i=0 rotary_interleaved:i=0|1 scale:f \
         smooth_softmax:i softcap:f",
        Several(grouped),
    ),
    op(
        "com.microsoft.MultiHeadAttention",
        1,
        "TTTttttt",
        "!num_heads:i mask_filter_value:f scale:f unidirectional:i",
        Several(multi_head),
    ),
    op(
        "com.microsoft.RotaryEmbedding",
        1,
        "TTSS",
        "interleaved:i is_packed_batching:i=0 num_heads:i rotary_embedding_dim:i scale:f",
        Same(rotate),
    ),
];

/// A scale of 0 stands for the usual one.
fn scaled(call: &Call<'_>, options: AttentionOptions) -> AttentionOptions {
    match call.float("scale", 0.0) {
        0.0 => options,
        scale => options.scale(scale as f32),
    }
}

fn results(call: &Call<'_>, mixed: Tensor, [keys, values]: &[Tensor; 2]) -> Result<Vec<Value>> {
    ensure!(!call.wants(3), "it cannot give its scores");
    [&like_input(call, mixed)?, keys, values].into_iter().map(|it| call.like_first(it)).collect()
}

/// The cosines and sines for the tokens of `x`, from the input `tables` and the next.
/// The positions are [batch, length], or one from which all count.
fn turns(call: &Call<'_>, x: &Tensor, positions: &Tensor, tables: usize) -> Result<[Tensor; 2]> {
    let positions = match positions.numel() {
        1 => Tensor::arange(x.shape()[2], call.device)?.add(positions.reshape([1, 1])?)?,
        _ if positions.shape() == [x.shape()[0], x.shape()[2]] => positions.clone(),
        _ => {
            return Err(refusal!(
                "its position_ids {positions:?} must have one number, or one for each token"
            ));
        }
    };
    let [cos, sin] = [tables, tables + 1].map(|at| {
        let table = call.optional(at)?.ok_or_else(|| refusal!("it lacks input {at}"))?;
        positions.embedding(&table)?.unsqueeze(1)
    });
    Ok([cos?, sin?])
}

fn rotate(call: &Call<'_>, x: Tensor) -> Result<Tensor> {
    ensure!(call.float("scale", 1.0) == 1.0, "a scale other than 1 is not supported");
    let turned = 2 * call.stored(2)?.size(-1)?;
    ensure!(
        [0, turned as i64].contains(&call.int("rotary_embedding_dim", 0)),
        "its tables do not fit its rotary_embedding_dim"
    );
    let x = match (x.ndim(), call.int("num_heads", 0)) {
        (3, 0) => x.unflatten(2, (-1, turned))?.transpose(1, 2)?,
        _ => in_heads(call, x, "num_heads")?,
    };
    let turns = turns(call, &x, &call.tensor(1)?, 2)?;
    like_input(call, rotated(&x, turned, turns, call.flag("interleaved"))?)
}

fn multi_head(call: &Call<'_>) -> Result<Vec<Value>> {
    let ranks = [6, 7].map(|at| call.given(at).map(|it| it.shape().len()));
    ensure!(
        matches!(ranks, [None, None] | [Some(4), Some(4)]),
        "its past must be keys and values in heads"
    );
    let (bias, mut start) = (call.optional(3)?, 0);
    let mut operand = |at: usize| {
        let mut x = call.tensor(at)?;
        // Keys and values that are in heads already have had their bias.
        if let (Some(bias), &[_, _, width]) = (&bias, x.shape()) {
            x = x.add(bias.narrow(0, start, width)?)?;
            start += width as isize;
        }
        let heads = in_heads(call, x, "num_heads")?;
        match call.given(at + 5).filter(|_| at > 0) {
            Some(_) => Tensor::cat(&[call.tensor(at + 5)?, heads], 2),
            None => Ok(heads),
        }
    };
    let (query, present) = (operand(0)?, [operand(1)?, operand(2)?]);
    let widths = [&query, &present[0], &present[1]].map(|it| it.shape()[1] * it.shape()[3]);
    ensure!(
        bias.is_none_or(|it| it.numel() == widths.iter().sum::<usize>()),
        "its bias does not fit the widths {widths:?}"
    );
    let mut added = call.optional(5)?;
    if let Some(padding) = call.optional(4)? {
        let sees = match padding.ndim() {
            1 if padding.numel() == query.shape()[0] => {
                Tensor::arange(present[0].shape()[2], call.device)?
                    .lt(padding.reshape([-1, 1, 1, 1])?)?
            }
            2 => padding.gt(0)?.unsqueeze(1)?.unsqueeze(1)?,
            3 => padding.gt(0)?.unsqueeze(1)?,
            _ => return Err(refusal!("a key_padding_mask of {padding:?} is not supported")),
        };
        let hiding = sees.where_cond(0.0, call.float("mask_filter_value", -1e4))?;
        added = Some(plus(hiding, added)?);
    }
    let (queries, past) = (query.shape()[2], call.given(6).map_or(0, |it| it.shape()[2]));
    let mut options = AttentionOptions::default();
    // A lone query is the last, and sees all.
    if call.flag("unidirectional") && queries > 1 {
        ensure!(
            past + queries == present[0].shape()[2],
            "it is unidirectional, and must have a new key for each query"
        );
        options = AttentionOptions::causal_from(past);
    }
    let options = added.iter().fold(scaled(call, options), AttentionOptions::mask);
    results(call, query.scaled_dot_product_attention(&present[0], &present[1], &options)?, &present)
}

/// Queries, keys and values in heads. They may all be in the first input.
fn grouped_heads(call: &Call<'_>) -> Result<Vec<Tensor>> {
    ensure!(call.rank() == 3, "its queries must have three dimensions");
    let counts = ["num_heads", "kv_num_heads", "kv_num_heads"].map(|it| call.int(it, 0));
    ensure!(counts.iter().all(|it| (1..1 << 20).contains(it)), "it cannot have {counts:?} heads");
    let in_heads = |at, count: i64| call.tensor(at)?.unflatten(2, (count, -1))?.transpose(1, 2);
    match (call.given(1), call.given(2)) {
        (None, None) => {
            in_heads(0, counts.iter().sum())?.split_with_sizes(&counts.map(|it| it as usize), 1)
        }
        (Some(_), Some(_)) => (0..3).map(|at| in_heads(at, counts[at])).collect(),
        _ => Err(refusal!("it takes both keys and values, or neither")),
    }
}

fn grouped(call: &Call<'_>) -> Result<Vec<Value>> {
    let (heads, lasts) = (grouped_heads(call)?, call.list(5));
    let (batch, longest) = (heads[0].shape()[0], call.number(6)?.unwrap_or_default() as usize);
    let fits =
        heads.iter().all(|it| [it.shape()[0], it.shape()[2]] == [batch, heads[0].shape()[2]]);
    ensure!(fits, "it must have a new key and value for each query");
    let is_in_heads = |at| call.given(at).is_none_or(|it| it.shape().len() == 4);
    ensure!(is_in_heads(3) && is_in_heads(4), "its past must be keys and values in heads");
    ensure!(lasts.len() == batch, "its seqlens_k must have one number for each example");
    // Examples of one length go together.
    let (mut parts, mut first) = ([const { Vec::new() }; 3], 0);
    for run in lasts.chunk_by(|a, b| a == b) {
        let total = usize::try_from(run[0]).map_or(0, |it| it.saturating_add(1));
        ensure!(
            (1..=longest).contains(&total),
            "its seqlens_k has {}, with a total length of {longest}",
            run[0]
        );
        let examples = Examples { call, first, count: run.len(), total, longest };
        parts.iter_mut().zip(examples.attend(&heads)?).for_each(|(all, it)| all.push(it));
        first += run.len();
    }
    let [mixed, keys, values] = parts.map(|it| Tensor::cat(&it, 0));
    results(call, mixed?, &[keys?, values?])
}

/// A part of the batch of a `GroupQueryAttention`.
struct Examples<'a> {
    call: &'a Call<'a>,
    first: usize,
    count: usize,
    /// How many tokens each has, past and new.
    total: usize,
    /// The most that any in the batch has.
    longest: usize,
}

impl Examples<'_> {
    fn part(&self, all: &Tensor) -> Result<Tensor> {
        if all.size(0)? == 1 {
            Ok(all.clone())
        } else {
            all.narrow(0, self.first as isize, self.count)
        }
    }

    /// Their results, and their keys and values with those of the past.
    fn attend(&self, heads: &[Tensor]) -> Result<[Tensor; 3]> {
        let (call, new) = (self.call, heads[0].shape()[2]);
        // A first prompt may end in padding.
        ensure!(
            new == self.longest || new <= self.total,
            "it has more new tokens than its seqlens_k says"
        );
        let past = self.total.saturating_sub(new);
        let (mut queries, mut keys) = (self.part(&heads[0])?, self.part(&heads[1])?);
        if call.flag("do_rotary") {
            let positions = match call.optional(9)? {
                Some(given) => self.part(&given)?,
                None => Tensor::from_vec(vec![past as i64], [1], call.device)?,
            };
            let turns = turns(call, &queries, &positions, 7)?;
            let (turned, is_interleaved) =
                (2 * turns[0].size(-1)?, call.flag("rotary_interleaved"));
            queries = rotated(&queries, turned, turns.clone(), is_interleaved)?;
            keys = rotated(&keys, turned, turns, is_interleaved)?;
        }
        let with_past = |at: usize, new: Tensor| match call.optional(at)? {
            Some(kept) => Tensor::cat(&[self.part(&kept)?.narrow(2, 0, past)?, new], 2),
            None if past == 0 => Ok(new),
            None => Err(refusal!("it lacks the keys and values of {past} past tokens")),
        };
        let (keys, values) = (with_past(3, keys)?, with_past(4, self.part(&heads[2])?)?);
        let mixed = queries.scaled_dot_product_attention(
            &keys,
            &values,
            &self.options(past, past + new)?,
        )?;
        let kept = call.given(3).map_or(0, |it| it.shape()[2]);
        let room = self.longest.max(kept) - (past + new);
        let [keys, values] =
            [keys, values].map(|it| it.pad([0, 0, 0, room], PadMode::Constant(0.0)));
        Ok([mixed, keys?, values?])
    }

    fn options(&self, past: usize, keys: usize) -> Result<AttentionOptions> {
        let call = self.call;
        let window = usize::try_from(call.int("local_window_size", -1)).ok();
        let cap = Some(call.float("softcap", 0.0) as f32).filter(|&it| it > 0.0);
        let options =
            scaled(call, AttentionOptions::causal_from(past)).window(window).soft_cap(cap);
        let sinks = match call.optional(11)? {
            None if call.int("smooth_softmax", 0) == 1 => {
                Some(Tensor::zeros(call.int("num_heads", 0), DType::F32, call.device)?)
            }
            given => given,
        };
        let mut added =
            call.optional(10)?.map(|it| self.part(&it)?.narrow(-1, 0, keys)).transpose()?;
        if self.total < keys {
            let hiding = Tensor::arange(keys, call.device)?
                .lt(self.total as i64)?
                .where_cond(0.0, f64::NEG_INFINITY)?;
            added = Some(plus(hiding, added)?);
        }
        Ok(added
            .iter()
            .fold(sinks.iter().fold(options, AttentionOptions::sinks), AttentionOptions::mask))
    }
}
