//! Sentence embeddings, as sentence-transformers makes them.

use std::{cmp::Reverse, fmt, sync::Arc};

use serde_json::Value;

use super::{
    Tokenizer,
    bert::Bert,
    config::{Config, refusal},
    weights::Weights,
};
use crate::{
    Device, Error, ErrorKind, Result, Tensor,
    formats::{Files, read_json},
};

/// The files in which sentence-transformers keeps its settings.
pub(super) const SETTINGS: [&str; 3] =
    ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"];

/// Texts run together up to so many tokens, and fewer if the budget is too small for that.
const BATCH_TOKENS: usize = 2048;
/// Texts are padded to a multiple of this, so that few programs serve all lengths.
const LENGTH_STEP: usize = 16;

#[derive(Clone, Copy, Debug)]
enum Pooling {
    Mean,
    FirstToken,
}

/// The vector of one text.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Embedding {
    /// Its length is 1, so the dot product of two is their cosine similarity.
    pub vector: Vec<f32>,
    /// Only the first [`max_tokens`](EmbeddingModel::max_tokens) of the text were read.
    pub is_truncated: bool,
}

/// A BERT model that turns texts into vectors. Cloning it shares the weights.
#[derive(Clone)]
pub struct EmbeddingModel {
    bert: Arc<Bert>,
    tokenizer: Tokenizer,
    pooling: Pooling,
    is_lower_case: bool,
    max_tokens: usize,
    width: usize,
    device: Device,
}

impl Pooling {
    fn from_settings(modules: &Value, settings: &Value) -> Result<Self, String> {
        let mut kinds =
            modules.as_array().into_iter().flatten().filter_map(|it| it["type"].as_str());
        let is_known = |kind: &&str| {
            [".Transformer", ".Pooling", ".Normalize"].iter().any(|it| kind.ends_with(it))
        };
        if let Some(kind) = kinds.find(|kind| !is_known(kind)) {
            return Err(format!("its module {kind} is not supported"));
        }
        let pools = |it: &Value| it["type"].as_str().is_some_and(|it| it.ends_with(".Pooling"));
        if settings.is_null() && modules.as_array().is_some_and(|all| all.iter().any(pools)) {
            return Err("it lacks 1_Pooling/config.json, which modules.json calls for".into());
        }
        // Older versions have a flag for each mode.
        let flags = settings.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
        let flags = flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
        let named = &settings["pooling_mode"];
        let named = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
        match flags.chain(named.iter().filter_map(Value::as_str)).collect::<Vec<_>>()[..] {
            [] | ["mean" | "mean_tokens"] => Ok(Self::Mean),
            ["cls" | "cls_token"] => Ok(Self::FirstToken),
            ref modes => Err(format!("its pooling {modes:?} is not supported; mean and cls are")),
        }
    }
}

impl EmbeddingModel {
    /// Reads the settings, the tokenizer and the headers of the weights. Without settings of
    /// sentence-transformers, it takes the mean over the tokens.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let (Config::Bert(config), _) = Config::read(files).await? else {
            let problem = "it is a model that generates text; for embeddings choose a BERT model, \
                           such as sentence-transformers/all-MiniLM-L6-v2";
            return Err(refusal(files, problem));
        };
        let mut settings = [const { Value::Null }; SETTINGS.len()];
        for (json, file) in settings.iter_mut().zip(SETTINGS) {
            *json = read_json(files, file).await?.unwrap_or_default();
        }
        let [modules, pooling, text] = &settings;
        let limit = text["max_seq_length"].as_u64().unwrap_or(u64::MAX);
        Ok(Self {
            pooling: Pooling::from_settings(modules, pooling).map_err(|it| refusal(files, it))?,
            tokenizer: Tokenizer::load(files).await?,
            bert: Arc::new(Bert::load(&config, &Weights::open(files, device).await?)?),
            is_lower_case: text["do_lower_case"] == true,
            max_tokens: limit.min(config.context() as u64) as usize,
            width: config.width(),
            device: device.clone(),
        })
    }

    /// The number of elements in a vector.
    pub fn width(&self) -> usize {
        self.width
    }

    /// How much of a text it reads.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// A vector for each text. It does not depend on the other texts, apart from rounding.
    pub async fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Embedding>> {
        let (mut embeddings, mut waiting) = (Vec::new(), Vec::new());
        for (place, text) in texts.iter().map(|text| text.as_ref().trim()).enumerate() {
            let text = if self.is_lower_case { &text.to_lowercase() } else { text };
            let (tokens, is_truncated) = self.tokenizer.encode_within(text, self.max_tokens)?;
            if tokens.is_empty() {
                return Err(Error::invalid("embed", format!("text {} has no tokens", place + 1)));
            }
            embeddings.push(Embedding { vector: Vec::new(), is_truncated });
            waiting.push((place, tokens));
        }
        // Texts of like length share a batch, so little of it is padding.
        waiting.sort_by_key(|(_, tokens)| Reverse(tokens.len()));
        let (mut waiting, mut batch_tokens) = (&waiting[..], BATCH_TOKENS);
        while let Some((_, longest)) = waiting.first() {
            let len = longest.len().next_multiple_of(LENGTH_STEP).min(self.max_tokens);
            let (batch, rest) = waiting.split_at((batch_tokens / len).clamp(1, waiting.len()));
            let pooled = self.pooled(batch, len)?;
            match pooled.to_vec::<f32>().await {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Budget { .. }) && batch.len() > 1 =>
                {
                    batch_tokens = batch.len() * len / 2
                }
                vectors => {
                    for ((place, _), vector) in batch.iter().zip(vectors?.chunks(self.width)) {
                        embeddings[*place].vector = vector.to_vec();
                    }
                    waiting = rest;
                }
            }
        }
        match embeddings.iter().flat_map(|it| &it.vector).all(|it| it.is_finite()) {
            true => Ok(embeddings),
            false => Err(super::not_finite()),
        }
    }

    fn pooled(&self, batch: &[(usize, Vec<u32>)], len: usize) -> Result<Tensor> {
        let slots = || batch.iter().flat_map(|(_, tokens)| (0..len).map(|at| tokens.get(at)));
        let tokens = slots().map(|token| token.map_or(0, |it| it.cast_signed())).collect();
        let tokens = Tensor::from_vec(tokens, [batch.len(), len], &self.device)?;
        let is_real = slots().map(|token| token.is_some()).collect();
        let is_real = Tensor::from_vec(is_real, [batch.len(), len], &self.device)?;
        let states = self.bert.hidden_states(&tokens, &is_real)?;
        let pooled = match self.pooling {
            // The sum points the same way as the mean.
            Pooling::Mean => is_real.unsqueeze(-1)?.where_cond(states, 0)?.sum(1, false)?,
            Pooling::FirstToken => states.select(1, 0)?,
        };
        pooled.normalize(2.0, 1, 1e-12)
    }
}

impl fmt::Debug for EmbeddingModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EmbeddingModel({} wide, {:?}, on {})", self.width, self.pooling, self.device)
    }
}
