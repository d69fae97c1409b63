//! A checkpoint's tensors, and what a model that is built on them shows of itself.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::Value;

use super::{
    adapted::Adaptation,
    adapter::Adapter,
    config::Warnings,
    multimodal,
    recoded::unpacked,
    weights::{Adaptable, Weights},
};
use crate::{
    Device, Error, ErrorKind, Result, Tensor,
    formats::{Files, SafeTensors},
    nn::{Experts, Parameter},
};

/// Parts of the names of tensors that checkpoints have, and that say nothing about a model's output:
/// tables that older versions of transformers stored, and the heads with which BERT and its relatives were trained.
const SPARE: [&str; 10] = [
    "rotary_emb.inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    "position_ids",
    "pooler.",
    "cls.",
    "lm_head.",
    "vocab_transform.",
    "vocab_layer_norm.",
    "vocab_projector.",
];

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
    pub experts: RefCell<Vec<Experts>>,
    /// A model that is to give embeddings can do without.
    pub needs_head: bool,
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
    /// The layers of experts.
    pub mixtures: Vec<String>,
    /// The names of their tensors, and the share of those that a token takes.
    pub of_experts: BTreeSet<String>,
    pub chosen_share: f64,
    /// The tensors that choose experts. Rounding them would change the choices.
    pub routers: Vec<String>,
    /// Some tensor has a form that transformers cannot load.
    pub is_foreign: bool,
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
    /// `config` is the model's.
    pub async fn open(files: &dyn Files, config: &Value, device: &Device) -> Result<Self> {
        if let Some(named) = files.weights(device) {
            return Ok(Self::of(files.name(), named?, None));
        }
        Self::read(
            files.name(),
            SafeTensors::open_model(files).await?,
            &config["quantization_config"],
            device,
        )
        .await
    }

    /// `packing` is the model's `quantization_config`, or null.
    pub async fn read(
        model: &str,
        checkpoint: SafeTensors,
        packing: &Value,
        device: &Device,
    ) -> Result<Self> {
        let (checkpoint, mut tensors, mut scales) =
            (checkpoint.refusing_f64(), BTreeMap::new(), Vec::new());
        let tile = [0, 1].map(|at| packing["weight_block_size"][at].as_u64().map(|it| it as usize));
        for name in checkpoint.names() {
            let packed = if packing.is_null() {
                None
            } else {
                unpacked(&checkpoint, name, tile[0].zip(tile[1]).map(Into::into), device).await?
            };
            let tensor = match packed {
                Some((tensor, own_scales)) => {
                    scales.push(own_scales);
                    Ok(tensor)
                }
                None => checkpoint.load(name, device).await,
            };
            tensors.insert(name.into(), tensor);
        }
        // Those of activations are for kernels that round to 8 bits.
        tensors.retain(|name, _| !scales.contains(name) && !name.ends_with(".activation_scale"));
        Ok(Self { tensors, ..Self::of(model, BTreeMap::new(), None) })
    }

    pub fn of(model: &str, named: BTreeMap<String, Tensor>, adapter: Option<Adapter>) -> Self {
        let tensors =
            super::maps::gathered(named.into_iter().map(|(name, tensor)| (name, Ok(tensor))));
        let (trained, used, adaptable, layout, experts) = Default::default();
        Self {
            model: model.into(),
            tensors,
            adapter,
            trained,
            used,
            adaptable,
            layout,
            experts,
            needs_head: true,
        }
    }

    /// Gives the text part of a multimodal checkpoint the names that it has in transformers, and takes the rest out.
    pub fn keep_to_text(&mut self) -> BTreeMap<String, Tensor> {
        let mut others = BTreeMap::new();
        for (name, tensor) in std::mem::take(&mut self.tensors) {
            if multimodal::is_beside_text(&name) {
                others.extend(tensor.ok().map(|it| (name, it)));
            } else {
                self.tensors.insert(multimodal::text_name(&name).unwrap_or(name), tensor);
            }
        }
        others
    }

    fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a String> {
        self.tensors
            .range(prefix.to_owned()..)
            .map(|it| it.0)
            .take_while(move |it| it.starts_with(prefix))
    }

    pub fn has_any_under(&self, prefix: &str) -> bool {
        self.names_under(prefix).next().is_some()
    }

    pub fn pass_over(&self, prefix: &str) {
        self.used.borrow_mut().extend(self.names_under(prefix).cloned());
    }

    pub fn loaded(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values().flatten()
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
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
