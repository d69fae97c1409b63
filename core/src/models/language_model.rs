//! Loads a model by what its config.json says, and runs it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde_json::Value;

use super::{
    Dimensions, KvCache,
    adapter::{self, Adapter},
    cache::CHUNK,
    config::{Config, Warnings, items, refusal, refuse_classifier, warn_of_own_code},
    decoder::Decoder,
    families::Family,
    generation::Generation,
    mixture::Mixture,
    multimodal,
    pass::Pass,
    store::{Layout, Store},
    weights::Adaptable,
};
use crate::{DType, Device, DeviceKind, ErrorKind, Result, Tensor, eval, formats::Files, require};

/// The key under which the config of a quantised copy has the name of its original.
pub(super) const ORIGINAL: &str = "coracle_original";

/// A large GPU needs so many tokens at once to be busy.
const MAX_PROMPT_CHUNK: usize = 2048;
/// The budget that allows one of them. The activations of the largest models take a tenth of that.
const BUDGET_PER_TOKEN: u64 = 4 << 20;

/// A model that predicts the next token. Cloning it shares the weights.
#[derive(Clone)]
pub struct LanguageModel {
    pub(super) architecture: Arc<Decoder>,
    pub(super) layout: Arc<Layout>,
    pub(super) blueprint: Arc<Blueprint>,
    pub(super) weights: Arc<BTreeMap<String, Tensor>>,
    /// The tensors of a multimodal checkpoint that text does not need.
    pub(super) set_aside: Arc<BTreeMap<String, Tensor>>,
    pub(super) adapter: Option<Arc<Adapter>>,
    pub(super) expert_helper: Option<(Device, usize)>,
    pub(super) dimensions: Dimensions,
    pub(super) generation: Arc<Generation>,
    pub(super) known_as: Arc<str>,
    pub(super) warnings: Warnings,
    pub(super) device: Device,
    pub(super) block_devices: Arc<[Device]>,
    /// Only its clones and splits share it.
    pub(super) identity: Arc<()>,
}

/// What it takes to build the same model on other tensors.
pub(super) struct Blueprint {
    pub name: String,
    pub json: Value,
    pub family: Family,
}

impl Blueprint {
    pub fn with_json(&self, json: Value) -> Result<Self> {
        (self.family.check)(&json).map_err(ErrorKind::Model)?;
        Ok(Self { name: self.name.clone(), json, family: self.family })
    }

    /// A key that has transformers' cache forget older tokens, though the model's attention knows
    /// nothing of it, and the length up to which that changes nothing.
    fn stray_window(&self) -> Option<(&'static str, usize)> {
        let json = multimodal::text_config(&self.json);
        let types = items(&json["layer_types"]);
        let may_slide = types.is_empty() || types.iter().any(|it| it != "full_attention");
        let has_no_window = !self.family.windowed_types.iter().any(|it| json["model_type"] == *it);
        let mut keys = ["sliding_window", "attention_chunk_size"].into_iter();
        keys.find_map(|key| Some((key, usize::try_from(json[key].as_u64()?).ok()?)))
            .filter(|&(_, tokens)| has_no_window && may_slide && tokens > 0)
    }

    pub fn build(&self, store: &Store) -> Result<Arc<Decoder>> {
        let network = (self.family.load)(&self.json, &store.root())?;
        let dimensions = network.dimensions();
        require!(
            dimensions.layers > 0 && dimensions.vocabulary > 0,
            "load",
            "a model needs a block and a vocabulary, and has {dimensions:?}"
        );
        require!(
            !store.layout.borrow().head.is_empty(),
            "load",
            "an architecture must call Weights::embedding_and_head"
        );
        Decoder::new(network, Mixture::of(store)).map(Arc::new)
    }
}

