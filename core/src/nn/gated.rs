//! The gated feed-forward layer of today's language models.

use super::{Activation, Layer, Linear, Module, Visitor};
use crate::{Result, Tensor};

/// `down(activation(gate(x)) * up(x))`. With SiLU that is SwiGLU.
#[derive(Debug)]
pub struct Gated<L = Linear> {
    /// From the width to the inner size.
    pub gate: L,
    /// The same. Without one, it is the second half of the gate's outputs.
    pub up: Option<L>,
    /// And back.
    pub down: L,
    /// That of the gate.
    pub activation: Activation,
}

#[coracle_derive::ops]
impl<L: Layer> Layer for Gated<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate = self.gate.forward(x)?;
        let inner = match &self.up {
            Some(up) => self.activation.forward(&gate)?.mul(up.forward(x)?)?,
            None => {
                let halves = gate.unflatten(-1, (2, -1))?;
                self.activation.forward(&halves.select(-2, 0)?)?.mul(halves.select(-2, 1)?)?
            }
        };
        self.down.forward(&inner)
    }
}

impl<L: Module> Module for Gated<L> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(if self.up.is_some() { "gate_proj" } else { "gate_up_proj" }, &self.gate);
        visitor.child("up_proj", &self.up);
        visitor.child("down_proj", &self.down);
    }
}
