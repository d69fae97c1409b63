//! Streams replies, and measures them.

use std::time::{Duration, Instant};

use crate::Wait;
use anyhow::Result;
use coracle::{
    Stats,
    models::{Generator, StopReason, TextStream, Tokenizer},
};
use serde_json::{Value, json};

use crate::cli::{
    devices::Devices,
    output::{note, note_paging, print_text},
    setup,
};

pub fn setup_time(stats: &Stats) -> Duration {
    stats.compile_time + stats.tuning_time
}

#[derive(Default)]
pub struct Reply {
    pub text: String,
    /// How many of its bytes were printed.
    shown: usize,
    pub uploaded_last_step: u64,
    dispatches_last_step: u64,
    /// In all steps but the prefill.
    uploaded_in_decoding: u64,
    prompt: Vec<u32>,
    cached_tokens: usize,
    tokens: Vec<u32>,
    stop_reason: &'static str,
    /// For each step, without compiling and tuning shaders. The first is the prefill.
    seconds: Vec<f64>,
}

impl Reply {
    /// With `show`, the text is printed as it comes. `max_tokens` is the user's limit.
    pub fn generate(
        generator: &mut Generator,
        (tokenizer, devices): (&Tokenizer, &Devices<'_>),
        prompt: Vec<u32>,
        max_tokens: Option<usize>,
        show: bool,
    ) -> Result<Self> {
        let replies = Self::generate_all(
            std::slice::from_mut(generator),
            (tokenizer, devices),
            &[prompt],
            max_tokens,
            show,
        );
        Ok(replies?.remove(0))
    }

    /// One for each prompt, as a batch. Only a lone reply can be shown as it comes.
    pub fn generate_all(
        generators: &mut [Generator],
        (tokenizer, devices): (&Tokenizer, &Devices<'_>),
        prompts: &[Vec<u32>],
        max_tokens: Option<usize>,
        show: bool,
    ) -> Result<Vec<Self>> {
        let (model, mut replies) = (generators[0].model().clone(), Vec::new());
        for (generator, prompt) in generators.iter_mut().zip(prompts) {
            let max_tokens = setup::max_tokens(max_tokens, &model, prompt.len());
            let cached_tokens = generator.start(prompt, max_tokens)?;
            replies.push((
                Self { cached_tokens, prompt: prompt.clone(), ..Self::default() },
                tokenizer.stream(prompt),
            ));
        }
        while !generators.iter().all(Generator::is_done) {
            let (before, started) = (devices.stats(), Instant::now());
            let next = Generator::next_tokens(generators).wait();
            if next.is_err() && show && !replies[0].0.tokens.is_empty() {
                print_text("\n")?;
            }
            let (next, after, elapsed) = (next?, devices.stats(), started.elapsed());
            let elapsed = elapsed.saturating_sub(setup_time(&after) - setup_time(&before));
            // The prompt's step is not typical. So the note waits for the next, and the text for it.
            let is_first = replies.iter().all(|(reply, _)| reply.tokens.is_empty());
            let waits = is_first
                && !generators.iter().all(Generator::is_done)
                && after.paging_since(&before).is_some();
            if !waits && !devices.has_helper() {
                note_paging(&before, &after);
            }
            for ((reply, stream), token) in replies.iter_mut().zip(next) {
                let Some(token) = token else { continue };
                reply.seconds.push(elapsed.as_secs_f64());
                reply.uploaded_last_step = after.uploaded - before.uploaded;
                reply.uploaded_in_decoding +=
                    if reply.tokens.is_empty() { 0 } else { reply.uploaded_last_step };
                reply.dispatches_last_step = after.dispatches - before.dispatches;
                reply.tokens.push(token);
                if !model.end_tokens().contains(&token) {
                    reply.add(&stream.push(token)?, show && !waits)?;
                }
            }
        }
        let finish = |((mut reply, stream), generator): ((Self, TextStream), &Generator)| {
            reply.add(&stream.finish()?, show)?;
            let (stop_reason, remark) = match generator.stop_reason() {
                Some(StopReason::EndToken) => ("end_token", None),
                Some(StopReason::StopString) => ("stop_string", None),
                Some(StopReason::MaxTokens) => {
                    ("max_tokens", Some("the reply reached --max-tokens"))
                }
                _ => ("context", Some("the reply filled the model's context")),
            };
            if show {
                print_text("\n")?;
                remark.inspect(|remark| note(format!("({remark})")));
            }
            Ok(Self { stop_reason, ..reply })
        };
        replies.into_iter().zip(&*generators).map(finish).collect()
    }

    fn add(&mut self, piece: &str, show: bool) -> Result<()> {
        self.text += piece;
        if show {
            print_text(&self.text[std::mem::replace(&mut self.shown, self.text.len())..])
        } else {
            Ok(())
        }
    }

    pub fn steps(&self) -> usize {
        self.tokens.len()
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
            "uploaded_per_token": self.uploaded_in_decoding / decode.len().max(1) as u64,
            "dispatches_last_step": self.dispatches_last_step,
        })
    }
}
