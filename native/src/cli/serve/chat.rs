//! `/v1/chat/completions`

use axum::{
    extract::{Request, State},
    response::Response,
};
use coracle::models::{Chat, Piece, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Language, Server,
    answer::{Choice, Plan, finish_reason, respond, unique_id},
    error::ApiError,
    routes::{Shared, fields, read},
    settings::{Demands, Settings},
    splitter::{self, Part, Splitter},
    tools::Tools,
};
use crate::cli::messages::unpack_calls;

/// A template prints a role as it is, so no other text may pass for one.
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

#[derive(Deserialize)]
struct Fields {
    messages: Vec<Map<String, Value>>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    reasoning_effort: Option<String>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
}

pub(super) async fn answer(State(server): Shared, request: Request) -> Result<Response, ApiError> {
    respond(&server, read(&server, request, plan).await?).await
}

/// As chat templates expect them.
fn messages(given: Vec<Map<String, Value>>, system: Option<&str>) -> Result<Vec<Value>, ApiError> {
    let mut messages: Vec<Value> = given.into_iter().map(Value::from).collect();
    for (at, message) in messages.iter_mut().enumerate() {
        if message["role"] == "developer" {
            message["role"] = "system".into();
        }
        if !ROLES.iter().any(|it| message["role"] == *it) {
            let problem = format!("a message's role is developer or one of {}", ROLES.join(", "));
            return Err(ApiError::invalid(&format!("messages[{at}].role"), problem));
        }
        if message["role"] == "assistant"
            && message["content"].is_null()
            && message["tool_calls"].is_null()
        {
            message["content"] = message["refusal"].as_str().unwrap_or_default().into();
        }
        unpack_calls(message);
    }
    match (messages.first(), system) {
        (None, _) => return Err(ApiError::invalid("messages", "there is no message")),
        (Some(first), Some(system)) if first["role"] != "system" => {
            messages.insert(0, json!({ "role": "system", "content": system }));
        }
        _ => {}
    }
    Ok(messages)
}

fn render(language: &Language, given: Fields, tools: &Tools) -> Result<String, ApiError> {
    let unfit = |error: &dyn std::fmt::Display| ApiError::invalid("messages", error);
    let mut variables = given.chat_template_kwargs;
    variables.extend(given.reasoning_effort.map(|it| ("reasoning_effort".into(), it.into())));
    let messages = messages(given.messages, language.system.as_deref())?;
    let chat = json!({ "messages": messages, "chat_template_kwargs": variables });
    let chat = Chat::deserialize(&chat).map_err(|it| unfit(&it))?;
    let chat = tools.shown_in(chat, &messages, &language.tokenizer);
    language.literal.render(&chat).map_err(|it| unfit(&it))
}

fn plan(server: &Server, body: &Value) -> Result<Plan<Reply>, ApiError> {
    let (language, settings, given): (_, Settings, Fields) =
        (server.language()?, fields(body)?, fields(body)?);
    if let Some(key) =
        ["functions", "function_call", "audio"].into_iter().find(|it| body.get(it).is_some())
    {
        return Err(ApiError::invalid(
            key,
            format!("this server takes no `{key}`; it has text and `tools`"),
        ));
    }
    let tools = Tools::of(body)?;
    let scored = given
        .logprobs
        .unwrap_or(given.top_logprobs.is_some())
        .then(|| given.top_logprobs.unwrap_or(0));
    let schema = tools.schema(settings.schema(language));
    let mut text = render(language, given, &tools)?;
    if schema.is_some() {
        text += splitter::way_to_the_answer(&text);
    }
    let prompt = language.literal.encode(&text)?;
    let demands = Demands { scored, schema, usual_max_tokens: usize::MAX };
    let orders = settings.orders(language, &[prompt], &demands)?;
    let reply = |_| Reply {
        tokenizer: language.tokenizer.clone(),
        end_tokens: language.end_tokens.clone(),
        splitter: Splitter::new(&text, tools.clone(), demands.schema.is_some()),
        has_begun: false,
        content: String::new(),
        reasoning: String::new(),
        calls: Vec::new(),
        scores: scored.map(|_| Vec::new()),
        finish_reason: None,
    };
    Ok(Plan { settings, choices: orders.iter().map(reply).collect(), orders })
}

struct Reply {
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    splitter: Splitter,
    has_begun: bool,
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    /// For each token, if they are asked for.
    scores: Option<Vec<Value>>,
    finish_reason: Option<&'static str>,
}

impl Reply {
    fn score(&self, (token, logprob): (u32, f32)) -> Value {
        let bytes = self.tokenizer.token_bytes(token);
        // JSON has no infinity, and OpenAI gives this in its place.
        json!({ "token": String::from_utf8_lossy(&bytes), "logprob": logprob.max(-9999.0), "bytes": bytes })
    }

    fn scores_of(&self, piece: &Piece) -> Option<Value> {
        let scores = piece.scores.as_ref().filter(|_| !self.end_tokens.contains(&piece.token))?;
        let mut entry = self.score((piece.token, scores.chosen));
        entry["top_logprobs"] = scores.likeliest.iter().map(|&it| self.score(it)).collect();
        Some(entry)
    }

    /// Adds it to the message, and gives the same change for a stream.
    fn delta(&mut self, part: Part) -> Value {
        match part {
            Part::Answer(text) => {
                self.content += &text;
                json!({ "content": text })
            }
            Part::Reasoning(text) => {
                self.reasoning += &text;
                json!({ "reasoning_content": text })
            }
            Part::Call(call) => {
                let function =
                    json!({ "name": call.name, "arguments": call.arguments.to_string() });
                // Mistral's templates take back only ids of nine letters and digits.
                let mut call =
                    json!({ "id": unique_id()[..9], "type": "function", "function": function });
                self.calls.push(call.clone());
                call["index"] = (self.calls.len() - 1).into();
                json!({ "tool_calls": [call] })
            }
        }
    }
}

fn logprobs(scores: Option<Vec<Value>>) -> Option<Value> {
    scores.map(|it| json!({ "content": it, "refusal": null }))
}

impl Choice for Reply {
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    const ID_PREFIX: &str = "chatcmpl";

    fn add(&mut self, piece: &Piece) -> Vec<Value> {
        let chunk = |delta, scores: Option<Value>, reason: Option<&str>| json!({ "delta": delta, "logprobs": logprobs(scores.map(|it| vec![it])), "finish_reason": reason });
        let mut chunks = Vec::new();
        if !std::mem::replace(&mut self.has_begun, true) {
            chunks.push(chunk(json!({ "role": "assistant", "content": "" }), None, None));
        }
        let mut scores = self.scores_of(piece);
        self.scores.iter_mut().for_each(|all| all.extend(scores.clone()));
        for part in self.splitter.add(&piece.text, piece.stop.is_some()) {
            chunks.push(chunk(self.delta(part), scores.take(), None));
        }
        chunks.extend(scores.map(|it| chunk(json!({}), Some(it), None)));
        if let Some(stop) = piece.stop {
            let has_called = !self.calls.is_empty() && !stop.is_cut();
            self.finish_reason = Some(if has_called { "tool_calls" } else { finish_reason(stop) });
            chunks.push(chunk(json!({}), None, self.finish_reason));
        }
        chunks
    }

    fn whole(&self) -> Value {
        let content = Some(&self.content).filter(|it| !it.is_empty() || self.calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.clone().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.clone().into();
        }
        json!({ "message": message, "logprobs": logprobs(self.scores.clone()), "finish_reason": self.finish_reason })
    }
}
