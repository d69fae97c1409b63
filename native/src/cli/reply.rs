//! Streams replies, and measures them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::Wait;
use anyhow::Result;
use coracle::{
    Stats,
    models::{
        self, Generator, LanguageModel, ReplyOptions, Schemas, Scores, StopReason, Tokenizer,
    },
};
use serde_json::{Value, json};

use crate::cli::{
    decoding::Decoding,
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
    scores: Vec<Scores>,
    /// One that was interrupted has none.
    stop_reason: Option<StopReason>,
    /// For each step, without compiling and tuning shaders. The first is the prefill.
    seconds: Vec<f64>,
}

/// What all replies of a command share.
pub struct Writer<'a> {
    pub tokenizer: &'a Tokenizer,
    devices: &'a Devices<'a>,
    /// The user's limit.
    pub max_tokens: Option<usize>,
    stop_strings: &'a [String],
    schema: Option<(Schemas, String)>,
    /// Once it is set, replies end with the step that is running.
    pub is_interrupted: Arc<AtomicBool>,
}

impl<'a> Writer<'a> {
    pub fn new(
        flags: &'a Decoding,
        (model, tokenizer): (&LanguageModel, &'a Tokenizer),
        devices: &'a Devices<'a>,
    ) -> Result<Self> {
        let prepare =
            |schema: &Value| anyhow::Ok((Schemas::new(model, tokenizer)?, schema.to_string()));
        Ok(Self {
            tokenizer,
            devices,
            max_tokens: flags.max_tokens,
            stop_strings: &flags.stop,
            schema: flags.json_schema.as_ref().map(prepare).transpose()?,
            is_interrupted: Arc::default(),
        })
    }

    fn start(&self, generator: &mut Generator, prompt: &[u32]) -> Result<(Reply, models::Reply)> {
        let max_tokens = setup::max_tokens(self.max_tokens, generator.model(), prompt.len());
        let mut options = ReplyOptions::new(max_tokens).stop_at(self.stop_strings.into());
        if let Some((schemas, schema)) = &self.schema {
            options = options.guided_by(schemas.guide(schema)?);
        }
        let text = models::Reply::start(generator, self.tokenizer, prompt, options)?;
        Ok((
            Reply {
                cached_tokens: text.cached_tokens(),
                prompt: prompt.into(),
                ..Reply::default()
            },
            text,
        ))
    }

    /// With `show`, the text is printed as it comes.
    pub fn write(&self, generator: &mut Generator, prompt: Vec<u32>, show: bool) -> Result<Reply> {
        Ok(self.write_all(std::slice::from_mut(generator), &[prompt], show)?.remove(0))
    }

    /// One for each prompt, as a batch. Only a lone reply can be shown as it comes.
    pub fn write_all(
        &self,
        generators: &mut [Generator],
        prompts: &[Vec<u32>],
        show: bool,
    ) -> Result<Vec<Reply>> {
        let started = generators.iter_mut().zip(prompts).map(|(it, prompt)| self.start(it, prompt));
        let (mut replies, devices) = (started.collect::<Result<Vec<_>>>()?, self.devices);
        while !generators.iter().all(Generator::is_done) && !self.is_interrupted.load(Relaxed) {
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
            for (((reply, text), token), generator) in
                replies.iter_mut().zip(next).zip(&mut *generators)
            {
                let Some(token) = token else { continue };
                reply.seconds.push(elapsed.as_secs_f64());
                reply.uploaded_last_step = after.uploaded - before.uploaded;
                reply.uploaded_in_decoding +=
                    if reply.tokens.is_empty() { 0 } else { reply.uploaded_last_step };
                reply.dispatches_last_step = after.dispatches - before.dispatches;
                reply.tokens.push(token);
                let piece = text.add(generator, token)?;
                reply.scores.extend(piece.scores);
                reply.add(&piece.text, show && !waits)?;
            }
        }
        let finish = |((mut reply, _), generator): ((Reply, _), &Generator)| {
            reply.stop_reason = generator.stop_reason();
            if show {
                reply.add("", true)?;
                print_text("\n")?;
                reply.remark().inspect(|remark| note(format!("({remark})")));
            }
            Ok(reply)
        };
        replies.into_iter().zip(&*generators).map(finish).collect()
    }
}

impl Reply {
    /// Why it may be unfinished, if it may.
    pub fn remark(&self) -> Option<&'static str> {
        match self.stop_reason {
            Some(StopReason::MaxTokens) => Some("the reply reached --max-tokens"),
            Some(StopReason::Context) => Some("the reply filled the model's context"),
            Some(_) => None,
            None => Some("the reply was stopped"),
        }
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
        let mut result = json!({
            "text": self.text,
            "prompt_tokens": self.prompt,
            "cached_tokens": self.cached_tokens,
            "tokens": self.tokens,
            "stop_reason": self.stop_reason.map_or("interrupted", StopReason::name),
            "prefill_tokens_per_s": rate(self.prompt.len() - self.cached_tokens, *prefill),
            "decode_tokens_per_s": rate(decode.len(), decode.iter().sum()),
            "uploaded_per_token": self.uploaded_in_decoding / decode.len().max(1) as u64,
            "dispatches_last_step": self.dispatches_last_step,
        });
        if !self.scores.is_empty() {
            result["logprobs"] = self.scores.iter().map(|it| it.chosen).collect();
            result["top_logprobs"] = self.scores.iter().map(|it| json!(it.likeliest)).collect();
        }
        result
    }
}
