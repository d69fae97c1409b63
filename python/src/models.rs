//! Language models and embedding models.

use std::{
    panic::resume_unwind,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock, PoisonError},
    thread,
};

use coracle::{
    Error,
    models::{self, Generator, Message, ReplyOptions, Sampling, Schemas, Tokenizer},
};
use coracle_native::{Folder, Hub, LocalModel, cli::progress_bar};
use futures::channel::oneshot;
use pyo3::{prelude::*, types::PyByteArray};

use crate::{device::Device, errors::OrRaise, wait::wait};

/// A download blocks, so it has a thread of its own. That ends soon after nobody waits for it.
fn open(py: Python<'_>, name: String) -> PyResult<LocalModel> {
    let ((sender, opened), waiter) = (oneshot::channel(), Arc::new(()));
    let (is_wanted, show) = (Arc::downgrade(&waiter), progress_bar());
    let hub = Hub::from_env().on_progress(move |progress| match is_wanted.upgrade() {
        Some(_) => show(progress),
        None => resume_unwind(Box::new(())),
    });
    thread::spawn(move || drop(sender.send(hub.open(&name))));
    wait(py, async { opened.await.expect("only an unwanted download ends without an answer") })
}

/// The generator of the last reply. The next one computes only what its prompt does not share.
type Spare = Arc<Mutex<Option<Generator>>>;

#[pyclass(frozen)]
pub(crate) struct LanguageModel {
    model: models::LanguageModel,
    tokenizer: Tokenizer,
    schemas: OnceLock<coracle::Result<Schemas>>,
    spare: Spare,
}

#[pymethods]
impl LanguageModel {
    #[new]
    fn new(
        py: Python<'_>,
        name: String,
        device: &Device,
        adapter: Option<PathBuf>,
        context: Option<usize>,
    ) -> PyResult<Self> {
        let files = open(py, name)?;
        wait(py, async {
            let model = models::LanguageModel::load(&files, &device.0).await?;
            let model = model.limit_context(context.unwrap_or(usize::MAX));
            let (model, tokenizer) = match adapter.map(Folder::new) {
                Some(adapter) => (
                    model.known_as(&files.path().to_string_lossy()).with_adapter(&adapter).await?,
                    Tokenizer::load_with_adapter(&files, &adapter).await?,
                ),
                None => (model, Tokenizer::load(&files).await?),
            };
            Ok(Self { model, tokenizer, schemas: OnceLock::new(), spare: Spare::default() })
        })
    }

    #[getter]
    fn context_length(&self) -> usize {
        self.model.context_len()
    }

    #[getter]
    fn has_chat_template(&self) -> bool {
        self.tokenizer.has_chat_template()
    }

    fn encode(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        py.detach(|| self.tokenizer.encode(text)).or_raise()
    }

    /// The messages are a list in JSON.
    fn encode_chat(&self, py: Python<'_>, messages: &str) -> PyResult<Vec<u32>> {
        let encode = || {
            let messages: Vec<Message> = serde_json::from_str(messages)
                .map_err(|error| Error::invalid("messages", error.to_string()))?;
            self.tokenizer.encode_chat(&messages)
        };
        py.detach(encode).or_raise()
    }

    fn decode(&self, tokens: Vec<u32>) -> PyResult<String> {
        self.tokenizer.decode(&tokens).or_raise()
    }

    fn max_reply_length(&self, prompt_length: usize) -> Option<usize> {
        self.model.max_reply_len(prompt_length)
    }

    fn start(
        &self,
        py: Python<'_>,
        prompt: Vec<u32>,
        max_tokens: usize,
        settings: Settings,
    ) -> PyResult<Reply> {
        let start = || {
            let mut options = ReplyOptions::new(max_tokens).stop_at(settings.stop.clone());
            if let Some(schema) = &settings.json_schema {
                let schemas =
                    self.schemas.get_or_init(|| Schemas::new(&self.model, &self.tokenizer));
                options = options.guided_by(schemas.as_ref().map_err(Error::clone)?.guide(schema)?);
            }
            let sampling = settings.sampling()?;
            let spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take();
            let mut generator =
                spare.unwrap_or_else(|| Generator::new(self.model.clone(), Sampling::greedy()));
            generator.set_sampling(sampling);
            let reply = models::Reply::start(&mut generator, &self.tokenizer, &prompt, options)?;
            Ok(Reply { writing: Mutex::new(Some((generator, reply))), spare: self.spare.clone() })
        };
        py.detach(start).or_raise()
    }
}

