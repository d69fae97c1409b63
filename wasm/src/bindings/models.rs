//! Language models, embedding models and cross-encoders.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::Arc};

use coracle::{
    BoxFuture, ByteSource, Device, Result, Tensor,
    formats::{Files, Gguf},
    models::{CrossEncoder, EmbeddingModel, GgufModel, LanguageModel, Message, Tokenizer},
};
use js_sys::{Float32Array, Promise};
use wasm_bindgen::prelude::*;

use super::{
    handles::{get, insert},
    results::{array, promise, thrown},
};
use crate::js::Thrown;

#[wasm_bindgen(js_name = chooseGguf)]
pub fn choose_gguf(owner: &str, files: Vec<String>, tag: Option<String>) -> Thrown<String> {
    Gguf::choose(owner, &files, tag.as_deref()).map_err(thrown)
}

/// The folder that a GGUF file stands for.
#[wasm_bindgen(js_name = openGguf, unchecked_return_type = "Promise<number>")]
pub fn open_gguf(folder: u32, file: String) -> Promise {
    let folder = get::<Box<dyn Files>>(folder);
    promise(async move {
        Ok(insert::<Box<dyn Files>>(Box::new(GgufModel::open(&**folder, &file).await?)))
    })
}

pub(super) struct TextModel {
    pub model: LanguageModel,
    pub tokenizer: Tokenizer,
}

/// The model, the length of its context, and whether it has a chat template.
#[wasm_bindgen(js_name = loadLanguageModel, unchecked_return_type = "Promise<[number, number, boolean]>")]
pub fn load_language_model(
    settings: u32,
    weights: u32,
    device: u32,
    adapter: Option<u32>,
    context: usize,
) -> Promise {
    let adapter = adapter.map(get::<Box<dyn Files>>);
    let (files, device) = (Layered::new(settings, weights), get::<Device>(device));
    promise(async move {
        // The weights come last, so that a model which cannot run is not downloaded.
        coracle::models::optional_files(&files).await?;
        let tokenizer = match &adapter {
            Some(adapter) => Tokenizer::load_with_adapter(&files, &***adapter).await?,
            None => Tokenizer::load(&files).await?,
        };
        let mut model = LanguageModel::load(&files, &device).await?.limit_context(context);
        if let Some(adapter) = adapter {
            model = model.with_adapter(&**adapter).await?;
        }
        let (context, can_chat) = (model.context_len() as u32, tokenizer.has_chat_template());
        let handle = insert(TextModel { model, tokenizer });
        Ok(array(&[handle.into(), context.into(), can_chat.into()]))
    })
}

/// The two folders of one load, of which the second has the weights.
struct Layered {
    settings: Rc<Box<dyn Files>>,
    weights: Rc<Box<dyn Files>>,
    /// Several readers want `config.json`, and each opening would ask the server.
    opened: RefCell<BTreeMap<String, Option<Arc<dyn ByteSource>>>>,
}

impl Layered {
    fn new(settings: u32, weights: u32) -> Self {
        Self { settings: get(settings), weights: get(weights), opened: RefCell::default() }
    }
}

impl Files for Layered {
    fn name(&self) -> &str {
        self.settings.name()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(async move {
            if let Some(known) = self.opened.borrow().get(file) {
                return Ok(known.clone());
            }
            let has_weights = file.contains(".safetensors") && !file.contains('/');
            let found = if has_weights { &self.weights } else { &self.settings }.open(file).await?;
            self.opened.borrow_mut().insert(file.into(), found.clone());
            Ok(found)
        })
    }

    fn weights(&self, device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        self.weights.weights(device)
    }
}

#[wasm_bindgen]
pub fn encode(model: u32, text: &str) -> Thrown<Vec<u32>> {
    get::<TextModel>(model).tokenizer.encode(text).map_err(thrown)
}

