//! A checkpoint's tensors, and what a model that is built on them shows of itself.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    adapted::Adaptation,
    adapter::Adapter,
    config::Warnings,
    weights::{Adaptable, Weights},
};
use crate::{
    Device, Error, ErrorKind, Result, Tensor,
    formats::{Files, SafeTensors},
    nn::Parameter,
};

/// Parts of the names of tensors that checkpoints have, and that say nothing about a model's output:
/// tables that older versions of transformers stored, and the heads with which BERT was trained.
const SPARE: [&str; 6] =
    ["rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", "position_ids", "pooler.", "cls."];

pub(super) struct Store {
    model: String,
    /// A tensor that cannot be loaded matters only if the model asks for it.
    tensors: BTreeMap<String, Result<Tensor>>,
    adapter: Option<Adapter>,
    /// These stand for the model's tensors, or the adapter's, of the same names.
    trained: BTreeMap<String, Parameter>,
    used: RefCell<BTreeSet<String>>,
    /// The layers that could take an adapter, as the model asked for them.
    pub adaptable: RefCell<Vec<Adaptable>>,
    pub layout: RefCell<Layout>,
}

/// The layers that fine-tuning, adapters and quantising treat apart, by their names in the whole model.
#[derive(Clone, Default)]
pub(super) struct Layout {
    /// That of the tokens.
    pub embedding: String,
    pub head: String,
    /// The head shares the embedding's weight.
    pub is_tied: bool,
    /// All embeddings.
    pub tables: Vec<String>,
    /// Its linear layers store their weights as [inputs, outputs].
    pub is_transposed: bool,
}

/// Whether a checkpoint's tensor is the weight of a layer. One that was saved without a head lacks
/// the first part of every name.
pub(super) fn is_weight_of(tensor: &str, layer: &str) -> bool {
    let owner = tensor.strip_suffix(".weight");
    owner.is_some_and(|it| it == layer || layer.split_once('.').is_some_and(|(_, rest)| it == rest))
}

impl Layout {
    pub fn is_table(&self, tensor: &str) -> bool {
        self.tables.iter().any(|layer| is_weight_of(tensor, layer))
    }
}

impl Store {
    pub async fn open(files: &dyn Files, device: &Device) -> Result<Self> {
        if let Some(named) = files.weights(device) {
            return Ok(Self::of(files.name(), named?, None));
        }
        Self::read(files.name(), SafeTensors::open_model(files).await?, device).await
    }

    pub async fn read(model: &str, checkpoint: SafeTensors, device: &Device) -> Result<Self> {
        let (checkpoint, mut tensors) = (checkpoint.refusing_f64(), BTreeMap::new());
        for name in checkpoint.names() {
            tensors.insert(name.into(), checkpoint.load(name, device).await);
        }
        Ok(Self { tensors, ..Self::of(model, BTreeMap::new(), None) })
    }

    pub fn of(model: &str, named: BTreeMap<String, Tensor>, adapter: Option<Adapter>) -> Self {
        let tensors =
            super::maps::gathered(named.into_iter().map(|(name, tensor)| (name, Ok(tensor))));
        let (trained, used, adaptable, layout) = Default::default();
        Self { model: model.into(), tensors, adapter, trained, used, adaptable, layout }
    }

    pub fn training(self, trained: BTreeMap<String, Parameter>) -> Self {
        Self { trained, ..self }
    }

    pub fn root(&self) -> Weights<'_> {
        Weights::root(self)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn parameter(&self, name: &str, shape: &[usize]) -> Result<Parameter> {
        let refuse = |problem: String| -> Error {
            let remedy =
                "check that config.json and the weights belong together, or download them again";
            ErrorKind::Model(format!("{}: the tensor {name} {problem}; {remedy}", self.model))
                .into()
        };
        let tensor = self.tensors.get(name).ok_or_else(|| refuse("is missing".into()))?.clone()?;
        if tensor.shape() != shape || !tensor.dtype().is_float() {
            let (dtype, found) = (tensor.dtype(), tensor.shape());
            return Err(refuse(format!(
                "is {dtype} with shape {found:?}, where floats with shape {shape:?} are needed"
            )));
        }
        self.used.borrow_mut().insert(name.into());
        Ok(self.trained.get(name).cloned().unwrap_or_else(|| Parameter::constant(tensor)))
    }

    /// What the adapter does to a layer.
    pub fn adaptation(&self, layer: Adaptable) -> Result<Option<Adaptation>> {
        let found = match &self.adapter {
            Some(adapter) if self.trained.is_empty() => {
                adapter.change(&layer)?.map(Adaptation::Fixed)
            }
            Some(adapter) => adapter.in_training(&layer, &self.trained),
            None => None,
        };
        self.adaptable.borrow_mut().push(layer);
        Ok(found)
    }

    /// The tensors that the model has not asked for.
    pub fn unused(&self) -> Vec<&String> {
        self.names().filter(|name| !self.used.borrow().contains(*name)).collect()
    }

    /// transformers passes over such tensors too, and says so.
    pub fn warn_of_unused(&self, warnings: &mut Warnings) {
        let mut unused = self.unused();
        unused.retain(|name| !SPARE.iter().any(|it| name.contains(it)));
        if let Some(first) = unused.first() {
            let doubt = format!(
                "its config.json has no use for {} of its tensors, such as {first:?}",
                unused.len()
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
}
