//! Scores for pairs of texts, as sentence-transformers' `CrossEncoder` gives them.

use std::{fmt, sync::Arc};

use serde_json::Value;

use super::{
    SETTINGS, batches,
    modules::{Module, activation_named},
    reader::{self, Reader},
    refuse_adapter,
};
use crate::{
    Device, Error, Result, Tensor,
    formats::{Files, read_json},
    models::{
        Adapted,
        bert::{self, Batch, Bert, Kind},
        config::{Config, Warnings, refusal, warn_of_own_code},
        store::Store,
    },
    nn::{Activation, Layer, Linear},
};

/// What a cross-encoder makes of one pair.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Score {
    /// One for each of the model's [labels](CrossEncoder::labels). A reranker has one, which is higher the better the second text
    /// answers the first.
    pub values: Vec<f32>,
    /// Only [`max_tokens`](CrossEncoder::max_tokens) of the pair were read. The longer text is cut first.
    pub is_truncated: bool,
}

/// A model that reads two texts together, such as a query and a passage, and scores them. Cloning it shares the weights.
#[derive(Clone)]
pub struct CrossEncoder(Arc<Parts>);

struct Parts {
    reader: Reader,
    bert: Bert,
    /// Each layer of the classifier, with what follows it.
    layers: [(Adapted<Linear>, Activation); 2],
    labels: Vec<String>,
    /// It goes before the first text.
    prompt: String,
    warnings: Warnings,
    device: Device,
}

impl CrossEncoder {
    /// Reads the settings, the tokenizer and the headers of the weights of a BERT or a relative, `ForSequenceClassification`.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let (Config::Bert(config), json) = Config::read(files).await? else {
            return Err(refusal(
                files,
                format!(
                    "a cross-encoder must have one of the model types {}",
                    bert::TYPES.join(", ")
                ),
            ));
        };
        refuse_adapter(files).await?;
        let (modules, names) = (Module::read_all(files).await?, config.kind.names());
        let (settings, reading) = match modules {
            Some(_) => (
                read_json(files, SETTINGS).await?.unwrap_or_default(),
                reader::settings(files).await?.0,
            ),
            None => (Value::Null, Value::Null),
        };
        let is_embedder = || {
            refusal(
                files,
                "it is no cross-encoder, since it has no classifier; for vectors use coracle embed, EmbeddingModel or loadEmbeddingModel",
            )
        };
        if modules.is_some_and(|it| it.len() > 1) {
            return Err(is_embedder());
        }
        let reader = Reader::load(files, &reading, config.context(), reader::SCORING).await?;
        let weights = Store::open(files, &json, device).await?;
        let [pooler, classifier] = names.classifier.map(|it| weights.root().at(it));
        if !classifier.has("weight") {
            return Err(is_embedder());
        }

        let (labels, width, mut warnings) = (labels(&json), config.width(), Warnings::default());
        let classes = [
            &settings["activation_fn"],
            &json["sentence_transformers"]["activation_fn"],
            &json["sbert_ce_default_activation_function"],
        ];
        let activation = match classes.into_iter().find_map(Value::as_str) {
            Some(class) => activation_named(class).map_err(|it| refusal(files, it))?,
            None if labels.len() == 1 => Activation::Sigmoid,
            None => Activation::Identity,
        };
        let between =
            if config.kind == Kind::DistilBert { Activation::Relu } else { Activation::Tanh };
        let layers = [
            (pooler.linear(width, width, true)?, between),
            (classifier.linear(width, labels.len(), true)?, activation),
        ];
        let bert = Bert::load(&config, &weights.root())?;
        warn_of_own_code(files, &json, &mut warnings);
        weights.warn_of_unused(&mut warnings);
        let prompt = settings["default_prompt_name"]
            .as_str()
            .and_then(|it| settings["prompts"][it].as_str());
        let (prompt, device) = (prompt.unwrap_or_default().into(), device.clone());
        Ok(Self(Arc::new(Parts { reader, bert, layers, labels, prompt, warnings, device })))
    }

    /// The name of each of a score's values.
    pub fn labels(&self) -> &[String] {
        &self.0.labels
    }

    /// How much of a pair it reads.
    pub fn max_tokens(&self) -> usize {
        self.0.reader.max_tokens
    }

    /// What is doubtful about its files. Each was also logged.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings.0
    }

    /// A score for each pair. It does not depend on the other pairs, apart from rounding.
    pub async fn score(&self, pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Vec<Score>> {
        let (Parts { reader, prompt, device, .. }, mut texts) = (&*self.0, Vec::new());
        for (place, (first, second)) in pairs.iter().enumerate() {
            texts.push(reader.tokens(&[prompt, first.as_ref()].concat(), Some(second.as_ref()))?);
            if texts[place].tokens.is_empty() {
                return Err(Error::invalid("score", format!("pair {} has no tokens", place + 1)));
            }
        }
        let rows =
            batches::rows(&texts, reader.max_tokens, device, |_, batch| self.values(batch)).await?;
        Ok(rows
            .into_iter()
            .zip(&texts)
            .map(|(values, it)| Score { values, is_truncated: it.is_truncated })
            .collect())
    }

    fn values(&self, batch: &Batch) -> Result<Tensor> {
        let first = self.0.bert.hidden_states(batch)?.select(1, 0)?;
        self.0
            .layers
            .iter()
            .try_fold(first, |x, (layer, activation)| activation.forward(&layer.forward(&x)?))
    }
}

/// transformers leaves them out of a config if they are its usual two.
fn labels(config: &Value) -> Vec<String> {
    let named = &config["id2label"];
    let count = named
        .as_object()
        .map(|it| it.len())
        .or(config["num_labels"].as_u64().map(|it| it.min(1 << 16) as usize));
    (0..count.unwrap_or(2))
        .map(|at| named[at.to_string()].as_str().map_or_else(|| format!("LABEL_{at}"), Into::into))
        .collect()
}

impl fmt::Debug for CrossEncoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CrossEncoder({:?}, on {})", self.0.labels, self.0.device)
    }
}
