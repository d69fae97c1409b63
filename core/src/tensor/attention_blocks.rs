//! Attention in simpler ops, for what the kernels do not take. It goes a block of queries at a time,
//! forwards and backwards, so its memory is linear in the length.

use super::{
    Tensor,
    attention::Sight,
    blocks::{block_sizes, in_blocks},
    random::Dropping,
};
use crate::{DType, Result};

/// Fewer would make thin matrix products.
const BLOCK_QUERIES: usize = 256;
/// A block has as many heads and examples as keep it within so many scores.
const BLOCK_SCORES: usize = 1 << 22;

#[derive(Clone, Copy)]
pub(super) struct Definition {
    pub scale: f32,
    pub sight: Sight,
    pub dropout: f64,
}

impl Definition {
    /// The operands are the queries, keys and values as [batch, heads, length, size], and then any
    /// mask, which broadcasts to [batch, heads, tokens, keys].
    pub fn attend(self, operands: &[Tensor]) -> Result<Tensor> {
        let (query, value) = (&operands[0], &operands[2]);
        let ([batch, heads, tokens, _], [_, key_heads, keys, size]) =
            (query.dims4(), value.dims4());
        let groups = [batch, key_heads, heads / key_heads.max(1)];
        let block_tokens = tokens.clamp(1, BLOCK_QUERIES);
        let mut block = block_sizes(&groups, block_tokens.saturating_mul(keys), BLOCK_SCORES);
        let is_whole = block[..] == groups && block_tokens == tokens;
        if is_whole || query.numel() == 0 || value.numel() == 0 {
            let dropping = Dropping::draw(self.dropout, query.device())?;
            return self.attend_at_once(operands, &dropping)?.to_dtype(query.dtype().computed());
        }
        block.push(block_tokens);

        // As [batch, key heads, heads for each, tokens, the rest..], they broadcast.
        let aligned = |(at, it): (usize, &Tensor)| {
            let [batch, heads, rows, columns] = it.dims4();
            // The blocks' gradients add up in f32.
            let it = if it.requires_grad() { it.widened()? } else { it.clone() };
            it.reshaped(&match at {
                1 | 2 => [batch, heads, 1, 1, rows, columns],
                _ if heads == 1 => [batch, 1, 1, rows, 1, columns],
                _ => [batch, key_heads, groups[2], rows, 1, columns],
            })
        };
        let aligned = operands.iter().enumerate().map(aligned).collect::<Result<Vec<_>>>()?;
        let result = in_blocks(&aligned, &block, &|operands, corner| {
            let position = (self.sight.position + corner[3]).min(keys);
            let own = Self { sight: Sight { position, ..self.sight }, ..self };
            let dropping = Dropping::draw(self.dropout, query.device())?;
            Tensor::recomputed(operands, move |it| own.attend_block(it, &dropping))
        })?;
        result.reshaped(&[batch, heads, tokens, size])?.to_dtype(query.dtype().computed())
    }

    fn attend_block(self, aligned: &[Tensor], dropping: &Dropping) -> Result<Tensor> {
        let (shape, keys) = (aligned[0].shape(), aligned[1].shape()[4]);
        // A causal block leaves out the keys that come after it.
        let seen = (self.sight.position + shape[3]).min(keys);
        let plain = |(at, it): (usize, &Tensor)| {
            let sizes = it.shape();
            let it =
                it.reshaped(&[sizes[0], sizes[1] * sizes[2], sizes[3] * sizes[4], sizes[5]])?;
            let axis = if at == 3 { 3 } else { 2 };
            let has_later_keys = at > 0 && it.shape()[axis] > seen;
            Ok(if has_later_keys { it.sliced(axis, 0, seen, 1) } else { it })
        };
        let operands = aligned.iter().enumerate().map(plain).collect::<Result<Vec<_>>>()?;
        let result = self.attend_at_once(&operands, dropping)?;
        result.reshaped(&[&shape[..4], &result.shape()[3..]].concat())
    }

    fn attend_at_once(self, operands: &[Tensor], dropping: &Dropping) -> Result<Tensor> {
        let ([query, key, value], mask) = ([0, 1, 2].map(|at| &operands[at]), operands.get(3));
        let ([batch, heads, tokens, size], [_, key_heads, keys, _]) = (query.dims4(), key.dims4());
        let Sight { position, window } = self.sight;
        // The queries that share a key head are rows of one product.
        let rows = heads / key_heads.max(1) * tokens;
        let query = query.to_dtype(DType::F32)?.reshaped(&[batch, key_heads, rows, size])?;
        let mut scores = query
            .matmul(&key.transpose(-2, -1)?)?
            .mul(self.scale)?
            .reshaped(&[batch, heads, tokens, keys])?;
        if position + 1 < keys || window < keys {
            let [token, key] =
                [2, 3].map(|axis| Tensor::positions(scores.shape(), axis, query.device()));
            let age = token?.add(position as i64)?.minimum(keys as i64 - 1)?.sub(key?)?;
            let is_seen = age.ge(0)?.logical_and(&age.lt(window as i64)?)?;
            scores = is_seen.where_cond(scores, f32::NEG_INFINITY)?;
        }
        let weights = match mask.filter(|_| keys > 0) {
            None => scores.softmax(-1)?,
            Some(mask) => {
                let scores = if mask.dtype() == DType::Bool {
                    mask.where_cond(scores, f32::NEG_INFINITY)?
                } else {
                    scores.add(mask)?
                };
                let highest = scores.detach().amax(-1, true)?;
                let is_blind = highest.isinf()?.logical_and(&highest.lt(0)?)?;
                is_blind.where_cond(0, is_blind.where_cond(0, scores)?.softmax(-1)?)?
            }
        };
        let weights = dropping.apply(&weights)?.reshaped(&[batch, key_heads, rows, keys])?;
        weights.matmul(value)?.reshaped(&[batch, heads, tokens, value.shape()[3]])
    }
}
