//! Hands a request's orders to the engine, and answers with one object or a stream of them.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    time::{SystemTime, UNIX_EPOCH},
};

use axum::{
    Json,
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use coracle::models::{Piece, StopReason};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{
    OwnedSemaphorePermit,
    mpsc::{UnboundedReceiver, unbounded_channel},
};

use super::{
    Server,
    engine::{Client, Job, Order, Step},
    error::ApiError,
    settings::Settings,
};

/// One of the `choices` of an answer.
pub trait Choice: Send + 'static {
    /// The `object` of a whole answer, and that of a part of a stream.
    const OBJECTS: [&str; 2];
    const ID_PREFIX: &str;

    /// Takes the next piece, and gives what a stream shows for it.
    fn add(&mut self, piece: &Piece) -> Vec<Value>;

    fn whole(&self) -> Value;
}

/// A request that is ready for the engine, with a choice for each order.
pub struct Plan<C> {
    pub settings: Settings,
    pub orders: Vec<Order>,
    pub choices: Vec<C>,
}

pub fn unique_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

pub fn finish_reason(stop: StopReason) -> &'static str {
    if stop.is_cut() { "length" } else { "stop" }
}

/// When it is dropped, as it is if the client leaves, its replies stop and their places are free.
struct Answer<C> {
    head: Value,
    choices: Vec<C>,
    unfinished: usize,
    steps: UnboundedReceiver<Result<Step, ApiError>>,
    prompt_tokens: usize,
    /// For each choice.
    cached_tokens: Vec<usize>,
    completion_tokens: usize,
    settings: Settings,
    _places: OwnedSemaphorePermit,
}

pub(super) async fn respond<C: Choice>(
    server: &Server,
    (Plan { settings, orders, choices }, mut places): (Plan<C>, OwnedSemaphorePermit),
) -> Result<Response, ApiError> {
    places.merge(server.take_places(orders.len() - 1)?);
    let prompt_tokens = orders.iter().step_by(settings.choices()).map(|it| it.prompt.len()).sum();
    let (sender, steps) = unbounded_channel();
    for (choice, order) in orders.into_iter().enumerate() {
        let job = Job::Generate(Box::new(order), Client { choice, steps: sender.clone() });
        server.jobs.send(job).map_err(ApiError::internal)?;
    }
    drop(sender);
    let head = json!({
        "id": format!("{}-{}", C::ID_PREFIX, unique_id()),
        "object": C::OBJECTS[usize::from(settings.stream)],
        "created": SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "model": server.names[0],
    });
    let (unfinished, cached_tokens) = (choices.len(), vec![0; choices.len()]);
    let answer = Answer {
        head,
        choices,
        unfinished,
        steps,
        prompt_tokens,
        cached_tokens,
        completion_tokens: 0,
        settings,
        _places: places,
    };
    if answer.settings.stream { answer.streamed().await } else { answer.whole().await }
}

fn numbered(index: usize, mut choice: Value) -> Value {
    choice["index"] = index.into();
    choice
}

impl<C: Choice> Answer<C> {
    fn object(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into();
        if usage.is_some() || self.settings.wants_usage() {
            object["usage"] = usage.into();
        }
        object
    }

    fn usage(&self) -> Value {
        let cached: usize = self.cached_tokens.iter().step_by(self.settings.choices()).sum();
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": cached },
        })
    }

    /// Waits for a token of any choice, and gives the events of a stream for it.
    async fn next(&mut self) -> Result<Vec<String>, ApiError> {
        let step =
            self.steps.recv().await.ok_or_else(|| ApiError::internal("the server is stopping"));
        let Step { choice, cached_tokens, piece } = step??;
        self.cached_tokens[choice] = cached_tokens;
        self.completion_tokens += 1;
        self.unfinished -= usize::from(piece.stop.is_some());
        let parts = self.choices[choice].add(&piece).into_iter().filter(|_| self.settings.stream);
        let mut events: Vec<_> =
            parts.map(|it| self.object(vec![numbered(choice, it)], None).to_string()).collect();
        if self.unfinished == 0 {
            let usage = self.object(Vec::new(), Some(self.usage())).to_string();
            events.extend(self.settings.wants_usage().then_some(usage));
            events.push("[DONE]".into());
        }
        Ok(events)
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        while self.unfinished > 0 {
            self.next().await?;
        }
        let choices = self.choices.iter().enumerate().map(|(at, it)| numbered(at, it.whole()));
        Ok(Json(self.object(choices.collect(), Some(self.usage()))).into_response())
    }

    async fn streamed(mut self) -> Result<Response, ApiError> {
        // Until something is sent, a failure can still have its status.
        let first = self.next().await?;
        let later = stream::unfold(Some(self), async |answer: Option<Self>| {
            let mut answer = answer.filter(|it| it.unfinished > 0)?;
            Some(match answer.next().await {
                Ok(events) => (events, Some(answer)),
                Err(error) => (vec![error.to_json().to_string()], None),
            })
        });
        let events = stream::iter(first).chain(later.flat_map(stream::iter));
        let events = events.map(|it| Ok::<_, Infallible>(Event::default().data(it)));
        Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
    }
}
