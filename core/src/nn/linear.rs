//! Layers that are one matrix.

use super::{Layer, Module, Parameter, init};
use crate::{BagOptions, Device, Result, Tensor, base::require};

/// `x * weightᵀ + bias`
#[derive(Debug, Module)]
pub struct Linear {
    /// [outputs, inputs]
    pub weight: Parameter,
    /// One for each output.
    pub bias: Option<Parameter>,
}

impl Linear {
    /// With a bias.
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let [weight, bias] = init::weight_and_bias(&[outputs, inputs], outputs, device)?;
        Ok(Self { weight, bias: Some(bias) })
    }

    /// PyTorch's `bias=False`.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

#[coracle_derive::ops]
impl Layer for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.linear(&self.weight.tensor(), self.bias.as_ref().map(Parameter::tensor).as_ref())
    }
}

/// `x * weight + bias`, which transformers calls `Conv1D`. GPT-2 is made of these.
#[derive(Debug, Module)]
pub struct TransposedLinear {
    /// [inputs, outputs]
    pub weight: Parameter,
    /// One for each output.
    pub bias: Option<Parameter>,
}

#[coracle_derive::ops]
impl Layer for TransposedLinear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::tensor);
        x.linear(&self.weight.tensor().transpose(0, 1)?, bias.as_ref())
    }
}

/// Looks up a vector for each index.
#[derive(Debug, Module)]
pub struct Embedding {
    /// [count, width]
    pub weight: Parameter,
    padding_idx: Option<u32>,
}

impl Embedding {
    /// `count` vectors from the standard normal distribution.
    pub fn new(count: usize, width: usize, device: &Device) -> Result<Self> {
        Ok(Self::from_parameter(Parameter::new(Tensor::randn([count, width], device)?)?))
    }

    /// With these vectors, [count, width].
    pub fn from_parameter(weight: Parameter) -> Self {
        Self { weight, padding_idx: None }
    }

    /// Sets one vector to zero, and gives it no gradient.
    pub fn padding_idx(self, index: u32) -> Result<Self> {
        let weight = self.weight.tensor();
        let count = weight.size(0)?;
        require!(
            (index as usize) < count,
            "embedding",
            "the padding index {index} is not below {count}"
        );
        let is_padding = Tensor::arange(count, weight.device())?.unsqueeze(1)?.eq(index)?;
        self.weight.set(&weight.masked_fill(&is_padding, 0)?)?;
        Ok(Self { padding_idx: Some(index), ..self })
    }
}

#[coracle_derive::ops]
impl Layer for Embedding {
    #[track_caller]
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        let vectors = indices.embedding(&self.weight.tensor())?;
        match self.padding_idx {
            Some(index) => indices.unsqueeze(-1)?.eq(index)?.where_cond(vectors.detach(), vectors),
            None => Ok(vectors),
        }
    }
}

/// Looks up a vector for each index, and combines those of each bag. As a [`Layer`] it takes each row of its input as a bag.
#[derive(Debug, Module)]
pub struct EmbeddingBag {
    /// [count, width]
    pub weight: Parameter,
    #[module(skip)]
    options: BagOptions,
}

impl EmbeddingBag {
    /// `count` vectors from the standard normal distribution. `options` has the mode, and any padding index.
    pub fn new(count: usize, width: usize, options: BagOptions, device: &Device) -> Result<Self> {
        Ok(Self { weight: Embedding::new(count, width, device)?.weight, options })
    }

    /// For a vector of indices, and where each bag starts in it. In a sum, each index may have a weight.
    #[coracle_derive::ops]
    #[track_caller]
    pub fn bags(
        &self,
        indices: &Tensor,
        offsets: &Tensor,
        per_sample_weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let options = per_sample_weights
            .into_iter()
            .fold(self.options.clone(), BagOptions::per_sample_weights);
        indices.embedding_bag(&self.weight.tensor(), &options.offsets(offsets))
    }
}

#[coracle_derive::ops]
impl Layer for EmbeddingBag {
    #[track_caller]
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        indices.embedding_bag(&self.weight.tensor(), &self.options)
    }
}
