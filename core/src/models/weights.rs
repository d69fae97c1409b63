//! A checkpoint's tensors, by name.

use std::collections::BTreeMap;

use crate::{
    Device, ErrorKind, Result, Tensor,
    formats::{Files, SafeTensors},
};

pub(super) struct Weights {
    model: String,
    /// A tensor that cannot be loaded matters only if the model asks for it.
    tensors: BTreeMap<String, Result<Tensor>>,
}

impl Weights {
    pub async fn open(files: &dyn Files, device: &Device) -> Result<Self> {
        let checkpoint = SafeTensors::open_model(files).await?;
        let mut tensors = BTreeMap::new();
        for name in checkpoint.names() {
            tensors.insert(name.into(), checkpoint.load(name, device).await);
        }
        Ok(Self { model: files.name().into(), tensors })
    }

    /// Those that could be loaded.
    pub fn into_named(self) -> BTreeMap<String, Tensor> {
        let mut named = BTreeMap::new();
        named.extend(self.tensors.into_iter().filter_map(|(name, it)| Some((name, it.ok()?))));
        named
    }

    pub fn root(&self) -> Scope<'_> {
        Scope { weights: self, prefix: String::new() }
    }

    /// The scope `name`, or the root in a checkpoint that was saved without the model's head.
    pub fn body(&self, name: &str) -> Scope<'_> {
        let scope = self.root().at(name);
        if self.tensors.keys().any(|key| key.starts_with(&scope.prefix)) {
            scope
        } else {
            self.root()
        }
    }
}

/// The tensors whose names start with a prefix.
pub(super) struct Scope<'a> {
    weights: &'a Weights,
    prefix: String,
}

impl Scope<'_> {
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { weights: self.weights, prefix: format!("{}{name}.", self.prefix) }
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
