//! LoRA adapters and their relatives, with the names and the `adapter_config.json` of PEFT.

mod apply;
mod base;
mod change;
mod experts;
mod invocation;
mod kind;
mod low_rank;
mod merge;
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

pub use self::tokenizer::WithAdapter;
pub(super) use base::short_name;
pub(super) use change::Change;
pub use merge::Merged;
pub(super) use merge::describe;
use serde_json::{Value, json};
use settings::Settings;

use super::{
    adapted::Adaptation, config::refusal_of, multimodal, placement::block_of, store::Layout,
    weights::Adaptable,
};
use crate::{
    DType, Device, Error, Result, Tensor,
    formats::{Files, SafeTensors},
    nn::{Dropout, Linear, Parameter, init},
    require,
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
    /// What drops its inputs in training, and the share of those.
    pub dropout: Option<(Arc<Dropout>, f64)>,
}

/// The settings of a new LoRA adapter.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    dropout: f64,
    targets: Vec<String>,
}

impl Lora {
    /// For every linear layer of the blocks, with an alpha of twice the rank and no dropout.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, dropout: 0.0, targets: Vec::new() }
    }

    /// The adapter's change is scaled by this over the rank.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The share of the adapter's inputs that training drops.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Keeps it to the layers of these names, such as `q_proj`.
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: targets.into_iter().map(Into::into).collect(), ..self }
    }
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
    pub fn new(layers: &[Adaptable], lora: &Lora, device: &Device) -> Result<Self> {
        let &Lora { rank, alpha, dropout, ref targets } = lora;
        require!(rank > 0, "finetune", "the rank of an adapter must be positive");
        require!(
            alpha > 0.0 && alpha.is_finite(),
            "finetune",
            "LoRA's alpha is {alpha}, and must be above 0"
        );
        require!(
            (0.0..1.0).contains(&dropout),
            "finetune",
            "LoRA's dropout is {dropout}, and must be from 0 to below 1"
        );
        let open = layers
            .iter()
            .filter(|it| !(it.is_embedding || it.is_router) && block_of(&it.name).is_some());
        let own_name =
            |layer: &Adaptable| layer.name.rsplit('.').next().unwrap_or_default().to_owned();
        let known: BTreeSet<_> = open.clone().map(own_name).collect();
        if let Some(target) = targets.iter().find(|&it| !known.contains(it)) {
            let known = Vec::from_iter(known).join(", ");
            return Err(Error::invalid(
                "finetune",
                format!("the model's blocks have no layer {target:?}, but {known}"),
            ));
        }
        let mut tensors = BTreeMap::new();
        for layer in open.filter(|it| targets.is_empty() || targets.contains(&own_name(it))) {
            let [outputs, inputs] = layer.shape();
            let down = init::uniform([rank, inputs], (inputs as f64).sqrt().recip(), device)?;
            let up = Tensor::zeros([outputs, rank], DType::F32, device)?;
            let names = kind::factors(layer).map(|part| name_of(&layer.name, part));
            tensors.extend(names.into_iter().zip([down, up]));
        }
        let settings = Arc::new(Settings::plain(rank, alpha));
        let dropout = (dropout > 0.0).then(|| (Arc::new(Dropout::new(dropout)), dropout));
        Ok(Self { name: "the adapter".into(), tensors, settings, is_built_in: false, dropout })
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
        Some(Adaptation::Trained {
            down: down?,
            up: up?,
            scale,
            dropout: self.dropout.as_ref().map(|it| it.0.clone()),
        })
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
        Ok(Self { name: name.into(), tensors, settings, is_built_in: false, dropout: None })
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
        let alpha = self.settings.alpha;
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.settings.rank,
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) },
            "lora_dropout": self.dropout.as_ref().map_or(0.0, |it| it.1),
            "bias": "none",
            "fan_in_fan_out": layout.is_transposed,
            "target_modules": targets,
        });
        config.sort_all_objects();
        config
    }
}
