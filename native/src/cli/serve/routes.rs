//! The paths of the server, and the way from a body to a request.

use std::{io, net::TcpListener, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{HttpBody, to_bytes},
    extract::{Path, Request, State},
    http::{HeaderValue, StatusCode, header::CONTENT_TYPE},
    middleware::{Next, from_fn_with_state},
    response::{Html, IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{sync::OwnedSemaphorePermit, task::spawn_blocking, time::timeout};

use super::{MOST_WAITING, Server, chat, completions, embeddings, error::ApiError};
use crate::sync::lock;

const MOST_BODY_BYTES: usize = 4 << 20;
const BODY_TIME: Duration = Duration::from_secs(60);
const SAFETY_HEADERS: [(&str, &str); 2] = [
    ("content-security-policy", "default-src 'self'; frame-ancestors 'none'; form-action 'none'"),
    ("x-content-type-options", "nosniff"),
];

pub(super) type Shared = State<Arc<Server>>;

pub(super) async fn serve(listener: TcpListener, server: Arc<Server>) -> io::Result<()> {
    let file = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(CONTENT_TYPE, kind)], text) })
    };
    let router = Router::new()
        .route("/v1/chat/completions", post(chat::answer))
        .route("/v1/completions", post(completions::answer))
        .route("/v1/embeddings", post(embeddings::answer))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/pager", get(async |State(server): Shared| Json(lock(&server.picture).clone())))
        .route_layer(from_fn_with_state(server.clone(), with_key))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/", get(async || Html(include_str!("page/index.html"))))
        .route("/page.js", file("text/javascript; charset=utf-8", include_str!("page/page.js")))
        .route("/page.css", file("text/css", include_str!("page/page.css")))
        .fallback(async || {
            ApiError::new(
                StatusCode::NOT_FOUND,
                "unknown_url",
                "there is no such path; the API lies under /v1",
            )
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "unknown_method",
                "this path takes another method",
            )
        })
        .layer(from_fn_with_state(server.clone(), from_here))
        .with_state(server);
    // Each token of a stream goes out at once.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|it| drop(it.set_nodelay(true)));
    axum::serve(listener, router).await
}

async fn from_here(State(server): Shared, request: Request, next: Next) -> Response {
    let mut response = match server.guard.check_origin(&request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in SAFETY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn with_key(
    State(server): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    server.guard.check_key(&request)?;
    Ok(next.run(request).await)
}

fn model_json(name: &str) -> Value {
    json!({ "id": name, "object": "model", "created": 0, "owned_by": "coracle" })
}

async fn models(State(server): Shared) -> Json<Value> {
    let all: Vec<_> = server.names.iter().map(|it| model_json(it)).collect();
    Json(json!({ "object": "list", "data": all }))
}

async fn model(State(server): Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    let unknown =
        || ApiError::new(StatusCode::NOT_FOUND, "model_not_found", "the server has no such model");
    server.names.contains(&name).then(|| Json(model_json(&name))).ok_or_else(unknown)
}

impl Server {
    /// They are free again once the permit is dropped, as it is when a client leaves.
    pub(super) fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let problem =
                format!("the queue, which holds {MOST_WAITING} replies, is full; try again");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", problem)
        })
    }
}

/// Takes a place for a request, and has `prepare` work on its JSON. That has a thread of its own, since a long
/// prompt would hold up the streams of others.
pub(super) async fn read<T: Send + 'static>(
    server: &Arc<Server>,
    request: Request,
    prepare: fn(&Server, &Value) -> Result<T, ApiError>,
) -> Result<(T, OwnedSemaphorePermit), ApiError> {
    let too_large = || {
        let problem =
            format!("the body is cut off, or has more than {} MiB", MOST_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", problem)
    };
    // A client that is still sending might miss the answer, so a body is read up to the limit unless it is vast.
    if request.body().size_hint().lower() > 2 * MOST_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let body = timeout(BODY_TIME, to_bytes(request.into_body(), MOST_BODY_BYTES)).await;
    let body = body
        .map_err(|_| {
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long")
        })?
        .map_err(|_| too_large())?;
    let (place, server) = (server.take_places(1)?, server.clone());
    let work = move || match serde_json::from_slice(&body) {
        Ok(Value::Object(mut keys)) => {
            keys.retain(|_, it| !it.is_null());
            Ok((prepare(&server, &keys.into())?, place))
        }
        Ok(_) => Err(ApiError::invalid("", "the body must be a JSON object")),
        Err(error) => Err(ApiError::invalid("", format!("the body is not JSON: {error}"))),
    };
    spawn_blocking(work).await.map_err(ApiError::internal)?
}

/// The keys of a body that `T` has. An error names the key at fault.
pub(super) fn fields<T: DeserializeOwned>(body: &Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        match error.path().to_string().as_str() {
            "." => ApiError::invalid("", error.inner()),
            key => ApiError::invalid(key, &error),
        }
    })
}
