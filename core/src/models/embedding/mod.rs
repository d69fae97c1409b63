//! Sentence embeddings, as sentence-transformers makes them.

mod batches;
mod cross;
mod modules;
mod pooling;
mod reader;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    num::NonZeroUsize,
    sync::{Arc, Mutex, PoisonError},
};

use batches::Text;
pub use cross::{CrossEncoder, Score};
use modules::{Module, Stage};
use pooling::Pooling;
use reader::Reader;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    LanguageModel, adapter,
    bert::{Batch, Bert},
    config::{
        Config, Warnings, classifier_refusal, parse, refusal, refuse_classifier, warn_of_own_code,
    },
    store::Store,
};
use crate::{
    Device, Error, ErrorKind, Result, Tensor,
    formats::{Files, read_json},
};

const SETTINGS: &str = "config_sentence_transformers.json";
const USUAL_POOLING: &str = "1_Pooling/config.json";

/// The files of sentence-transformers that are read if they are there.
pub(super) async fn files_read(files: &dyn Files) -> Result<Vec<&'static str>> {
    let Some(modules) = Module::read_all(files).await? else {
        return Ok(vec![modules::FILE, USUAL_POOLING]);
    };
    let mut listed = [&[modules::FILE, SETTINGS], reader::settings(files).await?.1].concat();
    // Models share a handful of such names, and each is kept once.
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    for file in modules.iter().flat_map(Module::files) {
        let name = names.get(file.as_str()).copied().unwrap_or_else(|| file.leak());
        names.insert(name);
        listed.push(name);
    }
    Ok(listed)
}

#[derive(Default, Deserialize)]
struct Settings {
    model_type: Option<String>,
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<NonZeroUsize>,
}

impl Settings {
    async fn read(files: &dyn Files) -> Result<Self> {
        let Some(json) = read_json(files, SETTINGS).await? else { return Ok(Self::default()) };
        let settings: Self = parse(SETTINGS, &json).map_err(|it| refusal(files, it))?;
        match settings.model_type.as_deref() {
            None | Some("SentenceTransformer") => Ok(settings),
            Some(kind @ "CrossEncoder") => Err(classifier_refusal(files, kind)),
            Some(kind) => Err(refusal(
                files,
                format!("the model_type {kind:?} in its {SETTINGS} is not supported"),
            )),
        }
    }
}

/// The vector of one text.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Embedding {
    /// Its length is 1 if the model's files say so, or the model is
    /// [`normalized`](EmbeddingModel::normalized).
    pub vector: Vec<f32>,
    /// Only [`max_tokens`](EmbeddingModel::max_tokens) of the text were read.
    pub is_truncated: bool,
    /// How many tokens were read.
    pub tokens: usize,
}

/// A model that turns texts into vectors. Cloning it shares the weights.
#[derive(Clone)]
pub struct EmbeddingModel {
    parts: Arc<Parts>,
    /// It goes before each text.
    prompt: String,
    is_normalized: bool,
}

struct Parts {
    reader: Reader,
    body: Body,
    pooling: Pooling,
    stages: Vec<Stage>,
    width: usize,
    prompts: BTreeMap<String, Option<String>>,
    warnings: Warnings,
    device: Device,
}

/// What gives each token its state.
enum Body {
    Encoder(Bert),
    /// A token sees only those before it, and so none of the padding.
    Decoder(LanguageModel),
}

impl Body {
    fn states(&self, batch: &Batch) -> Result<Tensor> {
        match self {
            Self::Encoder(bert) => bert.hidden_states(batch),
            Self::Decoder(model) => {
                model.architecture.features(&model.hidden_states(&batch.tokens, None)?)
            }
        }
    }
}

async fn refuse_adapter(files: &dyn Files) -> Result<()> {
    match adapter::is_among(files).await? {
        true => Err(refusal(
            files,
            format!("its {} is not supported; merge that adapter", adapter::CONFIG),
        )),
        false => Ok(()),
    }
}

impl EmbeddingModel {
    /// Reads the settings, the tokenizer and the headers of the weights. Without a `modules.json`,
    /// it takes the mean over the tokens, or the last token of a model that was saved to generate text.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let (config, json) = Config::read(files).await?;
        let (mut warnings, has_modules) =
            (Warnings::default(), files.open(modules::FILE).await?.is_some());
        // A model with modules may have been a classifier once, and still say so.
        let (settings, reading) = if has_modules {
            (Settings::read(files).await?, reader::settings(files).await?.0)
        } else {
            refuse_classifier(files, &json)?;
            Default::default()
        };
        refuse_adapter(files).await?;
        if !has_modules && files.open(USUAL_POOLING).await?.is_some() {
            let doubt =
                format!("its {USUAL_POOLING} is not used, since it has no {}", modules::FILE);
            warnings.add(files.name(), doubt);
        }

