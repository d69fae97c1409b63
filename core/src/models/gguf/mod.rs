//! Shows a GGUF file as the Hugging Face folder that it was made from, so that models, tokenizers and
//! adapters need know nothing of the format.

mod config;
mod export;
mod form;
mod tensors;
mod tokenizer;
mod tokens;

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use serde_json::{Map, Value, json};

pub use self::form::GgufForm;
use super::{
    LanguageModel, adapter, families::Family, generation, language_model::ORIGINAL, optional_files,
    store::is_weight_of,
};
use crate::{
    BlockFormat, BoxFuture, ByteSource, DType, Device, Error, Result, Tensor,
    formats::{Files, Gguf, Sink, read_text},
};

/// The architecture of the files that [`GgufModel::quantize`] writes. They have the names of
/// transformers, and each JSON file whole under `coracle.file.<name>`.
const OWN: &str = "coracle";
const VERSION: (&str, u64) = ("coracle.version", 1);

/// A language model in a GGUF file. [`LanguageModel::load`] and
/// [`Tokenizer::load`](super::Tokenizer::load) take it in place of a folder.
pub struct GgufModel {
    file: Gguf,
    form: GgufForm,
    /// See [`Self::with_version_1_tokenizer`].
    is_version_1: bool,
}

impl GgufModel {
    /// Opens a file in a folder, with its other parts if it is split. It reads only headers.
    pub async fn open(files: &dyn Files, file: &str) -> Result<Self> {
        let file = Gguf::open_in(files, file).await?;
        let model = Self { form: GgufForm::new(OWN), file, is_version_1: false };
        if model.get("general.type") == "adapter" {
            return Err(model.refusal("it is an adapter and no model; use its version for PEFT"));
        }
        let architecture = model.get("general.architecture").as_str().unwrap_or("none");
        let forms: Vec<_> = Family::all().iter().flat_map(|it| it.gguf).copied().collect();
        match forms.iter().find(|it| it.architecture == architecture) {
            Some(&form) => Ok(Self { form, ..model }),
            None if architecture != OWN => {
                let known: Vec<_> = forms.iter().map(|it| it.architecture).collect();
                Err(model.refusal(format!(
                    "the architecture {architecture} is not supported; in GGUF files these are: {}",
                    known.join(", ")
                )))
            }
            None if model.get(VERSION.0) == VERSION.1 => Ok(model),
            None => Err(model.refusal("a newer version of coracle wrote it")),
        }
    }

    /// The same model with the tokenizer that version 1 of `coracle finetune` made of it. Its stored
    /// runs hold a hash of their tokens, so that may not change: a token has the kind and the role that
    /// the file gives it, none is left out or takes spaces, text is not normalised, and only normal
    /// tokens merge.
    #[doc(hidden)]
    #[must_use]
    pub fn with_version_1_tokenizer(self) -> Self {
        Self { is_version_1: true, ..self }
    }

    /// Hands `sink` a file of this kind that holds a language model with its matrices quantised. It
    /// converts a few rows at a time, on the CPU.
    ///
    /// Embeddings get `Q8_0` whatever the format, since they suffer most. A matrix whose rows are no
    /// multiple of 256 long gets `Q4_0` for `Q4_K` and `Q8_0` for `Q6_K`. It stays as it is if they are no multiple of 32, or if it
    /// is a router.
    pub async fn quantize(
        files: &dyn Files,
        format: BlockFormat,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        if adapter::is_among(files).await? {
            let problem = format!(
                "it has an {} beside its weights; give that adapter a folder of its own",
                adapter::CONFIG
            );
            return Err(super::config::refusal(files, problem));
        }
        let model = LanguageModel::load(files, &Device::cpu()).await?;
        let mut dtypes = model.weights().values().map(Tensor::dtype);
        if let Some(blocks) = dtypes.find(|it| matches!(it, DType::Quantised(_))) {
            let problem = format!(
                "it has {blocks} weights already; use it as it is, or quantise the 16-bit model"
            );
            return Err(super::config::refusal(files, problem));
        }
        let mut metadata = Map::new();
        metadata.insert("general.architecture".into(), json!(OWN));
        metadata.insert(VERSION.0.into(), json!(VERSION.1));
        let mut config = model.blueprint.json.clone();
        config[ORIGINAL] = json!(adapter::short_name(files.name()));
        config.sort_all_objects();
        metadata.insert(format!("{OWN}.file.config.json"), config.to_string().into());
        for file in optional_files(files).await?.into_iter().chain(["tokenizer.json"]) {
            if let Some((text, _)) = read_text(files, file).await? {
                metadata.insert(format!("{OWN}.file.{file}"), text.into());
            }
        }
        let floats = model.weights().iter().filter(|(_, it)| it.dtype().is_float());
        let stored = floats.map(|(name, tensor)| {
            let chosen = block_format_for(&model, name, tensor, format);
            (name.as_str(), tensor, chosen.map_or(tensor.dtype(), DType::Quantised))
        });
        Gguf::write(&stored.collect::<Vec<_>>(), &metadata, sink).await
    }

    /// `null` if it has no such key.
    fn get(&self, key: &str) -> &Value {
        self.file.metadata().get(key).unwrap_or(&Value::Null)
    }

    fn refusal(&self, problem: impl Display) -> Error {
        super::config::refusal_of(self.file.name(), problem)
    }

    async fn text_of(&self, file: &str) -> Result<Option<String>> {
        let json = match file {
            _ if self.form.architecture == OWN => {
                return Ok(self.get(&format!("{OWN}.file.{file}")).as_str().map(Into::into));
            }
            "config.json" => self.config().await?,
            generation::FILE if !self.is_version_1 => self.generation_config(),
            "tokenizer.json" => self.tokenizer()?,
            "tokenizer_config.json" => self.tokenizer_config(),
            _ => return Ok(None),
        };
        Ok(Some(json.to_string()))
    }
}

/// What a weight is quantised to, where the user has asked for `format`.
fn block_format_for(
    model: &LanguageModel,
    name: &str,
    tensor: &Tensor,
    format: BlockFormat,
) -> Option<BlockFormat> {
    let layout = &model.layout;
    let is_matrix = tensor.ndim() == 2
        && !layout.routers.iter().any(|it| it == name)
        && !name.ends_with("bias");
    let formats = match format {
        _ if layout.is_table(name) || is_weight_of(name, &layout.head) => [BlockFormat::Q8_0; 2],
        BlockFormat::Q4K => [format, BlockFormat::Q4_0],
        BlockFormat::Q6K => [format, BlockFormat::Q8_0],
        _ => [format; 2],
    };
    let fits = |it: &BlockFormat| {
        tensor.shape().last().is_some_and(|row| row.is_multiple_of(it.block_len()))
    };
    formats.into_iter().find(fits).filter(|_| is_matrix || layout.of_experts.contains(name))
}

impl Files for GgufModel {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(
            async move { Ok(self.text_of(file).await?.map(|it| Arc::new(it.into_bytes()) as _)) },
        )
    }

    fn weights(&self, device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        Some(self.tensors(device))
    }
}
