//! `/v1/completions`, which continues a text as it is.

use axum::{
    extract::{Request, State},
    response::Response,
};
use coracle::models::{Piece, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Server,
    answer::{Choice, Plan, finish_reason, respond},
    error::ApiError,
    routes::{Shared, fields, read},
    settings::{Demands, Settings, Texts},
};

/// The protocol's own.
const USUAL_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, a list of tokens, or a list of either")]
enum Prompts {
    Texts(Texts),
    Tokens(Vec<u32>),
    ManyTokens(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
struct Fields {
    prompt: Prompts,
    logprobs: Option<usize>,
    #[serde(default)]
    echo: bool,
    #[serde(default)]
    suffix: String,
    best_of: Option<usize>,
}

pub(super) async fn answer(State(server): Shared, request: Request) -> Result<Response, ApiError> {
    respond(&server, read(&server, request, plan).await?).await
}

fn plan(server: &Server, body: &Value) -> Result<Plan<Completion>, ApiError> {
    let (language, settings, given): (_, Settings, Fields) =
        (server.language()?, fields(body)?, fields(body)?);
    for (is_asked, key, what) in [
        (!given.suffix.is_empty(), "suffix", "a suffix"),
        (given.best_of.is_some_and(|it| it > settings.choices()), "best_of", "a best_of above n"),
        (given.echo && given.logprobs.is_some(), "echo", "the log probabilities of a prompt"),
    ] {
        if is_asked {
            return Err(ApiError::invalid(key, format!("this server does not support {what}")));
        }
    }
    let tokenizer = &language.tokenizer;
    let prompts = match &given.prompt {
        Prompts::Texts(texts) => {
            texts.all().iter().map(|it| tokenizer.encode(it)).collect::<Result<_, _>>()?
        }
        Prompts::Tokens(tokens) => vec![tokens.clone()],
        Prompts::ManyTokens(all) => all.clone(),
    };
    let demands = Demands {
        scored: given.logprobs,
        schema: settings.schema(language),
        usual_max_tokens: USUAL_MAX_TOKENS,
    };
    let (orders, mut choices) = (settings.orders(language, &prompts, &demands)?, Vec::new());
    for (at, order) in orders.iter().enumerate() {
        let prompt = match &given.prompt {
            Prompts::Texts(texts) => texts.all()[at / settings.choices()].clone(),
            _ => tokenizer.decode(&order.prompt)?,
        };
        choices.push(Completion {
            tokenizer: tokenizer.clone(),
            end_tokens: language.end_tokens.clone(),
            offset: prompt.chars().count(),
            text: if given.echo { prompt } else { String::new() },
            sent: 0,
            scores: given.logprobs.map(|_| Vec::new()),
            finish_reason: None,
        });
    }
    Ok(Plan { settings, orders, choices })
}

struct Completion {
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    text: String,
    /// How many of its bytes a stream has had.
    sent: usize,
    /// The characters of the prompt, and of the tokens so far.
    offset: usize,
    /// For each token, its entry in each of the [`COLUMNS`].
    scores: Option<Vec<[Value; 4]>>,
    finish_reason: Option<&'static str>,
}

const COLUMNS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

impl Completion {
    /// With what follows so many bytes of the text, and so many scores.
    fn since(&self, bytes: usize, scores: usize) -> Value {
        let table = |rows: &[[Value; 4]]| -> Value {
            let column = |at: usize| rows.iter().map(|it| it[at].clone()).collect::<Value>();
            COLUMNS.iter().enumerate().map(|(at, &name)| (name, column(at))).collect()
        };
        let logprobs = self.scores.as_ref().map(|it| table(&it[scores..]));
        json!({ "text": self.text[bytes..], "logprobs": logprobs, "finish_reason": self.finish_reason })
    }
}

impl Choice for Completion {
    const OBJECTS: [&str; 2] = ["text_completion"; 2];
    const ID_PREFIX: &str = "cmpl";

    fn add(&mut self, piece: &Piece) -> Vec<Value> {
        let name = |token| String::from_utf8_lossy(&self.tokenizer.token_bytes(token)).into_owned();
        let scored = self.scores.as_ref().map_or(0, Vec::len);
        if let Some((all, scores)) = self.scores.as_mut().zip(piece.scores.as_ref())
            && !self.end_tokens.contains(&piece.token)
        {
            // Parts of characters share a name, which the likeliest of them keeps.
            let likeliest = scores.likeliest.iter().rev().map(|it| (name(it.0), it.1.max(-9999.0)));
            let token = name(piece.token);
            all.push([
                json!(token),
                scores.chosen.max(-9999.0).into(),
                likeliest.collect(),
                self.offset.into(),
            ]);
            self.offset += token.chars().count();
        }
        self.text += &piece.text;
        self.finish_reason = piece.stop.map(finish_reason);
        let sent = std::mem::replace(&mut self.sent, self.text.len());
        vec![self.since(sent, scored)]
    }

    fn whole(&self) -> Value {
        self.since(0, 0)
    }
}
