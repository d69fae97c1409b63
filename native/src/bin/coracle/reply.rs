//! Streams one reply, and measures it.

use std::time::Instant;

use anyhow::Result;
use coracle::models::{Generator, Tokenizer};
use coracle_native::Wait;
use serde_json::{Value, json};

use crate::output::{note, print_text};

#[derive(Default)]
pub struct Reply {
    pub text: String,
    pub uploaded_last_step: u64,
    dispatches_last_step: u64,
    prompt: Vec<u32>,
    cached_tokens: usize,
    tokens: Vec<u32>,
    stop_reason: &'static str,
    /// For each step, without shader compilation. The first is the prefill.
    seconds: Vec<f64>,
}

impl Reply {
    /// With `show`, the text is printed as it comes.
    pub fn generate(
        generator: &mut Generator,
        tokenizer: &Tokenizer,
        prompt: Vec<u32>,
        max_tokens: usize,
        show: bool,
    ) -> Result<Self> {
        let device = generator.model().device().clone();
        let mut reply =
            Self { cached_tokens: generator.start(&prompt, max_tokens)?, ..Self::default() };
        let mut stream = tokenizer.stream(&prompt);
        let mut text = String::new();
        let mut emit = |piece: String| {
            text += &piece;
            if show { print_text(&piece) } else { Ok(()) }
        };
        let mut has_ended = false;
        loop {
            let (before, started) = (device.stats(), Instant::now());
            let next = generator.next_token().wait();
            if next.is_err() && show && !reply.tokens.is_empty() {
                print_text("\n")?;
            }
            let Some(token) = next? else { break };
            let (after, elapsed) = (device.stats(), started.elapsed());
            reply.seconds.push(
                elapsed.saturating_sub(after.compile_time - before.compile_time).as_secs_f64(),
            );
            reply.uploaded_last_step = after.uploaded - before.uploaded;
            reply.dispatches_last_step = after.dispatches - before.dispatches;
            reply.tokens.push(token);
            has_ended = generator.model().end_tokens().contains(&token);
            if !has_ended {
                emit(stream.push(token)?)?;
            }
        }
        emit(stream.finish()?)?;

        let (stop_reason, remark) = match has_ended {
            true => ("end_token", None),
            false if reply.tokens.len() == max_tokens => {
                ("max_tokens", Some("the reply reached --max-tokens"))
            }
            false => ("context", Some("the reply filled the model's context")),
        };
        if show {
            print_text("\n")?;
            remark.inspect(|remark| note(format!("({remark})")));
        }
        Ok(Self { text, prompt, stop_reason, ..reply })
    }

    pub fn to_json(&self) -> Value {
        let rate =
            |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
        let (prefill, decode) = self.seconds.split_first().unwrap_or((&0.0, &[]));
        json!({
            "text": self.text,
            "prompt_tokens": self.prompt,
            "cached_tokens": self.cached_tokens,
            "tokens": self.tokens,
            "stop_reason": self.stop_reason,
            "prefill_tokens_per_s": rate(self.prompt.len() - self.cached_tokens, *prefill),
            "decode_tokens_per_s": rate(decode.len(), decode.iter().sum()),
            "dispatches_last_step": self.dispatches_last_step,
        })
    }
}
