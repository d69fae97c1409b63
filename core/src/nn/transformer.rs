//! The layers of the original transformer. Their inputs are [batch, length, width], as with PyTorch's `batch_first=True`.

use super::{Activation, Dropout, Layer, LayerNorm, Linear, Module, MultiheadAttention};
use crate::{AttentionOptions, Device, Result, Tensor};

/// The settings of a transformer's layer. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TransformerOptions {
    dim_feedforward: usize,
    dropout: f64,
    activation: Activation,
    layer_norm_eps: f32,
    norm_first: bool,
}

impl Default for TransformerOptions {
    fn default() -> Self {
        Self {
            dim_feedforward: 2048,
            dropout: 0.1,
            activation: Activation::Relu,
            layer_norm_eps: 1e-5,
            norm_first: false,
        }
    }
}

impl TransformerOptions {
    /// The width of the feed-forward part, in place of 2,048.
    pub fn dim_feedforward(self, dim_feedforward: usize) -> Self {
        Self { dim_feedforward, ..self }
    }

    /// The probability of each dropout, in place of 0.1.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// In place of ReLU.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// In place of 1e-5.
    pub fn layer_norm_eps(self, layer_norm_eps: f32) -> Self {
        Self { layer_norm_eps, ..self }
    }

    /// Each part normalises its input, and not its sum with that.
    pub fn norm_first(self, norm_first: bool) -> Self {
        Self { norm_first, ..self }
    }

    fn attention(&self, width: usize, heads: usize, device: &Device) -> Result<MultiheadAttention> {
        Ok(MultiheadAttention::new(width, heads, device)?.dropout(self.dropout))
    }

    fn norm(&self, width: usize, device: &Device) -> Result<LayerNorm> {
        Ok(LayerNorm::new(width, device)?.eps(self.layer_norm_eps))
    }
}

/// What both kinds of layer have besides their attention and norms.
#[derive(Debug, Module)]
struct Trunk {
    linear1: Linear,
    linear2: Linear,
    dropout: Dropout,
    #[module(skip)]
    options: TransformerOptions,
}

impl Trunk {
    fn new(width: usize, options: &TransformerOptions, device: &Device) -> Result<Self> {
        Ok(Self {
            linear1: Linear::new(width, options.dim_feedforward, device)?,
            linear2: Linear::new(options.dim_feedforward, width, device)?,
            dropout: Dropout::new(options.dropout),
            options: *options,
        })
    }

    fn residual(
        &self,
        x: &Tensor,
        norm: &LayerNorm,
        part: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        match self.options.norm_first {
            true => x.add(self.dropout.forward(&part(&norm.forward(x)?)?)?),
            false => norm.forward(&x.add(self.dropout.forward(&part(x)?)?)?),
        }
    }

    fn feed_forward(&self, x: &Tensor, norm: &LayerNorm) -> Result<Tensor> {
        self.residual(x, norm, |x| {
            let hidden = self.options.activation.forward(&self.linear1.forward(x)?)?;
            self.linear2.forward(&self.dropout.forward(&hidden)?)
        })
    }
}

/// PyTorch's `TransformerEncoderLayer`. As a [`Layer`] it has no mask.
#[derive(Debug, Module)]
pub struct TransformerEncoderLayer {
    self_attn: MultiheadAttention,
    #[module(name = "")]
    trunk: Trunk,
    norm1: LayerNorm,
    norm2: LayerNorm,
}

impl TransformerEncoderLayer {
    /// The heads must divide the width.
    pub fn new(
        width: usize,
        heads: usize,
        options: &TransformerOptions,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            self_attn: options.attention(width, heads, device)?,
            trunk: Trunk::new(width, options, device)?,
            norm1: options.norm(width, device)?,
            norm2: options.norm(width, device)?,
        })
    }

    /// `attention` may be causal, or have a mask as [`MultiheadAttention::attend`] takes it.
    #[coracle_derive::ops]
    pub fn encode(&self, x: &Tensor, attention: &AttentionOptions) -> Result<Tensor> {
        let x =
            self.trunk.residual(x, &self.norm1, |x| self.self_attn.attend(x, x, x, attention))?;
        self.trunk.feed_forward(&x, &self.norm2)
    }
}

#[coracle_derive::ops]
impl Layer for TransformerEncoderLayer {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.encode(x, &AttentionOptions::default())
    }
}

/// PyTorch's `TransformerDecoderLayer`.
#[derive(Debug, Module)]
pub struct TransformerDecoderLayer {
    self_attn: MultiheadAttention,
    multihead_attn: MultiheadAttention,
    #[module(name = "")]
    trunk: Trunk,
    norm1: LayerNorm,
    norm2: LayerNorm,
    norm3: LayerNorm,
}

impl TransformerDecoderLayer {
    /// The heads must divide the width.
    pub fn new(
        width: usize,
        heads: usize,
        options: &TransformerOptions,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            self_attn: options.attention(width, heads, device)?,
            multihead_attn: options.attention(width, heads, device)?,
            trunk: Trunk::new(width, options, device)?,
            norm1: options.norm(width, device)?,
            norm2: options.norm(width, device)?,
            norm3: options.norm(width, device)?,
        })
    }

    /// `x` attends to itself as `own` says, which is mostly [causal](AttentionOptions::causal), and then to the encoder's `memory`.
    #[coracle_derive::ops]
    pub fn decode(
        &self,
        x: &Tensor,
        memory: &Tensor,
        own: &AttentionOptions,
        to_memory: &AttentionOptions,
    ) -> Result<Tensor> {
        let x = self.trunk.residual(x, &self.norm1, |x| self.self_attn.attend(x, x, x, own))?;
        let x = self.trunk.residual(&x, &self.norm2, |x| {
            self.multihead_attn.attend(x, memory, memory, to_memory)
        })?;
        self.trunk.feed_forward(&x, &self.norm3)
    }
}
