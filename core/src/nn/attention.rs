//! Multi-head attention.

use super::{Dropout, Layer, Linear, Module, Parameter, init};
use crate::{AttentionOptions, DType, Device, Result, Tensor, base::require};

/// PyTorch's `MultiheadAttention` with `batch_first=True`. As a [`Layer`] it is self-attention with
/// no mask.
#[derive(Debug, Module)]
pub struct MultiheadAttention {
    /// Those of the queries, keys and values, one above the other.
    pub in_proj_weight: Parameter,
    /// Likewise.
    pub in_proj_bias: Option<Parameter>,
    /// Mixes the heads.
    pub out_proj: Linear,
    heads: usize,
    dropout: Dropout,
}

impl MultiheadAttention {
    /// With biases and no dropout.
    pub fn new(width: usize, heads: usize, device: &Device) -> Result<Self> {
        require!(
            heads > 0 && width.is_multiple_of(heads),
            "MultiheadAttention",
            "{heads} heads must divide the width {width}"
        );
        let zeros = |size| Parameter::new(Tensor::zeros(size, DType::F32, device)?).map(Some);
        Ok(Self {
            out_proj: Linear { bias: zeros(width)?, ..Linear::new(width, width, device)? },
            in_proj_weight: Parameter::new(init::xavier_uniform(
                &[3 * width, width],
                1.0,
                device,
            )?)?,
            in_proj_bias: zeros(3 * width)?,
            heads,
            dropout: Dropout::new(0.0),
        })
    }

    /// Drops attention weights with this probability in training.
    #[must_use]
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: Dropout::new(p), ..self }
    }

    /// PyTorch's `bias=False`.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// From queries [batch, T, width] and keys and values [batch, S, width] to [batch, T, width].
    ///
    /// A mask broadcasts to [batch, heads, T, S]. In a bool one true means *attend*, as in
    /// [`Tensor::scaled_dot_product_attention`]; PyTorch's module has it the other way round.
    #[coracle_derive::ops]
    pub fn attend(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let weights = self.in_proj_weight.tensor().chunk(3, 0)?;
        let biases =
            self.in_proj_bias.as_ref().map(|bias| bias.tensor().chunk(3, 0)).transpose()?;
        let heads = |x: &Tensor, part: usize| {
            let projected =
                x.linear(&weights[part], biases.as_ref().map(|biases| &biases[part]))?;
            projected
                .unflatten(-1, [self.heads, projected.size(-1)? / self.heads])?
                .transpose(-3, -2)
        };
        let p = self.dropout.probability();
        let options = if p == 0.0 { options.clone() } else { options.clone().dropout(p) };
        let mixed = heads(query, 0)?.scaled_dot_product_attention(
            &heads(key, 1)?,
            &heads(value, 2)?,
            &options,
        )?;
        self.out_proj.forward(&mixed.transpose(-3, -2)?.flatten(-2, -1)?)
    }
}

#[coracle_derive::ops]
impl Layer for MultiheadAttention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, x, x, &AttentionOptions::default())
    }
}
