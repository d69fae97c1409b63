//! OpenAI's error objects.

use std::fmt::Display;

use axum::{
    Json,
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use coracle::ErrorKind;
use serde_json::{Value, json};

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The key of the request that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, message: message.to_string(), param: None, code: Some(code) }
    }

    pub fn invalid(param: &str, message: impl Display) -> Self {
        let (message, param) =
            (message.to_string(), Some(param.into()).filter(|_| !param.is_empty()));
        Self { status: StatusCode::BAD_REQUEST, message, param, code: None }
    }

    pub fn too_long(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl From<coracle::Error> for ApiError {
    fn from(error: coracle::Error) -> Self {
        match error.kind() {
            ErrorKind::Context { .. } => Self::too_long(error),
            ErrorKind::Invalid { .. } => Self::invalid("", error),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "1")]);
        (self.status, retry, Json(self.to_json())).into_response()
    }
}
