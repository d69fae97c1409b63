//! Loads a model by what its config.json says, and runs it.

use std::{fmt, sync::Arc};

use serde_json::Value;
use serde_path_to_error::deserialize;

use super::{
    KvCache,
    gpt2::{self, Gpt2},
    llama::{self, Llama},
    weights::Weights,
};
use crate::{
    Device, Error, Result, Shareable, Tensor,
    error::require,
    formats::{Files, read_json},
};

pub(super) trait Architecture: Shareable {
    /// From tokens [batch, count] to [batch, count, width]. The cache has room for them.
    fn hidden_states(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor>;

    fn logits(&self, hidden_states: &Tensor) -> Result<Tensor>;
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Dimensions {
    pub vocabulary: usize,
    pub context: usize,
    pub layers: usize,
    pub key_heads: usize,
    pub head_size: usize,
}

enum Config {
    Llama(Box<llama::Config>),
    Gpt2(gpt2::Config),
}

impl Config {
    async fn read(files: &dyn Files) -> Result<(Self, Value)> {
        let refuse = |problem: String| Error::Model(format!("{}: {problem}", files.name()));
        let json: Value = read_json(files, "config.json").await?.ok_or_else(|| {
            refuse("it has no config.json; name a model in the Hugging Face layout".into())
        })?;
        if !json["quantization_config"].is_null() {
            return Err(refuse(
                "its weights are quantised; use a 16- or 32-bit version of the model".into(),
            ));
        }
        let config = match json["model_type"].as_str() {
            Some("llama" | "mistral" | "qwen2" | "qwen3") => {
                deserialize(llama::with_defaults(json.clone())).map(Self::Llama)
            }
            Some("gpt2") => deserialize(&json).map(Self::Gpt2),
            _ => {
                return Err(refuse(format!(
                    "the architecture {} is not supported; choose a model whose model_type is llama, \
                     mistral, qwen2, qwen3 or gpt2",
                    json["model_type"]
                )));
            }
        };
        Ok((
            config.map_err(|error| refuse(format!("its config.json cannot be used: {error}")))?,
            json,
        ))
    }
}

/// A model that predicts the next token. Cloning it shares the weights.
#[derive(Clone)]
pub struct LanguageModel {
    architecture: Arc<dyn Architecture>,
    dimensions: Dimensions,
    end_tokens: Vec<u32>,
    device: Device,
}

impl LanguageModel {
    /// Reads `config.json` and the headers of the weights. The weights themselves stay in their
    /// files until they are needed.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let (config, json) = Config::read(files).await?;
        let generation: Value =
            read_json(files, "generation_config.json").await?.unwrap_or_default();
        let end_tokens = [&json["eos_token_id"], &generation["eos_token_id"]]
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| u32::try_from(id.as_u64()?).ok())
            .collect();

        let weights = Weights::open(files, device).await?;
        fn shared(
            (model, dimensions): (impl Architecture + 'static, Dimensions),
        ) -> (Arc<dyn Architecture>, Dimensions) {
            (Arc::new(model), dimensions)
        }
        let (architecture, dimensions) = match config {
            Config::Llama(config) => shared(Llama::load(&config, &weights)?),
            Config::Gpt2(config) => shared(Gpt2::load(&config, &weights)?),
        };
        Ok(Self { architecture, dimensions, end_tokens, device: device.clone() })
    }

    /// Checks `config.json` alone, so that weights which cannot run need not be downloaded.
    pub async fn check_config(files: &dyn Files) -> Result<()> {
        Config::read(files).await.map(drop)
    }

    /// The most tokens that it attends to.
    pub fn context_len(&self) -> usize {
        self.dimensions.context
    }

    /// The same model with a context of at most `tokens`, which bounds the cache's memory.
    #[must_use]
    pub fn limit_context(mut self, tokens: usize) -> Self {
        self.dimensions.context = self.dimensions.context.min(tokens);
        self
    }

    /// The number of logits.
    pub fn vocabulary_len(&self) -> usize {
        self.dimensions.vocabulary
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// An empty cache for `batch` sequences of equal length.
    pub fn new_cache(&self, batch: usize) -> Result<KvCache> {
        KvCache::new(&self.dimensions, batch, &self.device)
    }

    /// The logits [batch, count, vocabulary] that follow each of `tokens` [batch, count], which
    /// continue the sequences in the cache. They are lazy; only growing the cache runs at once.
    pub async fn forward(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.logits(&self.hidden_states(tokens, cache).await?)
    }

    pub(super) async fn hidden_states(
        &self,
        tokens: &Tensor,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let batch = cache.batch();
        require!(
            matches!(tokens.shape(), &[rows, _] if rows == batch),
            "forward",
            "the tokens have shape {:?}, and must be [{batch}, count] for this cache",
            tokens.shape()
        );
        let layers = self.dimensions.layers;
        require!(cache.layers().count() == layers, "forward", "the cache belongs to another model");
        let total = cache.len() + tokens.size(1)?;
        if total > self.context_len() {
            return Err(Error::Context { tokens: total, limit: self.context_len() });
        }
        cache.reserve(total).await?;
        let hidden_states = self.architecture.hidden_states(tokens, cache)?;
        cache.advance(tokens.size(1)?);
        Ok(hidden_states)
    }

    pub(super) fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.architecture.logits(hidden_states)
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LanguageModel({:?} on {})", self.dimensions, self.device)
    }
}
