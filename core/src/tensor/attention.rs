//! Attention, and rotary position embedding.

use super::{
    Tensor, attention_blocks::Definition, attention_gradient, dims::broadcast_shapes, scope,
};
use crate::{
    DType, Result,
    base::require,
    ir::graph::{Dims, Op},
};

/// The kernels keep a head in registers, or across one workgroup.
const MAX_FUSED_HEAD_SIZE: usize = 256;

/// The settings of [`Tensor::scaled_dot_product_attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    scale: Option<f32>,
    position: Option<usize>,
    /// It takes the place of `position`.
    held_position: Option<Tensor>,
    window: Option<usize>,
    mask: Option<Tensor>,
    dropout: f64,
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

    /// Like [`causal_from`](Self::causal_from), for a position that a 0-d tensor of integers holds.
    /// The queries must lie among the keys. If the position is a scalar of a
    /// [compiled](crate::Compiled::call_with) function this is just as fast. Otherwise it is a mask.
    pub fn causal_at(position: &Tensor) -> Self {
        Self { held_position: Some(position.clone()), ..Self::causal() }
    }

    /// Limits a causal query to the last `window` of its keys.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// A bool mask is true where a query may see a key, and a float one is added to the scores. It
    /// broadcasts to [batch.., heads, queries, keys]. A query that sees no key gives zeros.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// The probability with which each attention weight is dropped.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// What scores are multiplied by, in place of `1 / sqrt(head size)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

/// Query `t` sees the last `window` keys up to key `position + t`, or up to the last key.
#[derive(Clone, Copy)]
pub(super) struct Sight {
    pub position: usize,
    pub window: usize,
}

impl Sight {
    /// One that hides nothing, and a mask that hides what this does from a position that a tensor holds.
    fn as_mask(
        self,
        position: &Tensor,
        [tokens, keys]: [usize; 2],
        mask: Option<Tensor>,
    ) -> Result<(Self, Option<Tensor>)> {
        let [token, key] =
            [2, 3].map(|axis| Tensor::positions(&[1, 1, tokens, keys], axis, position.device()));
        let age = token?.add(position)?.sub(key?)?;
        let is_seen = age.ge(0)?.logical_and(&age.lt(self.window as i64)?)?;
        let mask = match mask {
            None => is_seen,
            Some(mask) if mask.dtype() == DType::Bool => mask.logical_and(&is_seen)?,
            Some(mask) => is_seen.where_cond(mask, f32::NEG_INFINITY)?,
        };
        Ok((Self { position: keys, window: keys }, Some(mask)))
    }
}

impl Tensor {
    /// `softmax(self * keyᵀ * scale) * value`. Its memory is linear in the length, and so is its
    /// gradient's.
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
        // A single head broadcasts, like any dimension of size 1.
        let spread = |it: Self, heads: usize| {
            if it.shape()[1] == 1 { it.broadcast(&it.shape_with(1, heads)) } else { it }
        };
        let most = key.shape()[1].max(value.shape()[1]);
        let (query, key, value) = (spread(query, most), spread(key, most), spread(value, most));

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
        let position = options.held_position.as_ref().map(|position| {
            require!(tokens <= keys, OP, "{tokens} queries cannot lie among {keys} keys");
            position.valid_position(OP, keys - tokens)
        });
        let position = position.transpose()?;
        let has_gradient = operands.iter().any(|it| it.requires_grad());
        let scalar = position.as_ref().and_then(scope::scalar_number).filter(|_| !has_gradient);

        let mask = options.mask.as_ref().map(|mask| {
            let scores = [&batch[..], &[heads, tokens, keys]].concat();
            let mut pairs = mask.shape().iter().rev().zip(scores.iter().rev());
            let fits =
                mask.ndim() <= scores.len() && pairs.all(|(own, size)| [1, *size].contains(own));
            require!(
                fits && !mask.dtype().is_integer(),
                OP,
                "the mask {mask:?} must be bool or float, and broadcast to {scores:?}"
            );
            // It stays as small as it is, and so does its gradient.
            let mask = mask.with_ndim(scores.len())?;
            let own_batch = &mask.shape()[..batch.len()];
            mask.with_one_batch_dim(if own_batch.iter().all(|&it| it == 1) {
                own_batch
            } else {
                &batch
            })
        });
        let mask = mask.transpose()?;

