//! A checkpoint's tensors, by name.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    adapter::{Adapter, Change},
    config::Warnings,
};
use crate::{
    Device, ErrorKind, Result, Tensor,
    formats::{Files, SafeTensors},
};

pub(super) struct Weights {
    model: String,
    /// A tensor that cannot be loaded matters only if the model asks for it.
    tensors: BTreeMap<String, Result<Tensor>>,
    adapter: Option<Adapter>,
    /// The layers that could take an adapter, as the model asked for them.
    pub adaptable: RefCell<Vec<Adaptable>>,
    used: RefCell<BTreeSet<String>>,
}

/// Parts of the names of tensors that checkpoints have, and that say nothing about a model's output:
/// tables that older versions of transformers stored, and the heads with which BERT was trained.
const SPARE: [&str; 6] =
    ["rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", "position_ids", "pooler.", "cls."];

/// A linear layer or an embedding, by the name that transformers gives it.
pub(super) struct Adaptable {
    pub name: String,
    /// [outputs, inputs]. The inputs of an embedding are its tokens.
    pub weight: Tensor,
    pub is_embedding: bool,
}

impl Adaptable {
    /// Its outputs and inputs.
    pub fn shape(&self) -> [usize; 2] {
        [0, 1].map(|dim| self.weight.shape()[dim])
    }
}

impl Weights {
    pub async fn open(files: &dyn Files, device: &Device) -> Result<Self> {
        if let Some(named) = files.weights(device) {
            return Ok(Self::of(files.name(), named?, None));
        }
        Self::read(files.name(), &SafeTensors::open_model(files).await?, device).await
    }

    pub async fn read(model: &str, checkpoint: &SafeTensors, device: &Device) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for name in checkpoint.names() {
            tensors.insert(name.into(), checkpoint.load_weight(name, device).await);
        }
        Ok(Self { tensors, ..Self::of(model, BTreeMap::new(), None) })
    }

    pub fn of(model: &str, named: BTreeMap<String, Tensor>, adapter: Option<Adapter>) -> Self {
        let tensors = named.into_iter().map(|(name, tensor)| (name, Ok(tensor))).collect();
        let (adaptable, used) = Default::default();
        Self { model: model.into(), tensors, adapter, adaptable, used }
    }

    /// transformers passes over such tensors too, and says so.
    pub fn warn_of_unused(&self, warnings: &mut Warnings) {
        let used = self.used.borrow();
        let is_unused =
            |name: &&String| !used.contains(*name) && !SPARE.iter().any(|it| name.contains(it));
        let mut unused = self.tensors.keys().filter(is_unused);
        if let Some(first) = unused.next() {
            let doubt = format!(
                "its config.json has no use for {} of its tensors, such as {first:?}",
                1 + unused.count()
            );
            warnings.add(&self.model, doubt);
        }
    }

    /// Those that could be loaded.
    pub fn into_named(self) -> BTreeMap<String, Tensor> {
        let mut named = BTreeMap::new();
        named.extend(self.tensors.into_iter().filter_map(|(name, it)| Some((name, it.ok()?))));
        named
    }

    pub fn root(&self) -> Scope<'_> {
        Scope { weights: self, prefix: String::new(), left_out: String::new() }
    }

    /// The scope `name`, or the root in a checkpoint that was saved without the model's head.
    pub fn body(&self, name: &str) -> Scope<'_> {
        let scope = self.root().at(name);
        if self.tensors.keys().any(|key| key.starts_with(&scope.prefix)) {
            scope
        } else {
            Scope { left_out: scope.prefix, ..self.root() }
        }
    }
}

/// The tensors whose names start with a prefix.
pub(super) struct Scope<'a> {
    weights: &'a Weights,
    prefix: String,
    /// What the checkpoint's names lack of those in the whole model.
    left_out: String,
}

impl Scope<'_> {
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        let (prefix, left_out) = (format!("{}{name}.", self.prefix), self.left_out.clone());
        Self { weights: self.weights, prefix, left_out }
    }

    /// What the adapter does to the layer of this scope, whose weight is [outputs, inputs].
    pub fn change(&self, weight: Tensor, is_embedding: bool) -> Result<Option<Change>> {
        let name = format!("{}{}", self.left_out, self.prefix.trim_end_matches('.'));
        let layer = Adaptable { name, weight, is_embedding };
        let found = self.weights.adapter.as_ref().map_or(Ok(None), |it| it.change(&layer));
        self.weights.adaptable.borrow_mut().push(layer);
        found
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.tensors.contains_key(&format!("{}{name}", self.prefix))
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{}{name}", self.prefix);
        let refuse = |problem: String| {
            let remedy =
                "check that config.json and the weights belong together, or download them again";
            ErrorKind::Model(format!(
                "{}: the tensor {name} {problem}; {remedy}",
                self.weights.model
            ))
            .into()
        };
        let tensor =
            self.weights.tensors.get(&name).ok_or_else(|| refuse("is missing".into()))?.clone()?;
        if tensor.shape() != shape || !tensor.dtype().is_float() {
            let (dtype, found) = (tensor.dtype(), tensor.shape());
            return Err(refuse(format!(
                "is {dtype} with shape {found:?}, where floats with shape {shape:?} are needed"
            )));
        }
        self.weights.used.borrow_mut().insert(name);
        Ok(tensor)
    }
}
