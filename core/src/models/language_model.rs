//! Loads a model by what its config.json says, and runs it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde_json::Value;

use super::{
    KvCache,
    adapter::Adapter,
    cache::CHUNK,
    config::{Config, refusal},
    gpt2::Gpt2,
    llama::Llama,
    pass::Pass,
    weights::{Adaptable, Weights},
};
use crate::{
    Device, ErrorKind, Result, Shareable, Tensor,
    error::require,
    formats::{Files, read_json},
};

pub(super) trait Architecture: Shareable {
    /// From tokens [batch, count] to [batch, count, width]. The caches have room for them.
    fn hidden_states(&self, tokens: &Tensor, pass: &mut Pass<'_>) -> Result<Tensor>;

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
    pub(super) architecture: Arc<dyn Architecture>,
    pub(super) blueprint: Arc<Blueprint>,
    pub(super) weights: Arc<BTreeMap<String, Tensor>>,
    pub(super) adapter: Option<Arc<Adapter>>,
    pub(super) dimensions: Dimensions,
    pub(super) end_tokens: Vec<u32>,
    pub(super) device: Device,
    pub(super) block_devices: Arc<[Device]>,
}

/// What it takes to build the same model on other tensors.
pub(super) struct Blueprint {
    pub name: String,
    pub json: Value,
    config: Config,
}

impl Blueprint {
    fn build(&self, weights: &Weights) -> Result<(Arc<dyn Architecture>, Dimensions)> {
        fn shared(
            (model, dimensions): (impl Architecture + 'static, Dimensions),
        ) -> (Arc<dyn Architecture>, Dimensions) {
            (Arc::new(model), dimensions)
        }
        match &self.config {
            Config::Llama(config) => Llama::load(config, weights).map(shared),
            Config::Gpt2(config) => Gpt2::load(config, weights).map(shared),
            Config::Bert(_) => unreachable!("it was refused before its weights were opened"),
        }
    }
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

        let blueprint = Arc::new(Blueprint { name: files.name().into(), json, config });
        let weights = Weights::open(files, device).await?;
        let (architecture, dimensions) = blueprint.build(&weights)?;
        let (weights, device) = (Arc::new(weights.into_named()), device.clone());
        let block_devices = vec![device.clone(); dimensions.layers].into();
        Ok(Self {
            architecture,
            blueprint,
            weights,
            adapter: None,
            dimensions,
            end_tokens,
            device,
            block_devices,
        })
    }

    /// The same model with a LoRA adapter, from a folder such as PEFT and `coracle finetune` write.
    pub async fn with_adapter(&self, files: &dyn Files) -> Result<Self> {
        let mut adapter = Adapter::open(files, &self.device).await?;
        adapter.tensors = self.placed(&adapter.tensors)?;
        Ok(self.rebuilt((*self.weights).clone(), Some(adapter))?.0)
    }

    /// The same model on other tensors, and the layers of it that could take an adapter.
    pub(super) fn rebuilt(
        &self,
        named: BTreeMap<String, Tensor>,
        adapter: Option<Adapter>,
    ) -> Result<(Self, Vec<Adaptable>)> {
        let weights = Weights::of(&self.blueprint.name, named, adapter.clone());
        let (architecture, layers) = (self.blueprint.build(&weights)?.0, weights.adaptable.take());
        adapter.iter().try_for_each(|adapter| adapter.check_against(&layers))?;
        let (weights, adapter) = (Arc::new(weights.into_named()), adapter.map(Arc::new));
        Ok((Self { architecture, weights, adapter, ..self.clone() }, layers))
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

    /// Where it takes tokens and gives logits. Unless it is [`split`](Self::split), all of it runs there.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// An empty cache for `batch` sequences of equal length.
    pub fn new_cache(&self, batch: usize) -> Result<KvCache> {
        KvCache::new(&self.dimensions, batch, &self.block_devices)
    }

    /// The logits [batch, count, vocabulary] that follow each of `tokens` [batch, count], which
    /// continue the sequences in the cache. They are lazy; only growing the cache runs at once.
    pub async fn forward(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let batch = cache.batch();
        require!(
            matches!(tokens.shape(), &[rows, _] if rows == batch),
            "forward",
            "the tokens have shape {:?}, and must be [{batch}, count] for this cache",
            tokens.shape()
        );
        let layers = self.dimensions.layers;
        require!(cache.layers() == layers, "forward", "the cache belongs to another model");
        let count = tokens.size(1)?;
        self.check_context(cache.len() + count)?;
        cache.reserve((cache.len() + count).next_multiple_of(CHUNK)).await?;
        let pass = Pass { sequences: vec![(Some(cache), count)] };
        self.architecture.logits(&self.hidden_states(tokens, pass)?)
    }

    pub(super) fn check_context(&self, tokens: usize) -> Result<()> {
        let limit = self.context_len();
        if tokens > limit { Err(ErrorKind::Context { tokens, limit }.into()) } else { Ok(()) }
    }

    pub(super) fn hidden_states(&self, tokens: &Tensor, mut pass: Pass<'_>) -> Result<Tensor> {
        let hidden_states = self.architecture.hidden_states(tokens, &mut pass)?;
        pass.finish();
        hidden_states.to(&self.device)
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LanguageModel({:?} on {})", self.dimensions, self.device)
    }
}
