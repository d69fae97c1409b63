//! Checkpoints: a model, and perhaps the state of its training, in one safetensors file.
//!
//! The model's tensors have their state-dict names. The optimizer's are named
//! `optimizer/<parameter>/<PyTorch's name>`, and the numbers are JSON under the metadata key `coracle`.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{
    ByteSource, Device, Error, Result, RngState, Tensor,
    base::{map_of, require},
    formats::{SafeTensors, Sink, append, damaged},
    nn::{Module, Parameter},
    optim::{Optimizer, OptimizerState, ParameterState},
};

const VERSION: u32 = 1;
const HEADER_KEY: &str = "coracle";
const OPTIMIZER: &str = "optimizer/";

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Header {
    version: u32,
    training: Option<Training>,
    notes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Training {
    steps: u64,
    /// As the bits of each f64, which decimal text might not give back.
    learning_rate_bits: Vec<u64>,
    parameter_steps: BTreeMap<String, u64>,
    seed: u64,
    draws: u64,
}

/// The tensors and numbers of a checkpoint. While it is held, the next optimizer step cannot work
/// in place, so drop it once it is saved.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    header: Header,
}

/// The model's name for each of the optimizer's parameters, and the device of the first.
fn names_in(model: &dyn Module, optimizer: &Optimizer) -> Result<(Vec<String>, Device)> {
    let mut names: FxHashMap<_, _> =
        model.named_parameters().into_iter().map(|(name, it)| (it.identity(), name)).collect();
    let parameters = optimizer.parameters();
    let names: Option<_> = parameters.iter().map(|it| names.remove(&it.identity())).collect();
    let names = names.ok_or_else(|| {
        Error::invalid("checkpoint", "the optimizer has a parameter that the model lacks")
    })?;
    Ok((names, parameters[0].tensor().device().clone()))
}

impl Checkpoint {
    /// A model's parameters and buffers alone. PyTorch's `load_state_dict` takes the file as it is.
    pub fn of(model: &dyn Module) -> Self {
        Self {
            tensors: model.state_dict(),
            header: Header { version: VERSION, ..Header::default() },
        }
    }

    /// A model, its optimizer, and the random generator of its device.
    pub fn of_training(model: &dyn Module, optimizer: &Optimizer) -> Result<Self> {
        let (mut checkpoint, (names, device)) = (Self::of(model), names_in(model, optimizer)?);
        let (state, mut parameter_steps) = (optimizer.state(), BTreeMap::new());
        for (name, ParameterState { steps, tensors }) in names.into_iter().zip(state.parameters) {
            for (kind, tensor) in tensors {
                checkpoint.tensors.insert(format!("{OPTIMIZER}{name}/{kind}"), tensor);
            }
            parameter_steps.insert(name, steps);
        }
        let RngState { seed, draws } = device.rng_state();
        let learning_rate_bits = state.learning_rates.iter().map(|rate| rate.to_bits()).collect();
        checkpoint.header.training =
            Some(Training { steps: state.steps, learning_rate_bits, parameter_steps, seed, draws });
        Ok(checkpoint)
    }

    /// Adds text of your own, such as the batch size.
    #[must_use]
    pub fn with_note(mut self, key: &str, text: impl ToString) -> Self {
        self.header.notes.insert(key.into(), text.to_string());
        self
    }

    /// The text that was added under a key.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.notes.get(key).map(String::as_str)
    }

    /// The file's bytes.
    pub async fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        self.write(&mut |bytes| append(&mut file, bytes)).await?;
        Ok(file)
    }

    /// Hands the file's bytes to `sink` piece by piece, so that they are never all in memory.
    pub async fn write(&self, sink: &mut Sink<'_>) -> Result<()> {
        let header = serde_json::json!(self.header).to_string();
        let metadata = map_of([("format".into(), "pt".into()), (HEADER_KEY.into(), header)]);
        let named: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        SafeTensors::write(&named, &metadata, sink).await
    }

    /// Opens a checkpoint, or any safetensors file with a state dict.
    pub async fn open(source: Arc<dyn ByteSource>, device: &Device) -> Result<Self> {
        let file = SafeTensors::open(source.clone()).await?;
        let mut header = Header { version: VERSION, ..Header::default() };
        if let Some(text) = file.metadata().get(HEADER_KEY) {
            let corrupt = |error| damaged(source.name(), error);
            let json: serde_json::Value = serde_json::from_str(text).map_err(corrupt)?;
            if json["version"] != VERSION {
                let message = format!(
                    "it is a checkpoint of version {}, which needs a newer coracle",
                    json["version"]
                );
                return Err(Error::file(source.name(), message));
            }
            header = serde_json::from_value(json).map_err(corrupt)?;
        }
        Ok(Self { tensors: file.load_all(device).await?, header })
    }

    /// The model's part.
    pub fn state_dict(&self) -> BTreeMap<String, Tensor> {
        let mut tensors = self.tensors.clone();
        tensors.retain(|name, _| !name.starts_with(OPTIMIZER));
        tensors
    }

    /// Puts the model, the optimizer and the generator back as they were. Rules and schedules are not
    /// saved, so build the optimizer as before. On an error nothing is changed.
    pub fn resume(&self, model: &dyn Module, optimizer: &mut Optimizer) -> Result<()> {
        const OP: &str = "resume";
        let training = self.header.training.as_ref().ok_or_else(|| {
            Error::invalid(
                OP,
                "the checkpoint has only weights; load them as a state dict, with no optimizer",
            )
        })?;
        let (names, device) = names_in(model, optimizer)?;
        let parameters = optimizer.parameters();
        let of = |(name, parameter): (&String, &Parameter)| {
            let prefix = format!("{OPTIMIZER}{name}/");
            let own = self.tensors.range(prefix.clone()..);
            let tensors = own.map_while(|(key, it)| Some((key.strip_prefix(&prefix)?, it)));
            let tensors =
                tensors.map(|(kind, it)| Ok((kind.into(), it.to(parameter.tensor().device())?)));
            let steps = *training.parameter_steps.get(name).ok_or_else(|| {
                let message =
                    format!("the checkpoint is that of another optimizer: it did not train {name}");
                Error::invalid(OP, message)
            })?;
            Ok(ParameterState { steps, tensors: tensors.collect::<Result<_>>()? })
        };
        let state = OptimizerState {
            steps: training.steps,
            learning_rates: training
                .learning_rate_bits
                .iter()
                .copied()
                .map(f64::from_bits)
                .collect(),
            parameters: names.iter().zip(&parameters).map(of).collect::<Result<_>>()?,
        };
        let saved = self.tensors.keys().filter(|name| name.starts_with(OPTIMIZER)).count();
        require!(
            training.parameter_steps.len() == names.len()
                && saved == state.parameters.iter().map(|it| it.tensors.len()).sum::<usize>(),
            OP,
            "the checkpoint is that of another optimizer: it trained more parameters"
        );
        let before = optimizer.state();
        optimizer.set_state(&state)?;
        if let Err(error) = model.load_state_dict(&self.state_dict()) {
            return optimizer.set_state(&before).and(Err(error));
        }
        device.set_rng_state(RngState { seed: training.seed, draws: training.draws });
        Ok(())
    }
}