        // The kernel takes all the keys of a head at once, and the definition can be split further.
        let target = self.0.device.target();
        let has_kernel = target.fusion
            && DType::F32.bytes(keys * size) <= target.max_whole_bytes
            && (mask.is_none() && options.dropout == 0.0)
            && (key.numel() > 0 && position.is_some() == scalar.is_some())
            && (key.dtype() == value.dtype() && key.dtype().blocks().is_none())
            && (size.is_multiple_of(4) && size <= MAX_FUSED_HEAD_SIZE && size == value.shape()[3]);
        let result = match has_kernel {
            true => {
                let fused = query.attend_fused(&key, &value, scale, sight)?;
                scalar.into_iter().for_each(|scalar| scope::link(&fused, 1, scalar, 1));
                let (saved, result) = ([query, key, value], fused.clone());
                fused.record_jointly(&saved.clone().each_ref(), move |pull| {
                    attention_gradient::gradients(pull, &saved, &result, (scale, sight))
                })
            }
            false => {
                let (sight, mask) = match position {
                    Some(position) => sight.as_mask(&position, [tokens, keys], mask)?,
                    None => (sight, mask),
                };
                let operands: Vec<_> = [query, key, value].into_iter().chain(mask).collect();
                Definition { scale, sight, dropout: options.dropout }.attend(&operands)?
            }
        };
        let shape = [&batch[..], &result.shape()[1..]].concat();
        let ndim = operands.iter().map(|it| it.ndim()).max().unwrap_or_default();
        result.reshaped(&shape[shape.len() - ndim..])
    }

    pub(super) fn dims4(&self) -> [usize; 4] {
        self.shape().try_into().expect("it has four dimensions")
    }

    fn with_one_batch_dim(&self, batch: &[usize]) -> Result<Self> {
        if self.ndim() == 4 && self.shape()[..1] == *batch {
            return Ok(self.clone());
        }
        let last = [&[1], self.shape()].concat();
        let last = &last[last.len() - 3..];
        self.expand([batch, last].concat())?.reshaped(&[&[batch.iter().product()], last].concat())
    }

    fn attend_fused(&self, key: &Self, value: &Self, scale: f32, sight: Sight) -> Result<Self> {
        // The kernel orders tokens before heads, as the projections around it do.
        const SWAP: [usize; 4] = [0, 2, 1, 3];
        let as_quads = |heads: &Self| {
            let (heads, layout) = (heads.permuted(&SWAP), &heads.0.view.layout);
            let is_aligned =
                layout.offset.is_multiple_of(4) && layout.strides[..3].iter().all(|it| it % 4 == 0);
            if is_aligned && layout.strides[3] == 1 { Ok(heads) } else { heads.copy() }
        };
        let query = self.permuted(&SWAP);
        let operands = [&query, &as_quads(key)?, &as_quads(value)?];
        let arguments = [scale.to_bits(), sight.position as u32, sight.window as u32];
        let precision = self.device().matmul_precision().of([self.dtype(), key.dtype()]);
        let result = Self::compute(
            "attention",
            Op::Attention { skipped: 0, precision },
            &operands,
            &arguments,
            query.shape(),
            self.dtype(),
        )?;
        Ok(result.permuted(&SWAP))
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
        // It has the whole shape, and so is computed within the one kernel.
        let is_second = Self::positions(halves.shape(), self.ndim() - 1, &self.0.device)?.eq(1)?;
        let crossed = halves.flip(-2)?.mul(sin.unsqueeze(-2)?)?;
        let turned =
            halves.mul(cos.unsqueeze(-2)?)?.add(is_second.where_cond(&crossed, crossed.neg()?)?)?;
        turned.flatten(-2, -1)
    }
}
