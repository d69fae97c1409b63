//! Layers that the architectures share.

use serde::Deserialize;

use super::{adapter::Change, weights::Scope};
use crate::{DType, Result, Tensor};

pub(super) struct Linear {
    /// [outputs, inputs]
    weight: Tensor,
    bias: Option<Tensor>,
    change: Option<Change>,
}

impl Linear {
    fn new(scope: &Scope<'_>, weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        Ok(Self { change: scope.change(weight.clone(), false)?, weight, bias })
    }

    pub fn load(scope: &Scope<'_>, inputs: usize, outputs: usize, has_bias: bool) -> Result<Self> {
        let weight = scope.get("weight", &[outputs, inputs])?;
        Self::new(scope, weight, has_bias.then(|| scope.get("bias", &[outputs])).transpose()?)
    }

    /// GPT-2 stores its weights as [inputs, outputs].
    pub fn load_transposed(scope: &Scope<'_>, inputs: usize, outputs: usize) -> Result<Self> {
        let weight = scope.get("weight", &[inputs, outputs])?.transpose(0, 1)?;
        Self::new(scope, weight, Some(scope.get("bias", &[outputs])?))
    }

    /// The token embedding, and the projection onto the vocabulary. If they are tied, a checkpoint
    /// may hold either one. Where it holds both they may differ, so each is used.
    pub fn load_embedding_and_head(
        [embedding, head]: [&Scope<'_>; 2],
        shape: &[usize],
        is_tied: bool,
    ) -> Result<(Table, Self)> {
        let load = |own: &Scope<'_>, other: &Scope<'_>| {
            let is_borrowed = is_tied && !own.has("weight") && other.has("weight");
            if is_borrowed { other.get("weight", shape) } else { own.get("weight", shape) }
        };
        let table = Table::new(embedding, load(embedding, head)?)?;
        Ok((table, Self::new(head, load(head, embedding)?, None)?))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.change {
            Some(change) => change.linear(x, &self.weight, self.bias.as_ref()),
            None => x.linear(&self.weight, self.bias.as_ref()),
        }
    }
}

/// An embedding: a row for each token or position.
pub(super) struct Table {
    weight: Tensor,
    change: Option<Change>,
}

impl Table {
    pub fn new(scope: &Scope<'_>, weight: Tensor) -> Result<Self> {
        Ok(Self { change: scope.change(weight.transpose(0, 1)?, true)?, weight })
    }

    /// The rows, in f32.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let rows = ids.embedding(&self.weight)?.to_dtype(DType::F32)?;
        self.change.iter().try_fold(rows, |rows, change| change.embedding(ids, rows))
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
    #[serde(alias = "gelu_python")]
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_python_tanh")]
    #[serde(alias = "gelu_fast", alias = "gelu_accurate")]
    GeluNew,
    Tanh,
    Sigmoid,
    Linear,
}

impl Activation {
    pub fn forward(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => x.silu(),
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu(),
            Self::GeluNew => x.gelu_tanh(),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => x.sigmoid(),
            Self::Linear => Ok(x.clone()),
        }
    }
}
