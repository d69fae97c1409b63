//! The families of language models, a file each, and the list in which loading looks them up.

mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod ministral3;
mod mixtral;
mod parts;
mod phi3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;

use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;

pub(super) use self::gemma3::rope_config as gemma_rope;
use self::parts::Model;
use super::{Architecture, GgufForm, Weights, architecture::Network, config::parse, multimodal};
use crate::{ErrorKind, Result};

const BUILT_IN: &[Family] = &[
    Family::of::<Model<llama::Llama>>(),
    Family::of::<gpt2::Gpt2>(),
    Family::of::<Model<gemma3::Gemma3>>(),
    Family::of::<Model<gemma4::Gemma4>>(),
    Family::of::<Model<gpt_oss::GptOss>>(),
    Family::of::<Model<granite::Granite>>(),
    Family::of::<Model<lfm2::Lfm2>>(),
    Family::of::<Model<ministral3::Ministral3>>(),
    Family::of::<Model<mixtral::Mixtral>>(),
    Family::of::<Model<phi3::Phi3>>(),
    Family::of::<Model<qwen3_moe::Qwen3Moe>>(),
    Family::of::<Model<qwen3_5::Qwen35>>(),
    Family::of::<Model<smollm3::SmolLm3>>(),
];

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
    pub honoured_keys: &'static [&'static str],
    pub gguf: &'static [GgufForm],
    /// Fills in the defaults of a config.json.
    pub complete: fn(Value) -> Value,
    /// Says what is wrong with a config.json.
    pub check: fn(&Value) -> Result<(), String>,
    pub load: fn(&Value, &Weights<'_>) -> Result<Arc<dyn Network>>,
}

fn config_of<A: Architecture>(json: &Value) -> Result<A::Config, String> {
    parse("config.json", &A::complete_config(multimodal::text_config(json).into_owned()))
}

impl Family {
    const fn of<A: Architecture>() -> Self {
        Self {
            model_types: A::MODEL_TYPES,
            windowed_types: A::WINDOWED_TYPES,
            honoured_keys: A::HONOURED_KEYS,
            gguf: A::GGUF,
            complete: A::complete_config,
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
