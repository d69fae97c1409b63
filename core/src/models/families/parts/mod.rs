//! What the families that descend from Llama have in common. Each is a [`Recipe`] for blocks, made of these parts.

mod attention;
mod config;
mod feed_forward;
mod stack;

pub(super) use self::{
    attention::Heads,
    config::{Config, FULL, SLIDING},
    feed_forward::{gated, mixture},
    stack::{Ends, Model, Recipe},
};
use crate::{
    Result, Shareable, Tensor,
    models::{Pass, Remembered, Rope},
    nn::{Layer, RmsNorm},
};

pub(super) trait Forward: Fn(&Tensor, &mut Pass<'_>) -> Result<Tensor> + Shareable {}
impl<F: Fn(&Tensor, &mut Pass<'_>) -> Result<Tensor> + Shareable> Forward for F {}

/// Some layers, as the function that they compute.
pub(super) type Step = Box<dyn Forward>;

pub(super) fn step(
    forward: impl Fn(&Tensor, &mut Pass<'_>) -> Result<Tensor> + Shareable + 'static,
) -> Step {
    Box::new(forward)
}

/// A step that mixes tokens once. That is a whole block, or the attention in one.
pub(super) struct Mixer {
    pub forward: Step,
    pub remembers: Remembered,
    pub rope: Option<Rope>,
}

impl Mixer {
    /// The same, within a larger step.
    pub fn within(self, whole: impl FnOnce(Step) -> Step) -> Self {
        Self { forward: whole(self.forward), ..self }
    }

    /// The usual block. The mixer and then the feed-forward step each add to the stream what they make of its norm.
    pub fn pre_norm(self, [first, second]: [RmsNorm; 2], feed_forward: Step) -> Self {
        self.within(|mixer| {
            step(move |x, pass| {
                let x = x.add(mixer(&first.forward(x)?, pass)?)?;
                x.add(feed_forward(&second.forward(&x)?, pass)?)
            })
        })
    }
}
