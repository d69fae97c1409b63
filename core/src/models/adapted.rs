//! Layers of `nn`, with what an adapter does to them.

use std::{fmt, sync::Arc};

use super::adapter::Change;
use crate::{
    DType, Result, Tensor,
    nn::{Dropout, Embedding, Layer, Linear, Module, Parameter, TransposedLinear, Visitor},
};

/// A linear layer or an embedding from [`Weights`](super::Weights). It applies the model's adapter,
/// if there is one, and gives f32 whatever its weight is stored in.
pub struct Adapted<L> {
    pub(super) layer: L,
    pub(super) adaptation: Option<Adaptation>,
    /// Its inputs are [groups, members, size] of these sizes, and its weight has the members first.
    pub(super) regrouped: Option<[usize; 3]>,
}

/// Such a weight in the order of its inputs. That is a copy, which only adapters need.
pub(super) fn by_groups(weight: &Tensor, [groups, members, size]: [usize; 3]) -> Result<Tensor> {
    weight.unflatten(-1, [members, groups, size])?.transpose(-3, -2)?.flatten(-3, -1)
}

pub(super) enum Adaptation {
    /// That of an adapter from a folder.
    Fixed(Change),
    /// That of an adapter in training, which has only linear layers.
    Trained { down: Linear, up: Linear, scale: f64, dropout: Option<Arc<Dropout>> },
}

impl<L: Layer> Adapted<L> {
    /// `weight` gives the layer's as [outputs, inputs].
    fn project(
        &self,
        x: &Tensor,
        weight: impl FnOnce() -> Result<Tensor>,
        bias: Option<&Parameter>,
    ) -> Result<Tensor> {
        let plain = || match self.regrouped {
            Some([groups, members, size]) => {
                self.layer.forward(&by_groups(x, [members, groups, size])?)
            }
            None => self.layer.forward(x),
        };
        match &self.adaptation {
            None => plain(),
            Some(Adaptation::Fixed(change)) => {
                let weight = self
                    .regrouped
                    .into_iter()
                    .try_fold(weight()?, |it, sizes| by_groups(&it, sizes))?;
                change.linear(x, &weight, bias.map(Parameter::tensor).as_ref())
            }
            Some(Adaptation::Trained { down, up, scale, dropout }) => {
                let kept = dropout.iter().try_fold(x.clone(), |x, it| it.forward(&x))?;
                plain()?.add(up.forward(&down.forward(&kept)?.mul(*scale)?)?)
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
        self.changed(ids, &self.layer.forward(ids)?)
    }
}

impl Adapted<Embedding> {
    /// The same from a tensor of those rows alone, if the host has the ids and the table lies in a file.
    pub(super) fn forward_by_rows(&self, ids: &Tensor) -> Result<Tensor> {
        let table = self.layer.weight.tensor();
        let row =
            |id: i64| table.narrow(0, isize::try_from(id).ok().filter(|&it| it >= 0)?, 1).ok();
        let rows = ids
            .host_integers()
            .and_then(|ids| ids.into_iter().map(row).collect::<Option<Vec<_>>>());
        match rows.and_then(|it| Tensor::cat_stored(&it)) {
            Some(rows) => {
                self.changed(ids, &rows.reshape([ids.shape(), &table.shape()[1..]].concat())?)
            }
            None => self.forward(ids),
        }
    }

    fn changed(&self, ids: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let rows = rows.to_dtype(DType::F32)?;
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
