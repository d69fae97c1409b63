//! LoRA adapters and their relatives, with the names and the `adapter_config.json` of PEFT.

mod apply;
mod base;
mod change;
mod experts;
mod invocation;
mod kind;
mod low_rank;
mod prepare;
mod rotation;
mod settings;
mod start;
mod subspace;
mod tokenizer;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
};

pub(super) use base::short_name;
pub(super) use change::Change;
use serde_json::{Value, json};
use settings::Settings;

use super::{
    adapted::Adaptation, config::refusal_of, multimodal, placement::block_of, store::Layout,
    weights::Adaptable,
};
use crate::{
    DType, Device, Error, Result, Tensor,
    formats::{Files, SafeTensors},
    nn::{Linear, Parameter, init},
};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";

/// PEFT's names are those of the model, after this.
const PREFIX: &str = "base_model.model.";

#[derive(Clone)]
pub(super) struct Adapter {
    pub name: String,
    pub tensors: BTreeMap<String, Tensor>,
    pub settings: Arc<Settings>,
    /// It has changed the model's own weights, so no other adapter can take its place.
    pub is_built_in: bool,
}

/// Whether a model's folder has an adapter too.
pub(super) async fn is_among(files: &dyn Files) -> Result<bool> {
    Ok(files.open(CONFIG).await?.is_some())
}

/// The name of one of the tensors that an adapter has for a layer.
fn name_of(layer: &str, part: &str) -> String {
    format!("{PREFIX}{layer}.{part}")
}

impl Adapter {
    /// One for the linear layers of the blocks, which changes nothing yet. It draws from the
    /// device's generator.
    pub fn new(layers: &[Adaptable], rank: usize, device: &Device) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for layer in layers
            .iter()
            .filter(|it| !(it.is_embedding || it.is_router) && block_of(&it.name).is_some())
        {
            let [outputs, inputs] = layer.shape();
            let down = init::uniform([rank, inputs], (inputs as f64).sqrt().recip(), device)?;
            let up = Tensor::zeros([outputs, rank], DType::F32, device)?;
            let names = kind::factors(layer).map(|part| name_of(&layer.name, part));
            tensors.extend(names.into_iter().zip([down, up]));
        }
        let settings = Arc::new(Settings::plain(rank, 2.0 * rank as f64));
        Ok(Self { name: "the adapter".into(), tensors, settings, is_built_in: false })
    }

    /// What a [new](Self::new) one does to a layer, with these in place of its tensors.
    pub fn in_training(
        &self,
        layer: &Adaptable,
        parameters: &BTreeMap<String, Parameter>,
    ) -> Option<Adaptation> {
        let [down, up] = kind::factors(layer).map(|part| {
            let weight = parameters.get(&name_of(&layer.name, part))?.clone();
            Some(Linear { weight, bias: None })
        });
        let (_, scale) = self.settings.rank_and_scale(&layer.name);
        Some(Adaptation::Trained { down: down?, up: up?, scale })
    }

    async fn open(files: &dyn Files, device: &Device) -> Result<Self> {
        let (name, settings) = (files.name(), Arc::new(Settings::read(files).await?));
        let lacking = || {
            let advice =
                "an adapter_model.bin is a pickle, and never read, so save it again with PEFT";
            refusal_of(name, format!("it has no {WEIGHTS}; {advice}"))
        };
        let file = SafeTensors::open(files.open(WEIGHTS).await?.ok_or_else(lacking)?).await?;
        let tensors = file.refusing_f64().load_all(device).await?;
        if tensors.is_empty() {
            return Err(refusal_of(name, "it has no tensors"));
        }
        Ok(Self { name: name.into(), tensors, settings, is_built_in: false })
    }

    fn refusal(&self, problem: impl Display) -> Error {
        refusal_of(&self.name, problem)
    }

    pub fn config(&self, base: &str, layout: &Layout) -> Value {
        let layers: BTreeSet<_> =
            self.tensors.keys().filter_map(|it| it.rsplit('.').nth(2)).collect();
        // The other parts of a multimodal model have layers of the same names.
        let targets = match layout.embedding.starts_with(multimodal::BODY) {
            true => json!(format!(r".*language_model\..*\.({})", Vec::from_iter(layers).join("|"))),
            false => json!(layers),
        };
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.settings.rank,
            "lora_alpha": self.settings.alpha as u64,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": layout.is_transposed,
            "target_modules": targets,
        })
    }
}
