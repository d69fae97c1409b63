//! Loads a model by what its config.json says, and runs it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde_json::Value;

use super::{
    KvCache,
    config::{Config, refusal},
    gpt2::Gpt2,
    llama::Llama,
    weights::Weights,
};
use crate::{
    Device, ErrorKind, Result, Shareable, Tensor,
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

/// A model that predicts the next token. Cloning it shares the weights.
#[derive(Clone)]
pub struct LanguageModel {
    architecture: Arc<dyn Architecture>,
    weights: Arc<BTreeMap<String, Tensor>>,
    dimensions: Dimensions,
    end_tokens: Vec<u32>,
    device: Device,
}

impl LanguageModel {
    /// Reads `config.json` and the headers of the weights. The weights themselves stay in their
    /// files until they are needed.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let (config, json) = Config::read(files).await?;
        if let Config::Bert(_) = config {
            return Err(refusal(files, "it is a model for embeddings, and generates no text"));
        }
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
            Config::Bert(_) => unreachable!("it was refused before its weights were opened"),
        };
        let weights = Arc::new(weights.into_named());
        Ok(Self { architecture, weights, dimensions, end_tokens, device: device.clone() })
    }

    /// The checkpoint's tensors, by name.
    pub fn weights(&self) -> &BTreeMap<String, Tensor> {
        &self.weights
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
            return Err(ErrorKind::Context { tokens: total, limit: self.context_len() }.into());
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
