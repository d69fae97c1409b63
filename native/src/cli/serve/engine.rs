//! Runs all replies as one batch, which they join and leave between its steps.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use coracle::{
    DeviceKind, Result,
    models::{Embedding, EmbeddingModel, Generator, Piece, Reply, ReplyOptions, Sampling},
};
use futures::future::{Either, join_all, select};
use serde_json::{Value, json};
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::{error::ApiError, prefixes::Prefixes, splitter::SPECIAL_TOKENS};
use crate::{
    LocalModel, Wait,
    cli::{
        devices::Devices,
        output::{complain, note_paging},
        rates,
        setup::Loaded,
    },
    sync::lock,
};

/// An idle engine looks for a signal so often.
const PATIENCE: Duration = Duration::from_millis(200);

/// Batches of ever other shapes leave holes in the heap, which glibc would keep.
fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

pub struct Order {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    pub options: ReplyOptions,
}

pub struct Step {
    /// Which of the request's replies it belongs to.
    pub choice: usize,
    pub cached_tokens: usize,
    pub piece: Piece,
}

/// Where the steps of one reply go. It is closed once the client has left.
pub struct Client {
    pub choice: usize,
    pub steps: UnboundedSender<Result<Step, ApiError>>,
}

type Vectors = oneshot::Sender<Result<Vec<Embedding>, ApiError>>;

pub enum Job {
    Generate(Box<Order>, Client),
    Embed(Vec<String>, Vectors),
}

pub enum Embedder {
    None,
    /// The language model's own files, which are loaded for that when the first request comes.
    OnDemand(LocalModel),
    Ready(EmbeddingModel),
}

pub struct Engine<'a> {
    loaded: Option<Loaded>,
    embedder: Embedder,
    devices: &'a Devices<'a>,
    parallel: usize,
    waiting: VecDeque<(Box<Order>, Client)>,
    /// The batch, and for each of its generators the rest.
    generators: Vec<Generator>,
    replies: Vec<(Reply, Client)>,
    prefixes: Prefixes,
    tokens_made: u64,
    picture: Arc<Mutex<Value>>,
}

impl<'a> Engine<'a> {
    pub fn new(
        loaded: Option<Loaded>,
        embedder: Embedder,
        devices: &'a Devices<'a>,
        parallel: usize,
        picture: Arc<Mutex<Value>>,
    ) -> Self {
        let (waiting, generators, replies, tokens_made) = Default::default();
        let prefixes = Prefixes::new(parallel);
        let engine = Self {
            loaded,
            embedder,
            devices,
            parallel,
            waiting,
            generators,
            replies,
            prefixes,
            tokens_made,
            picture,
        };
        engine.draw();
        engine
    }

    /// Takes in new jobs, and gives each reply in the batch a token.
    pub fn take_turn(&mut self, inbox: &Receiver<Job>) -> Result<(), RecvTimeoutError> {
        let first = match (self.replies.is_empty() && self.waiting.is_empty())
            .then(|| inbox.recv_timeout(PATIENCE))
        {
            Some(Err(RecvTimeoutError::Timeout)) => return Ok(()),
            first => first.transpose()?,
        };
        // Jobs that come while others are embedded wait for the next turn.
        for job in first.into_iter().chain(inbox.try_iter()).collect::<Vec<_>>() {
            match job {
                Job::Generate(order, client) => self.waiting.push_back((order, client)),
                Job::Embed(_, client) if client.is_closed() => {}
                Job::Embed(texts, client) => drop(client.send(self.embed(&texts))),
            }
        }
        self.waiting.retain(|(_, client)| !client.steps.is_closed());
        for at in (0..self.replies.len()).rev() {
            if self.replies[at].1.steps.is_closed() {
                self.retire(at);
            }
        }
        while self.replies.len() < self.parallel
            && let Some((order, client)) = self.waiting.pop_front()
        {
            match self.start(*order) {
                Ok(reply) => self.replies.push((reply, client)),
                Err(error) => drop(client.steps.send(Err(error))),
            }
        }
        self.step();
        if self.replies.is_empty() && self.waiting.is_empty() {
            return_free_memory();
        }
        self.draw();
        Ok(())
    }

