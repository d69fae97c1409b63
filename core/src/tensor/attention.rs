//! Attention, and rotary position embedding.

use super::{Tensor, dims::broadcast_shapes};
use crate::{
    DType, Result,
    error::require,
    graph::{Dims, Op},
};

/// The kernels keep a head in registers, or across one workgroup.
const MAX_FUSED_HEAD_SIZE: usize = 256;

/// The settings of [`Tensor::scaled_dot_product_attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    scale: Option<f32>,
    position: Option<usize>,
    window: Option<usize>,
}

impl AttentionOptions {
    /// Query `t` sees the keys up to `t`, as with PyTorch's `is_causal`.
    pub fn causal() -> Self {
        Self::causal_from(0)
    }

    /// Query `t` sees the keys up to `position + t`, as when decoding with a cache. `position` is
    /// a run-time value, so a new one compiles nothing.
    pub fn causal_from(position: usize) -> Self {
        Self { position: Some(position), ..Self::default() }
    }

    /// Limits a causal query to the last `window` of its keys.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// What scores are multiplied by, in place of `1 / sqrt(head size)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

/// Query `t` sees the last `window` keys up to key `position + t`, or up to the last key.
#[derive(Clone, Copy)]
struct Sight {
    position: usize,
    window: usize,
}

impl Tensor {
    /// `softmax(self * keyᵀ * scale) * value`, with no buffer for the scores.
    ///
    /// All three are [batch.., heads, length, head size]. Keys and values may have fewer heads,
    /// and then neighbouring query heads share one.
    pub fn scaled_dot_product_attention(
        &self,
        key: &Self,
        value: &Self,
        options: &AttentionOptions,
    ) -> Result<Self> {
        const OP: &str = "scaled_dot_product_attention";
        let mismatch = || {
            format!(
                "query {:?}, key {:?} and value {:?} must be [.., H, T, D], [.., G, S, D] and [.., G, S, E], \
                 where G divides H",
                self.shape(),
                key.shape(),
                value.shape()
            )
        };
        let operands = [self, key, value];
        operands.iter().try_for_each(|it| it.require_float(OP))?;
        require!(operands.iter().all(|it| it.ndim() >= 2), OP, "{}", mismatch());
        let batch_of = |it: &Self| Dims::from_slice(&it.shape()[..it.ndim().saturating_sub(3)]);
        let batch = operands
            .iter()
            .try_fold(Dims::new(), |batch, it| broadcast_shapes(OP, &batch, &batch_of(it)))?;
        let [query, key, value] = operands.map(|it| it.with_one_batch_dim(&batch));
        let (query, key, value) = (query?, key?, value?);

        let ([_, heads, tokens, size], [_, key_heads, keys, key_size]) =
            (query.dims4(), key.dims4());
        let is_grouped = heads.is_multiple_of(key_heads);
        require!(
            size == key_size && is_grouped && key.shape()[..3] == value.shape()[..3],
            OP,
            "{}",
            mismatch()
        );
        let sight = Sight {
            position: options.position.unwrap_or(keys).min(keys),
            window: options.window.unwrap_or(keys).min(keys),
        };
        require!(
            options.window.is_none_or(|window| window > 0 && sight.position + tokens <= keys),
            OP,
            "a window must be positive, and needs causal queries whose positions are among the {keys} keys"
        );
        let scale = options.scale.unwrap_or(1.0 / (size as f32).sqrt());

        let has_kernel = self.device.target().fusion
            && key.numel() > 0
            && key.dtype() == value.dtype()
            && (size.is_multiple_of(4) && size <= MAX_FUSED_HEAD_SIZE && size == value.shape()[3]);
        let result = match has_kernel {
            true => query.attend_fused(&key, &value, scale, sight)?,
            false => query.attend_by_definition(&key, &value, scale, sight)?,
        };
        let shape = [&batch[..], &result.shape()[1..]].concat();
        let ndim = operands.iter().map(|it| it.ndim()).max().unwrap_or_default();
        result.reshaped(&shape[shape.len() - ndim..])
    }

