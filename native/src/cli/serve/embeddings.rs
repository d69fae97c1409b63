//! `/v1/embeddings`

use axum::{
    Json,
    extract::{Request, State},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{
    Server,
    engine::Job,
    error::ApiError,
    routes::{Shared, fields, read},
    settings::Texts,
};

const MOST_TEXTS: usize = 2048;

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

#[derive(Deserialize)]
struct Fields {
    input: Texts,
    #[serde(default)]
    encoding_format: Encoding,
    dimensions: Option<usize>,
}

fn checked(_: &Server, body: &Value) -> Result<Fields, ApiError> {
    let given: Fields = fields(body)?;
    let texts = given.input.all();
    if !(1..=MOST_TEXTS).contains(&texts.len()) || texts.iter().any(String::is_empty) {
        return Err(ApiError::invalid(
            "input",
            format!("give from 1 to {MOST_TEXTS} texts, and no empty one"),
        ));
    }
    Ok(given)
}

pub(super) async fn answer(
    State(server): Shared,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let (given, _place) = read(&server, request, checked).await?;
    let (sender, result) = oneshot::channel();
    server.jobs.send(Job::Embed(given.input.all().into(), sender)).map_err(ApiError::internal)?;
    let embeddings = result.await.map_err(ApiError::internal)??;
    let width = embeddings[0].vector.len();
    if given.dimensions.is_some_and(|it| it != width) {
        return Err(ApiError::invalid(
            "dimensions",
            format!("the model's vectors have {width} dimensions"),
        ));
    }
    let encoded = |vector: &[f32]| match given.encoding_format {
        Encoding::Float => json!(vector),
        Encoding::Base64 => STANDARD.encode(bytemuck::cast_slice::<_, u8>(vector)).into(),
    };
    let data = embeddings.iter().enumerate();
    let data = data.map(
        |(at, it)| json!({ "object": "embedding", "index": at, "embedding": encoded(&it.vector) }),
    );
    let tokens: usize = embeddings.iter().map(|it| it.tokens).sum();
    Ok(Json(json!({
        "object": "list",
        "model": server.names.last(),
        "data": data.collect::<Value>(),
        "usage": { "prompt_tokens": tokens, "total_tokens": tokens },
    })))
}