    fn start(&mut self, Order { prompt, sampling, options }: Order) -> Result<Reply, ApiError> {
        let Loaded { model, tokenizer, aids, .. } =
            self.loaded.as_ref().ok_or_else(|| ApiError::internal("there is no language model"))?;
        let fresh = aids.generator(model, sampling.clone()).map_err(ApiError::internal)?;
        let mut generator = self.prefixes.best_for(&prompt, &self.generators, fresh)?;
        generator.set_sampling(sampling);
        let reply = Reply::start(
            &mut generator,
            &tokenizer.clone().showing(SPECIAL_TOKENS),
            &prompt,
            options,
        )?;
        self.generators.push(generator);
        Ok(reply)
    }

    fn retire(&mut self, at: usize) {
        self.replies.remove(at);
        self.prefixes.keep(self.generators.remove(at));
    }

    /// It is `None` if all clients left meanwhile, as they may during a long prompt.
    fn next_tokens(&mut self) -> Option<Result<Vec<Option<u32>>>> {
        let all_left = pin!(join_all(self.replies.iter().map(|(_, client)| client.steps.closed())));
        match select(pin!(Generator::next_tokens(&mut self.generators)), all_left).wait() {
            Either::Left((tokens, _)) => Some(tokens),
            Either::Right(_) => None,
        }
    }

    fn step(&mut self) {
        let before = self.devices.stats();
        let tokens: Vec<_> = match self.next_tokens() {
            None => return,
            Some(Ok(tokens)) => tokens.into_iter().map(Ok).collect(),
            // One reply must not take the others down with it.
            Some(Err(_)) => self.generators.iter_mut().map(|it| it.next_token().wait()).collect(),
        };
        note_paging(&before, &self.devices.stats());
        for (at, token) in tokens.into_iter().enumerate().rev() {
            let (reply, Client { choice, steps }) = &mut self.replies[at];
            let token = token.inspect_err(|error| complain(format!("a reply failed: {error}")));
            let piece = match token.map_err(ApiError::internal) {
                Ok(Some(token)) => {
                    reply.add(&mut self.generators[at], token).map_err(ApiError::from)
                }
                Ok(None) => Err(ApiError::invalid("response_format", "the schema allows no reply")),
                Err(error) => Err(error),
            };
            let goes_on = piece.as_ref().is_ok_and(|it| it.stop.is_none());
            let cached_tokens = reply.cached_tokens();
            self.tokens_made += 1;
            if steps
                .send(piece.map(|piece| Step { choice: *choice, cached_tokens, piece }))
                .is_err()
                || !goes_on
            {
                self.retire(at);
            }
        }
    }

    fn embed(&mut self, texts: &[String]) -> Result<Vec<Embedding>, ApiError> {
        let lack = |cause| {
            ApiError::invalid("model", format!("{cause}; start the server with --embedding-model"))
        };
        let model = match &self.embedder {
            Embedder::None => {
                return Err(lack("a model with an adapter makes no embeddings".into()));
            }
            Embedder::OnDemand(files) => EmbeddingModel::load(files, self.devices.first())
                .wait()
                .map_err(|it| lack(it.to_string()))?,
            Embedder::Ready(model) => model.clone(),
        };
        self.embedder = Embedder::Ready(model.clone());
        let embeddings = model.embed(texts).wait()?;
        match embeddings.iter().position(|it| it.is_truncated) {
            Some(at) => Err(ApiError::too_long(format!(
                "input {at} is longer than the {} tokens that the model reads",
                model.max_tokens()
            ))),
            None => Ok(embeddings),
        }
    }

    /// What `/pager` answers.
    fn draw(&self) {
        let (stats, device) = (self.devices.stats(), self.devices.first().info());
        let weights = self.loaded.iter().flat_map(|it| it.model.weights());
        // By the number of their block, with the embedding and the head first.
        let mut blocks: Vec<[u64; 2]> = Vec::new();
        for (name, weight) in weights {
            let at = name.split('.').find_map(|it| it.parse::<usize>().ok()).map_or(0, |it| it + 1);
            blocks.resize(blocks.len().max(at + 1), [0, 0]);
            let bytes = rates::bytes(weight);
            blocks[at][0] += if device.kind == DeviceKind::Cpu {
                bytes
            } else {
                weight.resident_bytes().min(bytes)
            };
            blocks[at][1] += bytes;
        }
        *lock(&self.picture) = json!({
            "device": device.to_string(),
            "budget": stats.budget,
            "in_use": stats.in_use,
            "uploaded": stats.uploaded,
            "paged_in": stats.paged_in,
            "paged_out": stats.paged_out,
            "running": self.replies.len(),
            "waiting": self.waiting.len(),
            "tokens": self.tokens_made,
            "blocks": blocks,
        });
    }
}
