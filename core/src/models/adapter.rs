//! LoRA adapters, with the names and the `adapter_config.json` of PEFT.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::weights::Adaptable;
use crate::{
    DType, Device, Error, ErrorKind, Result, Tensor,
    formats::{Files, SafeTensors, read_json},
    nn::init,
};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";

/// Settings that change what an adapter computes, unless they are null, false or empty.
const UNSUPPORTED: [&str; 7] = [
    "use_dora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
];

#[derive(Clone)]
pub(super) struct Adapter {
    pub name: String,
    pub tensors: BTreeMap<String, Tensor>,
    pub rank: usize,
    pub scale: f64,
}

/// What it adds to one linear layer.
pub(super) struct LowRank {
    down: Tensor,
    up: Tensor,
    scale: f64,
}

impl LowRank {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.linear(&self.down, None)?.mul(self.scale)?.linear(&self.up, None)
    }
}

fn names_for(layer: &Adaptable) -> [String; 2] {
    ["A", "B"].map(|part| format!("base_model.model.{}.lora_{part}.weight", layer.name))
}

fn refusal(name: &str, problem: impl std::fmt::Display) -> Error {
    ErrorKind::Model(format!("{name}: {problem}")).into()
}

impl Adapter {
    /// One that changes nothing yet. It draws from the device's generator.
    pub fn new(layers: &[Adaptable], rank: usize, device: &Device) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for layer in layers {
            let down =
                init::uniform([rank, layer.inputs], (layer.inputs as f64).sqrt().recip(), device)?;
            let up = Tensor::zeros([layer.outputs, rank], DType::F32, device)?;
            tensors.extend(names_for(layer).into_iter().zip([down, up]));
        }
        Ok(Self { name: "the adapter".into(), tensors, rank, scale: 2.0 })
    }

    pub async fn open(files: &dyn Files, device: &Device) -> Result<Self> {
        let name = files.name();
        let lacks =
            |file| refusal(name, format!("it has no {file}; name the folder of a LoRA adapter"));
        let config: Value = read_json(files, CONFIG).await?.ok_or_else(|| lacks(CONFIG))?;
        let is_set =
            |key: &&str| ![json!(null), json!(false), json!({}), json!([])].contains(&config[*key]);
        // The other ways to start an adapter change the model's own weights too.
        let start = config["init_lora_weights"].as_str();
        let is_plain = start.is_none_or(|it| ["gaussian", "eva", "orthogonal"].contains(&it));
        let unsupported = (UNSUPPORTED.into_iter().find(is_set))
            .or((config["peft_type"] != "LORA").then_some("peft_type"))
            .or((!is_plain).then_some("init_lora_weights"));
        if let Some(key) = unsupported {
            return Err(refusal(
                name,
                format!("{key} = {} is not supported; only plain LoRA is", config[key]),
            ));
        }
        let (Some(rank @ 1..), Some(alpha)) = (config["r"].as_u64(), config["lora_alpha"].as_f64())
        else {
            return Err(refusal(
                name,
                format!("its {CONFIG} needs a positive r, and a lora_alpha"),
            ));
        };
        let divisor = if is_set(&"use_rslora") { (rank as f64).sqrt() } else { rank as f64 };

        let file =
            SafeTensors::open(files.open(WEIGHTS).await?.ok_or_else(|| lacks(WEIGHTS))?).await?;
        let mut tensors = BTreeMap::new();
        for tensor in file.names() {
            tensors.insert(tensor.into(), file.load(tensor, device).await?);
        }
        Ok(Self { name: name.into(), tensors, rank: rank as usize, scale: alpha / divisor })
    }

    pub fn low_rank(&self, layer: &Adaptable) -> Result<Option<LowRank>> {
        let wanted = [[self.rank, layer.inputs], [layer.outputs, self.rank]];
        match names_for(layer).map(|name| self.tensors.get(&name).cloned()) {
            [None, None] => Ok(None),
            [Some(down), Some(up)] if [down.shape(), up.shape()] == wanted => {
                Ok(Some(LowRank { down, up, scale: self.scale }))
            }
            _ => {
                let problem = format!(
                    "{} needs a lora_A and a lora_B of shapes {wanted:?}; check that the adapter was \
                     trained for this model",
                    layer.name
                );
                Err(refusal(&self.name, problem))
            }
        }
    }

    /// No tensor may go unused.
    pub fn check_against(&self, layers: &[Adaptable]) -> Result<()> {
        let known: Vec<_> = layers.iter().flat_map(names_for).collect();
        let problem = match self.tensors.keys().find(|name| !known.contains(name)) {
            Some(name) => format!("{name} belongs to no linear layer in this model's blocks"),
            None if self.tensors.is_empty() => "it has no tensors".into(),
            None => return Ok(()),
        };
        Err(refusal(&self.name, problem))
    }

    /// `is_transposed` says that the model stores its weights as [inputs, outputs].
    pub fn config(&self, base: &str, is_transposed: bool) -> Value {
        let layers: BTreeSet<_> =
            self.tensors.keys().filter_map(|it| it.rsplit('.').nth(2)).collect();
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.rank,
            "lora_alpha": (self.scale * self.rank as f64) as u64,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": is_transposed,
            "target_modules": layers,
        })
    }
}
