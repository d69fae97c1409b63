//! `coracle serve`, which speaks OpenAI's protocol.
//!
//! One thread talks HTTP and turns requests into jobs. The main thread has the models, and runs all jobs as one batch.

mod answer;
mod calls;
mod chat;
mod completions;
mod embeddings;
mod engine;
mod error;
mod guard;
mod prefixes;
mod routes;
mod settings;
mod splitter;
mod tools;

use std::{
    net::TcpListener,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
};

use anyhow::{Context, Result};
use coracle::{
    formats::Files,
    models::{EmbeddingModel, LanguageModel, LiteralTokenizer, Schemas, Tokenizer},
};
use serde_json::{Value, json};
use signal_hook::{consts, flag};
use tokio::sync::Semaphore;

use self::{
    engine::{Embedder, Engine, Job},
    error::ApiError,
    guard::Guard,
};
use crate::{
    Wait,
    cli::{
        arguments::Serve,
        decoding::Decoding,
        devices::Devices,
        output::print_line,
        setup::{self, Loaded},
    },
};

/// The most replies that wait for a place in the batch.
const MOST_WAITING: usize = 256;

/// What the handlers share.
struct Server {
    /// That of the language model first.
    names: Vec<String>,
    language: Option<Language>,
    guard: Guard,
    jobs: mpsc::Sender<Job>,
    /// One for each reply that runs or waits.
    places: Arc<Semaphore>,
    /// What the engine last saw of the device.
    picture: Arc<Mutex<Value>>,
}

/// What it takes to prepare a job for the language model.
struct Language {
    tokenizer: Tokenizer,
    literal: LiteralTokenizer,
    context_len: usize,
    vocabulary_len: usize,
    end_tokens: Vec<u32>,
    /// For what a request leaves out.
    usual: Decoding,
    system: Option<String>,
    schemas: OnceLock<coracle::Result<Schemas>>,
}

impl Server {
    fn language(&self) -> Result<&Language, ApiError> {
        let problem = || format!("{} makes embeddings, and no text", self.names[0]);
        self.language.as_ref().ok_or_else(|| ApiError::invalid("model", problem()))
    }
}

impl Language {
    fn new(Loaded { model, tokenizer, conversation, .. }: &Loaded, usual: &Decoding) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            literal: tokenizer.literal(),
            context_len: model.context_len(),
            vocabulary_len: model.vocabulary_len(),
            end_tokens: model.end_tokens().into(),
            usual: usual.clone(),
            system: conversation.messages().first().map(|it| it.content.clone()),
            schemas: OnceLock::new(),
        }
    }
}

/// MODEL may be either kind.
fn load(arguments: &Serve, devices: &mut Devices<'_>) -> Result<(Option<Loaded>, Embedder)> {
    let (generation, device) = (&arguments.generation, devices.first().clone());
    let open = |name: &str| setup::hub().open(name);
    if let Some(name) = &arguments.embedding_model {
        let embedder = Embedder::Ready(EmbeddingModel::load(&open(name)?, &device).wait()?);
        return Ok((Some(setup::load(generation, devices, arguments.parallel)?), embedder));
    }
    let files = open(&generation.model)?;
    let embedder = || EmbeddingModel::load(&files, &device).wait().map(Embedder::Ready);
    if files.open("modules.json").wait()?.is_some() {
        return Ok((None, embedder()?));
    }
    match setup::load(generation, devices, arguments.parallel) {
        Ok(loaded) if generation.adapter.is_some() => Ok((Some(loaded), Embedder::None)),
        Ok(loaded) => Ok((Some(loaded), Embedder::OnDemand(files))),
        Err(error) if LanguageModel::load(&files, &device).wait().is_err() => {
            Ok((None, embedder().map_err(|_| error)?))
        }
        Err(error) => Err(error),
    }
}

pub fn run(arguments: &Serve, devices: &mut Devices<'_>, json: bool) -> Result<()> {
    let (guard, address) = Guard::new(arguments)?;
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; pass another --port"))?;
    listener.set_nonblocking(true)?;
    let url = format!("http://{}", listener.local_addr()?);

    let (loaded, embedder) = load(arguments, devices)?;
    let (jobs, inbox) = mpsc::channel();
    let names = [&arguments.generation.model].into_iter().chain(&arguments.embedding_model);
    let server = Arc::new(Server {
        names: names.cloned().collect(),
        language: loaded.as_ref().map(|it| Language::new(it, &arguments.generation.decoding)),
        guard,
        jobs,
        places: Arc::new(Semaphore::new(arguments.parallel + MOST_WAITING)),
        picture: Arc::default(),
    });
    let mut engine =
        Engine::new(loaded, embedder, devices, arguments.parallel, server.picture.clone());

    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(4)
        .enable_all()
        .build()?;
    std::thread::spawn(move || runtime.block_on(routes::serve(listener, server)));
    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in [consts::SIGINT, consts::SIGTERM] {
        // A second signal does not wait for the step.
        flag::register_conditional_default(signal, is_stopped.clone())?;
        flag::register(signal, is_stopped.clone())?;
    }
    print_line(if json {
        json!({ "url": url }).to_string()
    } else {
        format!("listening on {url}")
    })?;
    while !is_stopped.load(Relaxed) {
        engine.take_turn(&inbox).context("the server's network thread has ended")?;
    }
    Ok(())
}