/// A dict with the keywords of `stream`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    temperature: f64,
    seed: u64,
    top_k: Option<usize>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    presence_penalty: f64,
    frequency_penalty: f64,
    logit_bias: Vec<(u32, f64)>,
    stop: Vec<String>,
    logprobs: Option<usize>,
    json_schema: Option<String>,
}

impl Settings {
    fn sampling(&self) -> coracle::Result<Sampling> {
        let mut sampling = Sampling::with_temperature(self.temperature, self.seed)?
            .presence_penalty(self.presence_penalty)?
            .frequency_penalty(self.frequency_penalty)?;
        sampling = self.top_k.into_iter().fold(sampling, Sampling::top_k);
        sampling = self.top_p.into_iter().try_fold(sampling, Sampling::top_p)?;
        sampling = self.min_p.into_iter().try_fold(sampling, Sampling::min_p)?;
        sampling =
            self.repetition_penalty.into_iter().try_fold(sampling, Sampling::repetition_penalty)?;
        sampling = self.logprobs.into_iter().try_fold(sampling, Sampling::log_probabilities)?;
        self.logit_bias.iter().try_fold(sampling, |it, &(token, bias)| it.logit_bias(token, bias))
    }
}

#[pyclass(frozen)]
pub(crate) struct Reply {
    /// It is gone after the last token, or an error.
    writing: Mutex<Option<(Generator, models::Reply)>>,
    spare: Spare,
}

/// The fields of a `Piece`.
type Step = (u32, String, Option<&'static str>, Option<f32>, Option<Vec<(u32, f32)>>);

#[pymethods]
impl Reply {
    fn next(&self, py: Python<'_>) -> PyResult<Option<Step>> {
        let writing = || self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((mut generator, mut reply)) = writing().take() else { return Ok(None) };
        let Some(piece) = wait(py, reply.next(&mut generator))? else { return Ok(None) };
        if generator.is_done() {
            *self.spare.lock().unwrap_or_else(PoisonError::into_inner) = Some(generator);
        } else {
            *writing() = Some((generator, reply));
        }
        let stop = piece.stop.map(|it| if it.is_cut() { "length" } else { "end" });
        let (chosen, likeliest) = piece.scores.map(|it| (it.chosen, it.likeliest)).unzip();
        Ok(Some((piece.token, piece.text, stop, chosen, likeliest)))
    }
}

#[pyclass(frozen)]
pub(crate) struct EmbeddingModel(models::EmbeddingModel);

#[pymethods]
impl EmbeddingModel {
    #[new]
    fn new(py: Python<'_>, name: String, device: &Device) -> PyResult<Self> {
        let files = open(py, name)?;
        wait(py, models::EmbeddingModel::load(&files, &device.0)).map(Self)
    }

    #[getter]
    fn width(&self) -> usize {
        self.0.width()
    }

    #[getter]
    fn max_tokens(&self) -> usize {
        self.0.max_tokens()
    }

    /// The vectors end to end, and whether each text was cut.
    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        prompt_name: Option<&str>,
        normalize: bool,
    ) -> PyResult<(Bound<'py, PyByteArray>, Vec<bool>)> {
        let model =
            prompt_name.map_or(Ok(self.0.clone()), |it| self.0.with_prompt(it)).or_raise()?;
        let model = if normalize { model.normalized() } else { model };
        let all = wait(py, model.embed(&texts))?;
        let bytes: Vec<_> =
            all.iter().flat_map(|it| &it.vector).flat_map(|it| it.to_le_bytes()).collect();
        Ok((PyByteArray::new(py, &bytes), all.iter().map(|it| it.is_truncated).collect()))
    }
}
