//! Attention in simpler ops, for what the kernels do not take. It goes a block of queries at a time,
//! forwards and backwards, so its memory is linear in the length.

use super::{
    AttentionOptions, Tensor,
    attention::Sight,
    blocks::{block_sizes, in_blocks},
};
use crate::{
    DType, Result,
    ir::graph::{DROPOUT_FACTORS, Extras},
};

/// Fewer would make thin matrix products.
const BLOCK_QUERIES: usize = 256;
/// A block has as many heads and examples as keep it within so many scores.
const BLOCK_SCORES: usize = 1 << 22;

#[derive(Clone, Copy)]
pub(super) struct Definition {
    pub scale: f64,
    pub sight: Sight,
    pub dropout: f64,
    pub soft_cap: Option<f32>,
    pub extras: Extras<()>,
}

impl Definition {
    pub fn new(
        query: &Tensor,
        options: &AttentionOptions,
        head_size: usize,
        sight: Sight,
        extras: &Extras<Tensor>,
    ) -> Self {
        let scale = options.scale.map_or(1.0 / (head_size as f64).sqrt(), |it| query.setting(it));
        Self {
            scale,
            sight,
            dropout: options.dropout,
            soft_cap: options.soft_cap,
            extras: extras.kinds(),
        }
    }

    /// What the weights that dropout keeps are multiplied by.
    pub fn gain(self) -> f64 {
        if self.dropout < 1.0 { 1.0 / (1.0 - self.dropout) } else { 0.0 }
    }

    /// The arguments that a kernel reads as its [`Adjustments`](crate::ir::graph::Adjustments).
    pub fn adjustments(self) -> [u32; 3] {
        let threshold = (self.dropout * f64::from(1 << 24)) as u32;
        [self.soft_cap.unwrap_or_default().to_bits(), threshold, (self.gain() as f32).to_bits()]
    }

    /// The operands are the queries, keys and values as [batch, heads, length, size], and then the
    /// extras, which broadcast to [batch, heads, tokens, any].
    pub fn attend(self, operands: &[Tensor]) -> Result<Tensor> {
        let (query, value) = (&operands[0], &operands[2]);
        let ([batch, heads, tokens, _], [_, key_heads, keys, size]) =
            (query.dims4(), value.dims4());
        let groups = [batch, key_heads, heads / key_heads.max(1)];
        let block_tokens = tokens.clamp(1, BLOCK_QUERIES);
        let mut block = block_sizes(&groups, block_tokens.saturating_mul(keys), BLOCK_SCORES);
        let is_whole = block[..] == groups && block_tokens == tokens;
        if is_whole || query.numel() == 0 || value.numel() == 0 {
            return self.attend_at_once(operands)?.to_dtype(query.dtype().computed());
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
            Tensor::recomputed(operands, move |it| own.attend_block(it))
        })?;
        result.reshaped(&[batch, heads, tokens, size])?.to_dtype(query.dtype().computed())
    }

    fn attend_block(self, aligned: &[Tensor]) -> Result<Tensor> {
        let (shape, keys) = (aligned[0].shape(), aligned[1].shape()[4]);
        // A causal block leaves out the keys that come after it.
        let seen = (self.sight.position + shape[3]).min(keys);
        let plain = |(at, it): (usize, &Tensor)| {
            let sizes = it.shape();
            let it =
                it.reshaped(&[sizes[0], sizes[1] * sizes[2], sizes[3] * sizes[4], sizes[5]])?;
            let axis = if at == 3 { 3 } else { 2 };
            let has_later_keys = (1..3 + usize::from(self.extras.mask.is_some())).contains(&at)
                && it.shape()[axis] > seen;
            Ok(if has_later_keys { it.sliced(axis, 0, seen, 1) } else { it })
        };
        let operands = aligned.iter().enumerate().map(plain).collect::<Result<Vec<_>>>()?;
        let result = self.attend_at_once(&operands)?;
        result.reshaped(&[&shape[..4], &result.shape()[3..]].concat())
    }

    fn attend_at_once(self, operands: &[Tensor]) -> Result<Tensor> {
        let [query, key, value] = [0, 1, 2].map(|at| &operands[at]);
        let Extras { mask, seeds, sinks, .. } = self.extras.filled(&operands[3..]);
        let ([batch, heads, tokens, size], [_, key_heads, keys, _]) = (query.dims4(), key.dims4());
        let Sight { position, window } = self.sight;
        // The queries that share a key head are rows of one product.
        let rows = heads / key_heads.max(1) * tokens;
        let query = query.widened()?.reshaped(&[batch, key_heads, rows, size])?;
        let mut scores = query
            .matmul(&key.transpose(-2, -1)?)?
            .mul(self.scale)?
            .reshaped(&[batch, heads, tokens, keys])?;
        if let Some(cap) = self.soft_cap {
            let cap = scores.setting(cap);
            scores = scores.div(cap)?.tanh()?.mul(cap)?;
        }
        if position + 1 < keys || window < keys {
            let [token, key] =
                [2, 3].map(|axis| Tensor::positions(scores.shape(), axis, query.device()));
            let age = token?.add(position as i64)?.minimum(keys as i64 - 1)?.sub(key?)?;
            let is_seen = age.ge(0)?.logical_and(&age.lt(window as i64)?)?;
            scores = is_seen.where_cond(scores, f32::NEG_INFINITY)?;
        }
        let mut is_blind = None;
        if let Some(mask) = mask.filter(|_| keys > 0) {
            scores = match mask.dtype() {
                DType::Bool => mask.where_cond(scores, f32::NEG_INFINITY)?,
                _ => scores.add(mask)?,
            };
            let highest = scores.detach().amax(-1, true)?;
            let is_blind = is_blind.insert(highest.isinf()?.logical_and(&highest.lt(0)?)?);
            scores = is_blind.where_cond(0, scores)?;
        }
        let mut weights = scores.softmax(-1)?;
        if let Some(sinks) = sinks {
            weights = weights.mul(scores.logsumexp(-1, true)?.sub(sinks)?.sigmoid()?)?;
        }
        if let Some(is_blind) = is_blind {
            weights = is_blind.where_cond(0, weights)?;
        }
        if let Some(seeds) = seeds {
            let is_dropped = draws(seeds, weights.shape())?.lt(self.adjustments()[1])?;
            weights = is_dropped.where_cond(0, weights.mul(self.gain())?)?;
        }
        let weights = weights.reshaped(&[batch, key_heads, rows, keys])?;
        weights.matmul(value)?.reshaped(&[batch, heads, tokens, value.shape()[3]])
    }
}

/// 24 bits for each score, as the kernels draw them.
fn draws(seeds: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let mut bits = Tensor::positions(shape, 3, seeds.device())?.to_dtype(DType::U32)?;
    for (round, shift) in [16, 15].into_iter().enumerate() {
        bits = bits.add(seeds.sliced(3, round, 1, 1))?.mul(DROPOUT_FACTORS[round])?;
        bits = bits.bitwise_xor(bits.bitwise_right_shift(shift)?)?;
    }
    bits.mul(DROPOUT_FACTORS[2])?.bitwise_right_shift(8)
}
