//! Activation functions that a setting chooses.

use serde::Deserialize;

use super::{Layer, Module, Visitor};
use crate::{Result, Tensor};

/// An activation function as a layer. It deserialises from its names in a Hugging Face config.json.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// [`Tensor::silu`]
    #[serde(alias = "swish")]
    Silu,
    /// [`Tensor::relu`]
    Relu,
    /// [`Tensor::gelu`]
    #[serde(alias = "gelu_python")]
    Gelu,
    /// [`Tensor::gelu_tanh`]
    #[serde(rename = "gelu_new", alias = "gelu_pytorch_tanh", alias = "gelu_python_tanh")]
    #[serde(alias = "gelu_fast", alias = "gelu_accurate")]
    GeluTanh,
    /// [`Tensor::tanh`]
    Tanh,
    /// [`Tensor::sigmoid`]
    Sigmoid,
    /// It changes nothing.
    #[serde(rename = "linear")]
    Identity,
}

impl Module for Activation {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

#[coracle_derive::ops]
impl Layer for Activation {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => x.silu(),
            Self::Relu => x.relu(),
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => x.sigmoid(),
            Self::Identity => Ok(x.clone()),
        }
    }
}
