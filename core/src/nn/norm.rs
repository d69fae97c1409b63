//! Normalisation layers. Each starts with a weight of ones, and a bias of zeros.

use super::{Buffer, Layer, Mode, Module, Parameter};
use crate::{
    DType, Device, Ints, Result, RunningStats, Tensor,
    base::{atomically, require},
};

fn filled(shape: &impl Ints, value: i32, device: &Device) -> Result<Parameter> {
    Parameter::new(Tensor::full(shape, value, DType::F32, device)?)
}

macro_rules! with_eps {
    ($($type:ty),*) => {$(
        impl $type {
            /// What is added to the variance.
            #[must_use]
            pub fn eps(self, eps: f32) -> Self {
                Self { eps, ..self }
            }
        }
    )*};
}
with_eps!(LayerNorm, RmsNorm, GroupNorm, InstanceNorm, BatchNorm);

/// See [`Tensor::layer_norm`].
#[derive(Debug, Module)]
pub struct LayerNorm {
    /// Of the normalised shape.
    pub weight: Parameter,
    /// Of the normalised shape.
    pub bias: Option<Parameter>,
    eps: f32,
}

impl LayerNorm {
    /// For last dimensions of this shape, with an `eps` of 1e-5.
    pub fn new(shape: impl Ints, device: &Device) -> Result<Self> {
        Ok(Self::from_parameters(filled(&shape, 1, device)?, Some(filled(&shape, 0, device)?)))
    }

    /// For last dimensions of the weight's shape, with an `eps` of 1e-5.
    pub fn from_parameters(weight: Parameter, bias: Option<Parameter>) -> Self {
        Self { weight, bias, eps: 1e-5 }
    }

    /// PyTorch's `bias=False`.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

#[coracle_derive::ops]
impl Layer for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Parameter::tensor));
        x.layer_norm(weight.shape(), Some(&weight), bias.as_ref(), self.eps)
    }
}

/// See [`Tensor::rms_norm`].
#[derive(Debug, Module)]
pub struct RmsNorm {
    /// Of the normalised shape.
    pub weight: Parameter,
    eps: f32,
    is_around_one: bool,
}

impl RmsNorm {
    /// For last dimensions of this shape, with `f32::EPSILON` for `eps`.
    pub fn new(shape: impl Ints, device: &Device) -> Result<Self> {
        Ok(Self::from_parameter(filled(&shape, 1, device)?))
    }

    /// For last dimensions of the weight's shape, with `f32::EPSILON` for `eps`.
    pub fn from_parameter(weight: Parameter) -> Self {
        Self { weight, eps: f32::EPSILON, is_around_one: false }
    }

    /// Scales by one plus the weight, as Gemma does.
    #[must_use]
    pub fn around_one(self) -> Self {
        Self { is_around_one: true, ..self }
    }
}

#[coracle_derive::ops]
impl Layer for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight.tensor();
        if self.is_around_one {
            return x
                .rms_norm(weight.shape(), None, self.eps)?
                .mul(weight.expand(x.shape())?.widened()?.add(1)?);
        }
        x.rms_norm(weight.shape(), Some(&weight), self.eps)
    }
}

/// See [`Tensor::group_norm`].
#[derive(Debug, Module)]
pub struct GroupNorm {
    /// One for each channel.
    pub weight: Parameter,
    /// One for each channel.
    pub bias: Parameter,
    groups: usize,
    eps: f32,
}

impl GroupNorm {
    /// With an `eps` of 1e-5.
    pub fn new(groups: usize, channels: usize, device: &Device) -> Result<Self> {
        require!(
            groups > 0 && channels.is_multiple_of(groups),
            "group_norm",
            "{groups} groups must divide {channels} channels"
        );
        Ok(Self {
            weight: filled(&channels, 1, device)?,
            bias: filled(&channels, 0, device)?,
            groups,
            eps: 1e-5,
        })
    }
}

#[coracle_derive::ops]
impl Layer for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.group_norm(self.groups, Some(&self.weight.tensor()), Some(&self.bias.tensor()), self.eps)
    }
}

/// PyTorch's `InstanceNorm1d`, `2d` and `3d` in one, with no running statistics. See [`Tensor::instance_norm`].
#[derive(Debug, Module)]
pub struct InstanceNorm {
    /// One for each channel.
    pub weight: Option<Parameter>,
    /// One for each channel.
    pub bias: Option<Parameter>,
    eps: f32,
}

/// With no parameters, and an `eps` of 1e-5.
impl Default for InstanceNorm {
    fn default() -> Self {
        Self { weight: None, bias: None, eps: 1e-5 }
    }
}

impl InstanceNorm {
    /// PyTorch's `affine=True`.
    pub fn affine(channels: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            weight: Some(filled(&channels, 1, device)?),
            bias: Some(filled(&channels, 0, device)?),
            ..Self::default()
        })
    }
}

#[coracle_derive::ops]
impl Layer for InstanceNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [weight, bias] =
            [&self.weight, &self.bias].map(|it| it.as_ref().map(Parameter::tensor));
        x.instance_norm(weight.as_ref(), bias.as_ref(), self.eps)
    }
}

/// PyTorch's `BatchNorm1d`, `2d` and `3d` in one: it takes any [N, C, ..].
#[derive(Debug, Module)]
pub struct BatchNorm {
    /// One for each channel.
    pub weight: Parameter,
    /// One for each channel.
    pub bias: Parameter,
    /// What evaluation subtracts.
    pub running_mean: Buffer,
    /// What evaluation divides by the root of.
    pub running_var: Buffer,
    num_batches_tracked: Buffer,
    momentum: f64,
    eps: f32,
    mode: Mode,
}

impl BatchNorm {
    /// With a momentum of 0.1, and an `eps` of 1e-5.
    pub fn new(channels: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            weight: filled(&channels, 1, device)?,
            bias: filled(&channels, 0, device)?,
            running_mean: Buffer::new(Tensor::zeros(channels, DType::F32, device)?),
            running_var: Buffer::new(Tensor::ones(channels, DType::F32, device)?),
            num_batches_tracked: Buffer::new(Tensor::zeros((), DType::I32, device)?),
            momentum: 0.1,
            eps: 1e-5,
            mode: Mode::default(),
        })
    }

    /// The share of each batch in the running statistics.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Counts a batch in. An empty one has no statistics.
    fn track(&self, batch: Option<RunningStats>) -> Result<()> {
        if let Some(RunningStats { mean, var }) = batch {
            for (running, new) in [(&self.running_mean, mean), (&self.running_var, var)] {
                let kept = running.tensor().mul(1.0 - self.momentum)?;
                running.set(&kept.add(new.mul(self.momentum)?)?)?;
            }
        }
        self.num_batches_tracked.set(&self.num_batches_tracked.tensor().add(1)?)
    }
}

#[coracle_derive::ops]
impl Layer for BatchNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.tensor(), self.bias.tensor());
        if !self.mode.is_training() {
            let [mean, var] =
                atomically(|| [&self.running_mean, &self.running_var].map(Buffer::tensor));
            let stats = RunningStats { mean, var };
            return x.batch_norm(&stats, Some(&weight), Some(&bias), self.eps);
        }
        let (result, batch) = x.batch_norm_train(Some(&weight), Some(&bias), self.eps)?;
        atomically(|| self.track((x.numel() > 0).then_some(batch)))?;
        Ok(result)
    }
}
