//! Layers that the architectures share.

use serde::Deserialize;

use super::{adapter::LowRank, weights::Scope};
use crate::{Result, Tensor};

pub(super) struct Linear {
    /// [outputs, inputs]
    weight: Tensor,
    bias: Option<Tensor>,
    low_rank: Option<LowRank>,
}

impl Linear {
    pub fn load(scope: &Scope<'_>, inputs: usize, outputs: usize, has_bias: bool) -> Result<Self> {
        let weight = scope.get("weight", &[outputs, inputs])?;
        let bias = has_bias.then(|| scope.get("bias", &[outputs])).transpose()?;
        Ok(Self { weight, bias, low_rank: scope.low_rank(inputs, outputs)? })
    }

    /// GPT-2 stores its weights as [inputs, outputs].
    pub fn load_transposed(scope: &Scope<'_>, inputs: usize, outputs: usize) -> Result<Self> {
        let weight = scope.get("weight", &[inputs, outputs])?.transpose(0, 1)?;
        let bias = Some(scope.get("bias", &[outputs])?);
        Ok(Self { weight, bias, low_rank: scope.low_rank(inputs, outputs)? })
    }

    /// The token embedding, and the projection onto the vocabulary. If they are tied, a checkpoint
    /// may hold either one. Where it holds both they may differ, so each is used.
    pub fn load_embedding_and_head(
        [embedding, head]: [&Scope<'_>; 2],
        shape: &[usize],
        is_tied: bool,
    ) -> Result<(Tensor, Self)> {
        let load = |own: &Scope<'_>, other: &Scope<'_>| {
            let is_borrowed = is_tied && !own.has("weight") && other.has("weight");
            if is_borrowed { other.get("weight", shape) } else { own.get("weight", shape) }
        };
        Ok((
            load(embedding, head)?,
            Self { weight: load(head, embedding)?, bias: None, low_rank: None },
        ))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.linear(&self.weight, self.bias.as_ref())?;
        self.low_rank.iter().try_fold(y, |y, low_rank| y.add(low_rank.forward(x)?))
    }
}

/// Layer normalisation if it has a bias, and root-mean-square normalisation if not.
pub(super) struct Norm {
    weight: Tensor,
    bias: Option<Tensor>,
    eps: f32,
}

impl Norm {
    pub fn load_rms(scope: &Scope<'_>, size: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: scope.get("weight", &[size])?, bias: None, eps })
    }

    pub fn load_layer(scope: &Scope<'_>, size: usize, eps: f32) -> Result<Self> {
        // The first BERT checkpoints have TensorFlow's names.
        let [weight, bias] =
            if scope.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        Ok(Self { weight: scope.get(weight, &[size])?, bias: Some(scope.get(bias, &[size])?), eps })
    }

    /// `x` where this layer is, in a model that may be split.
    pub fn fetch(&self, x: &Tensor) -> Result<Tensor> {
        x.to(self.weight.device())
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => x.layer_norm(bias.shape(), Some(&self.weight), Some(bias), self.eps),
            None => x.rms_norm(self.weight.shape(), Some(&self.weight), self.eps),
        }
    }
}

/// By its name in config.json.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Activation {
    #[serde(alias = "swish")]
    Silu,
    Relu,
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
}

impl Activation {
    pub fn forward(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => x.silu(),
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu(),
            Self::GeluNew => x.gelu_tanh(),
        }
    }
}
