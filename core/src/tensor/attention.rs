//! Attention: its checks, and the choice between its kernel and its definition.

use super::{
    AttentionOptions, Tensor, attention_blocks::Definition, attention_gradient,
    autocast::of_product, dims::broadcast_shapes, random::check_dropout, scope,
};
use crate::{
    DType, Result,
    base::{IS_NATIVE, require},
    ir::graph::{AttentionForm, Dims, Extras, Op},
};

const OP: &str = "scaled_dot_product_attention";
/// The kernels keep a head in registers, or across one workgroup.
const MAX_FUSED_HEAD_SIZE: usize = 256;

/// Query `t` sees the last `window` keys up to key `position + t`, or up to the last key.
#[derive(Clone, Copy)]
pub(super) struct Sight {
    pub position: usize,
    pub window: usize,
}

impl Sight {
    /// One that hides nothing, and a mask that hides what this does from a position that a tensor holds.
    pub fn as_mask(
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

#[coracle_derive::ops]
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
        let [query, key, value] = operands.map(|it| it.as_heads()?.with_one_batch_dim(&batch));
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
        let position = options.held_position.as_ref().map(|position| {
            require!(tokens <= keys, OP, "{tokens} queries cannot lie among {keys} keys");
            position.valid_position(OP, keys - tokens)
        });
        let position = position.transpose()?;
        let others = options.mask.iter().chain(&options.sinks);
        let has_gradient = operands.into_iter().chain(others).any(Self::requires_grad);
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
        let (mut sight, mut mask) = (sight, mask.transpose()?);
        let has_kernel = query.has_attention_kernel(&key, &value, options);
        if let Some(position) = position.filter(|_| scalar.is_none() || !has_kernel) {
            (sight, mask) = sight.as_mask(&position, [tokens, keys], mask)?;
        }
        let extras = Extras { mask, ..query.attention_extras(options)? };
        let definition = Definition::new(self, options, size, sight, &extras);
        let all: Vec<_> = [query, key, value].into_iter().chain(extras.iter().cloned()).collect();
        let result = match has_kernel && (IS_NATIVE || extras.mask.is_none()) {
            true => {
                let fused = Self::attend_fused(&all, definition, 0)?;
                scalar.into_iter().for_each(|scalar| scope::link(&fused, 1, scalar, 1));
                let (saved, result) = (all.clone(), fused.clone());
                fused.record_jointly(&all.iter().collect::<Vec<_>>(), move |pull| {
                    attention_gradient::gradients(pull, &saved, &result, definition)
                })
            }
            false => definition.attend(&all)?,
        };
        let shape = [&batch[..], &result.shape()[1..]].concat();
        let ndim = operands.iter().map(|it| it.ndim()).max().unwrap_or_default();
        result.reshaped(&shape[shape.len() - ndim..])
    }

    /// As a factor, with its heads still where the kernel wants them.
    fn as_heads(&self) -> Result<Self> {
        match self.ndim() == 4 && self.dtype() == DType::F32 && of_product(DType::F32) != DType::F32
        {
            true => self.transpose(1, 2)?.as_factor()?.transpose(1, 2),
            false => self.as_factor(),
        }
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

    /// All are [batch, heads, length, head size].
    pub(super) fn has_attention_kernel(
        &self,
        key: &Self,
        value: &Self,
        options: &AttentionOptions,
    ) -> bool {
        let ([.., keys, size], target) = (key.dims4(), self.0.device.target());
        let is_plain = (options.mask.is_none() && options.sinks.is_none())
            && (options.dropout == 0.0 && options.soft_cap.is_none());
        // The kernel takes all the keys of a head at once, and the definition can be split further.
        (target.fusion && DType::F32.bytes(keys * size) <= target.max_whole_bytes)
            && (key.numel() > 0 && (IS_NATIVE || is_plain))
            && (key.dtype() == value.dtype() && key.dtype().blocks().is_none())
            && (self.dtype() != DType::F64 && key.dtype() != DType::F64)
            && (size.is_multiple_of(4) && size <= MAX_FUSED_HEAD_SIZE && size == value.shape()[3])
    }

    /// The seeds and the sinks for these queries.
    pub(super) fn attention_extras(&self, options: &AttentionOptions) -> Result<Extras<Self>> {
        let ([batch, heads, tokens, _], mut extras) = (self.dims4(), Extras::NONE);
        require!(
            options.soft_cap.is_none_or(|it| it > 0.0 && it.is_finite()),
            OP,
            "a soft cap must be positive and finite"
        );
        check_dropout(options.dropout)?;
        if options.dropout > 0.0 {
            extras.seeds =
                Some(Self::random_bits("dropout", &[batch, heads, tokens, 2], self.device())?);
        }
        if let Some(sinks) = &options.sinks {
            let fits = sinks.shape() == [heads] && sinks.dtype().is_float();
            require!(fits, OP, "the sinks {sinks:?} must be a float for each of the {heads} heads");
            extras.sinks = Some(sinks.widened()?.reshaped(&[1, heads, 1, 1])?);
        }
        Ok(extras)
    }

    /// The operands are as the definition takes them.
    pub(super) fn attend_fused(
        operands: &[Self],
        definition: Definition,
        page_len: usize,
    ) -> Result<Self> {
        // The kernel orders tokens before heads, as the projections around it do.
        const SWAP: [usize; 4] = [0, 2, 1, 3];
        let (query, keys) = (&operands[0], operands[1].shape()[2]);
        let mut swapped = Vec::new();
        for (position, operand) in operands.iter().enumerate() {
            let layout = &operand.0.view.layout;
            let is_in_quads = (layout.offset.is_multiple_of(4) && layout.strides[3] == 1)
                && layout.strides[..3].iter().all(|it| it % 4 == 0);
            swapped.push(match position {
                1 | 2 if is_in_quads => operand.permuted(&SWAP),
                1 | 2 => operand.permuted(&SWAP).copy()?,
                _ => {
                    let is_mask = position == 3 && definition.extras.mask.is_some();
                    let shape =
                        query.shape_with(3, if is_mask { keys } else { operand.shape()[3] });
                    operand.with_layout(layout.broadcast(&shape).permute(&SWAP))
                }
            });
        }
        let Definition { scale, sight, extras, .. } = definition;
        let [cap, threshold, gain] = definition.adjustments();
        let form = AttentionForm {
            skipped: 0,
            precision: query.device().matmul_precision().of([query.dtype(), operands[1].dtype()]),
            extras,
            is_capped: definition.soft_cap.is_some(),
            page_len,
        };
        let result = Self::compute(
            "attention",
            Op::Attention(Box::new(form)),
            &swapped.iter().collect::<Vec<_>>(),
            &[
                (scale as f32).to_bits(),
                sight.position as u32,
                sight.window as u32,
                cap,
                threshold,
                gain,
            ],
            swapped[0].shape(),
            query.dtype(),
        )?;
        Ok(result.permuted(&SWAP))
    }
}
