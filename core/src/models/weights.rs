//! A checkpoint's tensors, by name.

use std::{cell::RefCell, collections::BTreeMap};

use super::adapter::{Adapter, LowRank};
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
}

/// A linear layer, by the name that transformers gives it.
pub(super) struct Adaptable {
    pub name: String,
    pub inputs: usize,
    pub outputs: usize,
}

impl Weights {
    pub async fn open(files: &dyn Files, device: &Device) -> Result<Self> {
        if let Some(named) = files.weights(device) {
            return Ok(Self::of(files.name(), named?, None));
        }
        let checkpoint = SafeTensors::open_model(files).await?;
        let mut tensors = BTreeMap::new();
        for name in checkpoint.names() {
            tensors.insert(name.into(), checkpoint.load(name, device).await);
        }
        Ok(Self {
            model: files.name().into(),
            tensors,
            adapter: None,
            adaptable: RefCell::default(),
        })
    }

    pub fn of(model: &str, named: BTreeMap<String, Tensor>, adapter: Option<Adapter>) -> Self {
        let tensors = named.into_iter().map(|(name, tensor)| (name, Ok(tensor))).collect();
        Self { model: model.into(), tensors, adapter, adaptable: RefCell::default() }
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

    /// What the adapter adds to the linear layer of this scope.
    pub fn low_rank(&self, inputs: usize, outputs: usize) -> Result<Option<LowRank>> {
        let name = format!("{}{}", self.left_out, self.prefix.trim_end_matches('.'));
        let layer = Adaptable { name, inputs, outputs };
        let found = self.weights.adapter.as_ref().map_or(Ok(None), |it| it.low_rank(&layer));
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
        Ok(tensor)
    }
}
