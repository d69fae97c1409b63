//! The families of language models, a file each, and the list in which loading looks them up.

mod gpt2;
mod llama;

use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;

use super::{Architecture, GgufForm, Weights, architecture::Network, config::parse};
use crate::{ErrorKind, Result};

const BUILT_IN: &[Family] = &[Family::of::<llama::Llama>(), Family::of::<gpt2::Gpt2>()];

static REGISTERED: Mutex<Vec<Family>> = Mutex::new(Vec::new());

/// Lets this process load, download and quantise the models of a family of your own. It takes the
/// place of any earlier family with the same model types.
pub fn register<A: Architecture>() {
    let mut registered = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner);
    registered.retain(|it| it.model_types != A::MODEL_TYPES);
    registered.insert(0, Family::of::<A>());
}

/// An [`Architecture`] as a value.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub model_types: &'static [&'static str],
    pub windowed_types: &'static [&'static str],
    pub gguf: &'static [GgufForm],
    /// Says what is wrong with a config.json.
    pub check: fn(&Value) -> Result<(), String>,
    pub load: fn(&Value, &Weights<'_>) -> Result<Arc<dyn Network>>,
}

fn config_of<A: Architecture>(json: &Value) -> Result<A::Config, String> {
    parse("config.json", &A::complete_config(json.clone()))
}

impl Family {
    const fn of<A: Architecture>() -> Self {
        Self {
            model_types: A::MODEL_TYPES,
            windowed_types: A::WINDOWED_TYPES,
            gguf: A::GGUF,
            check: |json| config_of::<A>(json).map(drop),
            load: |json, weights| {
                let config = config_of::<A>(json).map_err(ErrorKind::Model)?;
                Ok(Arc::new(A::load(&config, weights)?))
            },
        }
    }

    /// Those that prevail come first.
    pub fn all() -> Vec<Self> {
        [&REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)[..], BUILT_IN].concat()
    }
}
