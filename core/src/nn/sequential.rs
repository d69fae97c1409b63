//! Layers with no parameters of their own.

use super::{Layer, Mode, Module};
use crate::{Result, Shareable, Tensor};

/// See [`Tensor::dropout`]. In evaluation it does nothing.
#[derive(Debug, Module)]
pub struct Dropout {
    p: f64,
    mode: Mode,
}

impl Dropout {
    /// Drops each element with probability `p`.
    pub fn new(p: f64) -> Self {
        Self { p, mode: Mode::default() }
    }

    /// In the present mode.
    pub(super) fn probability(&self) -> f64 {
        if self.mode.is_training() { self.p } else { 0.0 }
    }
}

impl Layer for Dropout {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.dropout(self.probability())
    }
}

trait Stage: Layer + Shareable {}
impl<L: Layer + Shareable> Stage for L {}

struct Function<F>(F);

impl<F> Module for Function<F> {
    fn visit(&self, _: &mut super::Visitor<'_>) {}
}

impl<F: Fn(&Tensor) -> Result<Tensor>> Layer for Function<F> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0(x)
    }
}

/// Layers one after another. They are named by their positions, as in PyTorch.
///
/// ```
/// # use coracle::{Device, Tensor, nn::{Linear, Module, Sequential}};
/// # let device = Device::cpu();
/// let mlp = Sequential::new()
///     .then(Linear::new(4, 16, &device)?)
///     .then_apply(Tensor::relu)
///     .then(Linear::new(16, 1, &device)?);
/// assert!(mlp.state_dict().contains_key("2.weight"));
/// # Ok::<(), coracle::Error>(())
/// ```
#[derive(Default, Module)]
#[must_use]
pub struct Sequential(#[module(name = "")] Vec<Box<dyn Stage>>);

impl Sequential {
    /// With no layer yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a layer.
    pub fn then(mut self, layer: impl Layer + Shareable + 'static) -> Self {
        self.0.push(Box::new(layer));
        self
    }

    /// Appends a function, such as an activation or a pooling.
    pub fn then_apply(
        self,
        function: impl Fn(&Tensor) -> Result<Tensor> + Shareable + 'static,
    ) -> Self {
        self.then(Function(function))
    }
}

impl Layer for Sequential {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(x.clone(), |x, stage| stage.forward(&x))
    }
}

impl std::fmt::Debug for Sequential {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sequential({} layers)", self.0.len())
    }
}