/// `messages` has each role and then its text.
#[wasm_bindgen(js_name = encodeChat)]
pub fn encode_chat(model: u32, messages: Vec<String>) -> Thrown<Vec<u32>> {
    let message = |pair: &[String]| {
        let mut message = Message::user(&pair[1]);
        message.role.clone_from(&pair[0]);
        message
    };
    let messages: Vec<_> = messages.chunks(2).map(message).collect();
    get::<TextModel>(model).tokenizer.encode_chat(&messages).map_err(thrown)
}

#[wasm_bindgen]
pub fn decode(model: u32, tokens: &[u32]) -> Thrown<String> {
    get::<TextModel>(model).tokenizer.decode(tokens).map_err(thrown)
}

/// Each weight's name, bytes and resident bytes.
#[wasm_bindgen(unchecked_return_type = "[string, number, number][]")]
pub fn residency(model: u32) -> JsValue {
    let model = get::<TextModel>(model);
    let rows = model.model.weights().iter().map(|(name, it)| {
        let bytes = it.dtype().bytes(it.numel()) as f64;
        array(&[name.into(), bytes.into(), (it.resident_bytes() as f64).into()])
    });
    array(&rows.collect::<Vec<_>>())
}

/// The model, its width, and how many tokens it reads.
#[wasm_bindgen(js_name = loadEmbeddingModel, unchecked_return_type = "Promise<[number, number, number]>")]
pub fn load_embedding_model(settings: u32, weights: u32, device: u32) -> Promise {
    let (files, device) = (Layered::new(settings, weights), get::<Device>(device));
    promise(async move {
        let model = EmbeddingModel::load(&files, &device).await?;
        let (width, max_tokens) = (model.width() as u32, model.max_tokens() as u32);
        Ok(array(&[insert(model).into(), width.into(), max_tokens.into()]))
    })
}

/// Each vector, and whether its text was cut.
#[wasm_bindgen(unchecked_return_type = "Promise<[Float32Array<ArrayBuffer>, boolean][]>")]
pub fn embed(
    model: u32,
    texts: Vec<String>,
    prompt_name: Option<String>,
    normalize: bool,
) -> Promise {
    let model = EmbeddingModel::clone(&get(model));
    promise(async move {
        let model = prompt_name.iter().try_fold(model, |model, name| model.with_prompt(name))?;
        let model = if normalize { model.normalized() } else { model };
        let pairs =
            model.embed(&texts).await?.into_iter().map(|it| {
                array(&[Float32Array::from(&it.vector[..]).into(), it.is_truncated.into()])
            });
        Ok(pairs.collect::<Vec<_>>())
    })
}

/// The model, its labels, and how many tokens it reads.
#[wasm_bindgen(js_name = loadCrossEncoder, unchecked_return_type = "Promise<[number, string[], number]>")]
pub fn load_cross_encoder(settings: u32, weights: u32, device: u32) -> Promise {
    let (files, device) = (Layered::new(settings, weights), get::<Device>(device));
    promise(async move {
        let model = CrossEncoder::load(&files, &device).await?;
        let labels: Vec<JsValue> = model.labels().iter().map(Into::into).collect();
        let max_tokens = model.max_tokens() as u32;
        Ok(array(&[insert(model).into(), array(&labels), max_tokens.into()]))
    })
}

/// The values of each pair, and whether it was cut. `texts` has the pairs end to end.
#[wasm_bindgen(js_name = scorePairs, unchecked_return_type = "Promise<[Float32Array<ArrayBuffer>, boolean][]>")]
pub fn score_pairs(model: u32, texts: Vec<String>) -> Promise {
    let model = CrossEncoder::clone(&get(model));
    promise(async move {
        let pairs: Vec<_> =
            texts.as_chunks().0.iter().map(|[first, second]| (first, second)).collect();
        let scores = model.score(&pairs).await?.into_iter();
        Ok(scores
            .map(|it| array(&[Float32Array::from(&it.values[..]).into(), it.is_truncated.into()]))
            .collect::<Vec<_>>())
    })
}
