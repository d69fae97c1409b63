//! Layers of `nn`, with what an adapter does to them.

use std::fmt;

use super::adapter::Change;
use crate::{
    DType, Result, Tensor,
    nn::{Embedding, Layer, Linear, Module, Parameter, TransposedLinear, Visitor},
};

/// A linear layer or an embedding from [`Weights`](super::Weights). It applies the model's adapter,
/// if there is one, and gives f32 whatever its weight is stored in.
pub struct Adapted<L> {
    pub(super) layer: L,
    pub(super) adaptation: Option<Adaptation>,
}

pub(super) enum Adaptation {
    /// That of an adapter from a folder.
    Fixed(Change),
    /// That of an adapter in training, which has only linear layers.
    Trained { down: Linear, up: Linear, scale: f64 },
}

impl<L: Layer> Adapted<L> {
    /// `weight` gives the layer's as [outputs, inputs].
    fn project(
        &self,
        x: &Tensor,
        weight: impl FnOnce() -> Result<Tensor>,
        bias: Option<&Parameter>,
    ) -> Result<Tensor> {
        match &self.adaptation {
            None => self.layer.forward(x),
            Some(Adaptation::Fixed(change)) => {
                change.linear(x, &weight()?, bias.map(Parameter::tensor).as_ref())
            }
            Some(Adaptation::Trained { down, up, scale }) => {
                self.layer.forward(x)?.add(up.forward(&down.forward(x)?.mul(*scale)?)?)
            }
        }
    }
}

impl Layer for Adapted<Linear> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.project(x, || Ok(self.layer.weight.tensor()), self.layer.bias.as_ref())
    }
}

impl Layer for Adapted<TransposedLinear> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.project(x, || self.layer.weight.tensor().transpose(0, 1), self.layer.bias.as_ref())
    }
}

impl Layer for Adapted<Embedding> {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let rows = self.layer.forward(ids)?.to_dtype(DType::F32)?;
        match &self.adaptation {
            Some(Adaptation::Fixed(change)) => change.embedding(ids, rows),
            Some(Adaptation::Trained { .. }) | None => Ok(rows),
        }
    }
}

impl<L: Module> Module for Adapted<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("", &self.layer);
        if let Some(Adaptation::Trained { down, up, .. }) = &self.adaptation {
            visitor.child("lora_A", down);
            visitor.child("lora_B", up);
        }
    }
}

impl<L: fmt::Debug> fmt::Debug for Adapted<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adapted").field("layer", &self.layer).finish_non_exhaustive()
    }
}