        let modules = Module::read_all(files).await?;
        modules.iter().try_for_each(|modules| Module::check_order(modules, files))?;
        let modules = modules.unwrap_or_default();
        let generates = (json["architectures"][0].as_str())
            .map_or(matches!(config, Config::Language(_)), |it| it.ends_with("ForCausalLM"));
        let pooling = match modules.get(1) {
            Some(module) => module.settings(files).await?,
            // A GGUF file may say.
            None if !json["pooling_mode"].is_null() => json.clone(),
            None if generates => json!({ "pooling_mode": "lasttoken" }),
            None => Value::Null,
        };
        let pooling = Pooling::of(&pooling).map_err(|it| refusal(files, it))?;
        let (body, reader, state_width) = match config {
            Config::Bert(config) => {
                let reader =
                    Reader::load(files, &reading, config.context(), reader::EMBEDDING).await?;
                let weights = Store::open(files, &json, device).await?;
                if !has_modules
                    && json["architectures"].is_null()
                    && weights.has("classifier.weight")
                {
                    return Err(classifier_refusal(files, "classifier.weight"));
                }
                let bert = Bert::load(&config, &weights.root())?;
                warn_of_own_code(files, &json, &mut warnings);
                weights.warn_of_unused(&mut warnings);
                (Body::Encoder(bert), reader, config.width())
            }
            Config::Language(family) => {
                let model = LanguageModel::load_as(family, json, files, device, false).await?;
                let reader =
                    Reader::load(files, &reading, model.context_len(), reader::EMBEDDING).await?;
                warnings.0.extend_from_slice(model.warnings());
                // That only builds the graph.
                let states =
                    model.hidden_states(&Tensor::from_vec(vec![0], [1, 1], device)?, None)?;
                let width = model.architecture.features(&states)?.size(-1)?;
                (Body::Decoder(model), reader, width)
            }
        };
        let (mut stages, mut width) = (Vec::new(), pooling.parts() * state_width);
        for module in modules.iter().skip(2) {
            stages.extend(Stage::load(module, files, &mut width, device).await?);
        }

        // Every model takes these two names, as in sentence-transformers.
        let mut prompts = BTreeMap::from(["query", "document"].map(|it| (it.into(), None)));
        prompts.extend(settings.prompts.unwrap_or_default());
        let width = settings.truncate_dim.map_or(width, |it| it.get().min(width));
        let device = device.clone();
        let parts =
            Arc::new(Parts { reader, body, pooling, stages, width, prompts, warnings, device });
        let model = Self { parts, prompt: String::new(), is_normalized: false };
        settings.default_prompt_name.iter().try_fold(model, |model, name| model.with_prompt(name))
    }

    /// The same model with another of the prompts in its files, such as `query`, before each text.
    pub fn with_prompt(&self, name: &str) -> Result<Self> {
        let prompts = &self.parts.prompts;
        let prompt = prompts.get(name).ok_or_else(|| {
            let known = prompts.keys();
            ErrorKind::Model(format!("the model has no prompt named {name:?}; it has {known:?}"))
        })?;
        Ok(Self { prompt: prompt.clone().unwrap_or_default(), ..self.clone() })
    }

    /// The same model with vectors of length 1, so that the dot product of two is their cosine
    /// similarity.
    #[must_use]
    pub fn normalized(self) -> Self {
        Self { is_normalized: true, ..self }
    }

    /// The number of elements in a vector.
    pub fn width(&self) -> usize {
        self.parts.width
    }

    /// How much of a text it reads.
    pub fn max_tokens(&self) -> usize {
        self.parts.reader.max_tokens
    }

    /// What is doubtful about its files. Each was also logged.
    pub fn warnings(&self) -> &[String] {
        &self.parts.warnings.0
    }

    /// A vector for each text. It does not depend on the other texts, apart from rounding.
    pub async fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Embedding>> {
        let (Parts { reader, pooling, device, .. }, mut all) = (&*self.parts, Vec::new());
        let skipped = if pooling.includes_prompt { 0 } else { reader.prompt_len(&self.prompt)? };
        for (place, text) in texts.iter().enumerate() {
            all.push(reader.tokens(&[&self.prompt, text.as_ref()].concat(), None)?);
            if all[place].tokens.len() <= skipped {
                return Err(Error::invalid("embed", format!("text {} has no tokens", place + 1)));
            }
        }
        let rows = batches::rows(&all, reader.max_tokens, device, |own, batch| {
            self.vectors(own, batch, skipped)
        })
        .await?;
        Ok(rows
            .into_iter()
            .zip(&all)
            .map(|(vector, it)| Embedding {
                vector,
                is_truncated: it.is_truncated,
                tokens: it.tokens.len(),
            })
            .collect())
    }

    /// The pooling leaves out the first `skipped` tokens of each text.
    fn vectors(&self, texts: &[&Text], batch: &Batch, skipped: usize) -> Result<Tensor> {
        let Parts { body, pooling, stages, width, .. } = &*self.parts;
        let spans: Vec<_> = texts.iter().map(|it| skipped..it.tokens.len()).collect();
        let pooled = pooling.forward(&body.states(batch)?, &spans)?;
        let vectors =
            stages.iter().try_fold(pooled, |x, it| it.forward(&x))?.narrow(1, 0, *width)?;
        if self.is_normalized { Stage::Normalize.forward(&vectors) } else { Ok(vectors) }
    }
}

impl fmt::Debug for EmbeddingModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Parts { width, pooling, device, .. } = &*self.parts;
        write!(f, "EmbeddingModel({width} wide, {pooling:?}, on {device})")
    }
}