impl LanguageModel {
    /// Reads `config.json`, `generation_config.json` and the headers of the weights. The weights
    /// themselves stay in their files until they are needed. An adapter among the files is applied.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let (config, json) = Config::read(files).await?;
        refuse_classifier(files, &json)?;
        let Config::Language(family) = config else {
            return Err(refusal(files, "it is a model for embeddings, and generates no text"));
        };
        Self::load_as(family, json, files, device, true).await
    }

    /// Unless it `needs_head`, its checkpoint may lack one.
    pub(super) async fn load_as(
        family: Family,
        mut json: Value,
        files: &dyn Files,
        device: &Device,
        needs_head: bool,
    ) -> Result<Self> {
        let mut warnings = Warnings::default();
        warn_of_own_code(files, &json, &mut warnings);
        let generation = Arc::new(
            Generation::read(files, &multimodal::text_config(&json), &mut warnings).await?,
        );
        let original = json.as_object_mut().and_then(|it| it.remove(ORIGINAL));
        let known_as = original.as_ref().and_then(Value::as_str).unwrap_or(files.name()).into();

        let mut weights = Store::open(files, &json, device).await?;
        let set_aside = Arc::new(weights.keep_to_text());
        weights.needs_head = needs_head;
        // The weights are no longer as that says.
        json.as_object_mut().and_then(|it| it.remove("quantization_config"));
        let blueprint = Arc::new(Blueprint { name: files.name().into(), json, family });
        let architecture = blueprint.build(&weights)?;
        let mut dimensions = architecture.dimensions();
        weights.warn_of_unused(&mut warnings);
        if let Some((key, tokens)) = blueprint.stray_window().filter(|it| it.1 < dimensions.context)
        {
            let doubt = format!(
                "its architecture has no {key}, so the context is limited to those {tokens} tokens"
            );
            warnings.add(files.name(), doubt);
            dimensions.context = tokens;
        }
        let model = Self {
            architecture,
            layout: Arc::new(weights.layout.take()),
            blueprint,
            weights: Arc::new(weights.into_named()),
            set_aside,
            adapter: None,
            expert_helper: None,
            dimensions,
            generation,
            known_as,
            warnings,
            device: device.clone(),
            block_devices: vec![device.clone(); dimensions.layers].into(),
            identity: Arc::default(),
        };
        if needs_head && adapter::is_among(files).await? {
            model.with_own_adapter(files).await
        } else {
            Ok(model)
        }
    }

    /// The same model on other tensors, and the layers of it that could take an adapter.
    pub(super) fn rebuilt(
        &self,
        named: BTreeMap<String, Tensor>,
        adapter: Option<Adapter>,
    ) -> Result<(Self, Vec<Adaptable>)> {
        let weights = Store::of(&self.blueprint.name, named, adapter.clone());
        let (architecture, layers) = (self.blueprint.build(&weights)?, weights.adaptable.take());
        let (weights, adapter) = (Arc::new(weights.into_named()), adapter.map(Arc::new));
        Ok((
            Self { architecture, weights, adapter, identity: Arc::default(), ..self.clone() },
            layers,
        ))
    }

    /// The names of the checkpoint's tensors that it does not read.
    pub(super) fn unused_weights(&self) -> Result<Vec<String>> {
        let store = Store::of(&self.blueprint.name, self.weights().clone(), None);
        self.blueprint.build(&store)?;
        Ok(store.unused().into_iter().cloned().collect())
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

    /// A longer prompt runs in chunks of so many tokens, which bounds its activations. That is 256, or on
    /// a hardware GPU up to 2,048, as its budget allows.
    pub fn prompt_chunk_len(&self) -> usize {
        let allowed = |device: &Device| {
            let budget =
                device.stats().budget.filter(|_| device.info().kind < DeviceKind::SoftwareGpu);
            (budget.unwrap_or(0) / BUDGET_PER_TOKEN).clamp(CHUNK as u64, MAX_PROMPT_CHUNK as u64)
        };
        1 << self.block_devices.iter().map(allowed).fold(allowed(&self.device), u64::min).ilog2()
    }

    /// The number of logits.
    pub fn vocabulary_len(&self) -> usize {
        self.dimensions.vocabulary
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.generation.end_tokens
    }

    /// The same model, with replies that end at these tokens too.
    #[must_use]
    pub fn with_end_tokens(mut self, tokens: &[u32]) -> Self {
        let known = &mut Arc::make_mut(&mut self.generation).end_tokens;
        for &token in tokens {
            known.extend((!known.contains(&token)).then_some(token));
        }
        self
    }

    /// The most tokens that its files allow in a reply to a prompt of this length, if they say.
    /// It is the limit for a caller that has none of its own. A `max_length` that the prompt has
    /// reached already is passed over, with a warning in the log.
    pub fn max_reply_len(&self, prompt_len: usize) -> Option<usize> {
        self.generation.max_reply_len(prompt_len)
    }

    /// The most tokens that its files allow in a prompt and its reply together, if they say.
    pub fn max_total_len(&self) -> Option<usize> {
        self.generation.max_total_len()
    }

    /// What is doubtful about its files or its adapter. Each was also logged.
    pub fn warnings(&self) -> &[String] {
        &self.warnings.0
    }

    /// The same model under another path or hub id than that of its files. The base that an adapter
    /// names is compared with it.
    #[must_use]
    pub fn known_as(self, name: &str) -> Self {
        Self { known_as: name.into(), ..self }
    }

    /// Where it takes tokens and gives logits. Unless it is [`split`](Self::split), all of it runs there.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// An empty cache for `batch` sequences of equal length.
    pub fn new_cache(&self, batch: usize) -> Result<KvCache> {
        let largest = self.weights.values().max_by_key(|it| it.numel());
        let weights = largest.map_or(DType::F32, Tensor::dtype);
        KvCache::new(&self.architecture.plan, weights, batch, &self.block_devices)
    }

    /// The logits [batch, count, vocabulary] that follow each of `tokens` [batch, count], which
    /// continue the sequences in the cache. They are lazy; only growing the cache runs at once.
    ///
    /// With an activated LoRA, the tokens are read, and must hold its invocation.
    pub async fn forward(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        let batch = cache.batch();
        require!(
            matches!(tokens.shape(), &[rows, _] if rows == batch),
            "forward",
            "the tokens have shape {:?}, and must be [{batch}, count] for this cache",
            tokens.shape()
        );
        require!(
            cache.plan == self.architecture.plan,
            "forward",
            "the cache belongs to another model"
        );
        let (len, count) = (cache.len(), tokens.size(1)?);
        self.check_context(len + count)?;
        if cache.plan.is_forgetful() {
            self.recall(cache, len + count).await?;
            cache.history.push(tokens.clone());
        }
        cache.reserve(count, len + count).await?;
        self.logits_of(tokens, cache).await
    }

    /// Runs those earlier tokens again that a cache cannot go on from, to a sequence of `total`.
    async fn recall(&self, cache: &mut KvCache, total: usize) -> Result<()> {
        let len = cache.len();
        cache.rewind(total)?;
        if cache.len() == len && cache.history.iter().map(|it| it.shape()[1]).sum::<usize>() == len
        {
            return Ok(());
        }
        let tokens = Tensor::cat(&cache.history, 1)?.narrow(1, 0, len)?;
        cache.history = vec![tokens.clone()];
        require!(
            cache.len() == len || !self.has_invocation(),
            "forward",
            "with an activated LoRA this cache cannot go back so far; use a new one"
        );
        self.remember(&tokens.narrow(1, cache.len() as isize, len - cache.len())?, cache, total)
            .await
    }

    /// Runs tokens [batch, count] for the cache alone, a chunk at a time. Their sequences are to have `total`.
    pub(super) async fn remember(
        &self,
        tokens: &Tensor,
        cache: &mut KvCache,
        total: usize,
    ) -> Result<()> {
        for chunk in tokens.split(self.prompt_chunk_len(), 1)?.iter().filter(|it| it.numel() > 0) {
            cache.reserve(chunk.size(1)?, total).await?;
            self.hidden_states(chunk, Some(cache))?;
            eval(&cache.tensors().collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    pub(super) fn check_context(&self, tokens: usize) -> Result<()> {
        super::check_context(tokens, self.context_len())
    }

    /// From tokens [batch, count] to [batch, count, width]. The cache has room for them.
    pub(super) fn hidden_states(
        &self,
        tokens: &Tensor,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        Pass::new(self, cache, tokens.size(1)?)?.run(
            &**self.architecture,
            tokens,
            &self.block_devices,
        )
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LanguageModel({:?} on {})", self.dimensions, self.device)
    }
}