    fn dims4(&self) -> [usize; 4] {
        self.shape().try_into().expect("it has four dimensions")
    }

    fn with_one_batch_dim(&self, batch: &[usize]) -> Result<Self> {
        let last = [&[1], self.shape()].concat();
        let last = &last[last.len() - 3..];
        self.expand([batch, last].concat())?.reshaped(&[&[batch.iter().product()], last].concat())
    }

    fn attend_fused(&self, key: &Self, value: &Self, scale: f32, sight: Sight) -> Result<Self> {
        // The kernel orders tokens before heads, as the projections around it do.
        const SWAP: [usize; 4] = [0, 2, 1, 3];
        let as_quads = |heads: &Self| {
            let (heads, layout) = (heads.permuted(&SWAP), &heads.view.layout);
            let is_aligned =
                layout.offset.is_multiple_of(4) && layout.strides[..3].iter().all(|it| it % 4 == 0);
            if is_aligned && layout.strides[3] == 1 { Ok(heads) } else { heads.copy() }
        };
        let query = self.permuted(&SWAP);
        let operands = [&query, &as_quads(key)?, &as_quads(value)?];
        let arguments = [scale.to_bits(), sight.position as u32, sight.window as u32];
        let result = Self::compute(
            "attention",
            Op::Attention,
            &operands,
            &arguments,
            query.shape(),
            self.dtype(),
        )?;
        Ok(result.permuted(&SWAP))
    }

    fn attend_by_definition(
        &self,
        key: &Self,
        value: &Self,
        scale: f32,
        sight: Sight,
    ) -> Result<Self> {
        let ([_, heads, ..], [_, key_heads, keys, _]) = (self.dims4(), key.dims4());
        let query =
            self.to_dtype(DType::F32)?.unflatten(1, [key_heads, heads / key_heads.max(1)])?;
        let scores = query.matmul(&key.unsqueeze(2)?.transpose(-2, -1)?)?.mul(scale)?;
        let [token, key] = [3, 4].map(|axis| Self::positions(scores.shape(), axis, &self.device));
        let last_seen = token?.add(sight.position as i64)?.minimum(keys as i64 - 1)?;
        let age = last_seen.sub(key?)?;
        let is_seen = age.ge(0)?.logical_and(&age.lt(sight.window as i64)?)?;
        let weights = is_seen.where_cond(scores, f32::NEG_INFINITY)?.softmax(-1)?;
        weights.matmul(&value.unsqueeze(2)?)?.flatten(1, 2)?.to_dtype(self.dtype())
    }

    /// Rotary position embedding: turns each pair `(x[i], x[i + n])` of a last dimension of size
    /// `2n` by an angle. `cos` and `sin` end in `n`, and broadcast over the other dimensions.
    ///
    /// Compute the tables on the host, since a GPU's sine is accurate only for small angles.
    pub fn rope(&self, cos: &Self, sin: &Self) -> Result<Self> {
        require!(
            cos.shape() == sin.shape()
                && self.ndim() > 0
                && cos.shape().last().map(|half| 2 * half).as_ref() == self.shape().last(),
            "rope",
            "cos {:?} and sin {:?} must both end in half the last size of {:?}",
            cos.shape(),
            sin.shape(),
            self.shape()
        );
        let halves = self.unflatten(-1, [2, cos.size(-1)?])?;
        let is_second = Self::positions(halves.shape(), self.ndim() - 1, &self.device)?.eq(1)?;
        let crossed = halves.flip(-2)?.mul(sin.unsqueeze(-2)?)?;
        let turned =
            halves.mul(cos.unsqueeze(-2)?)?.add(is_second.where_cond(&crossed, crossed.neg()?)?)?;
        turned.flatten(-2, -1)
    }
}
