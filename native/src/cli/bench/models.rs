//! Whole language models: generating, paging and training.

use std::{
    future::poll_fn,
    pin::pin,
    time::{Duration, Instant},
};

use crate::Wait;
use anyhow::Result;
use coracle::{
    BlockFormat, ByteSize, DeviceKind, Tensor, compile,
    models::{Finetuning, Generator, LanguageModel, Sampling},
    nn::Module,
    optim::{AdamW, Optimizer},
};

use super::{Report, median, synthetic::SyntheticModel};
use crate::cli::{arguments::Bench, output::note_paging};

fn some_tokens(count: usize, model: &LanguageModel) -> Vec<u32> {
    (0..count).map(|at| ((at * 7919 + 100) % model.vocabulary_len()) as u32).collect()
}

impl Report<'_> {
    fn synthetic(&self, model: SyntheticModel) -> Result<LanguageModel> {
        Ok(LanguageModel::load(&model, &self.device).wait()?)
    }

    /// The tokens each second of the prefill and of the decode steps.
    fn rates(&mut self, model: &LanguageModel) -> Result<[f64; 2]> {
        let &Bench { prompt_tokens, decode_tokens, repeats, .. } = self.arguments;
        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for _ in 0..=repeats {
            let mut prompt = some_tokens(prompt_tokens, model);
            let mut generator = Generator::new(model.clone(), Sampling::greedy());
            // After an end token it starts afresh from the cache.
            let mut step = || -> Result<f64> {
                let before = self.device.stats();
                let seconds = self.time(|| {
                    if generator.is_done() {
                        generator.start(&prompt, usize::MAX)?;
                    }
                    generator.next_token().wait().map(|token| prompt.extend(token))
                });
                self.uploaded_last_step = self.device.stats().uploaded - before.uploaded;
                self.arguments
                    .model
                    .iter()
                    .for_each(|_| note_paging(&before, &self.device.stats()));
                seconds
            };
            prefill.push(prompt_tokens as f64 / step()?);
            decode.push(
                decode_tokens as f64 / (0..decode_tokens).map(|_| step()).sum::<Result<f64>>()?,
            );
            // A step that was run ahead must not count for the next prompt.
            self.device.synchronize().wait()?;
        }
        Ok([prefill, decode].map(|mut all| median(all.split_off(1))))
    }

    fn record_rates(&mut self, prefix: &str, model: &LanguageModel) -> Result<()> {
        let (&Bench { prompt_tokens, decode_tokens, .. }, rates) =
            (self.arguments, self.rates(model)?);
        for ((phase, count), rate) in
            [("prefill", prompt_tokens), ("decode", decode_tokens)].into_iter().zip(rates)
        {
            let key = format!("{prefix}{phase}_tokens_per_s");
            self.record(&key, &format!("{phase} of {count}"), rate, "tokens/s")?;
        }
        Ok(())
    }

    /// The cold first token includes compiling the shaders and uploading the weights.
    pub(super) fn generation(&mut self, model: &LanguageModel) -> Result<()> {
        for state in ["cold", "warm"] {
            let (mut generator, started) =
                (Generator::new(model.clone(), Sampling::greedy()), Instant::now());
            generator.start(&some_tokens(self.arguments.prompt_tokens, model), 1)?;
            generator.next_token().wait()?;
            let (key, label) = (format!("{state}_first_token_ms"), format!("first token, {state}"));
            self.record(&key, &label, 1e3 * started.elapsed().as_secs_f64(), "ms")?;
        }
        self.record_rates("", model)
    }

    pub(super) fn plain_model(&mut self) -> Result<()> {
        self.heading("A model of 135M random weights, in bf16")?;
        self.generation(&self.synthetic(SyntheticModel::new(None))?)
    }

    pub(super) fn quantised_model(&mut self) -> Result<()> {
        self.heading("The same in q4_0")?;
        self.record_rates(
            "quantised_",
            &self.synthetic(SyntheticModel::new(Some(BlockFormat::Q4_0)))?,
        )
    }

    /// The CPU reads weights where they lie, and so has nothing to page.
    pub(super) fn paged_model(&mut self) -> Result<()> {
        let (Some(usual), false) =
            (self.device.stats().budget, self.device.info().kind == DeviceKind::Cpu)
        else {
            return Ok(());
        };
        let budget = ByteSize(usual.min(ByteSize::mib(128).0));
        self.heading(&format!("The same in bf16, paged within {budget}"))?;
        self.device.set_budget(budget).wait()?;
        let outcome = self.record_rates("paged_", &self.synthetic(SyntheticModel::new(None))?);
        self.device.set_budget(ByteSize(usual)).wait()?;
        outcome
    }

    pub(super) fn training(&mut self) -> Result<()> {
        self.heading("Training it")?;
        let model = self.synthetic(SyntheticModel::new(None))?;
        let [batch, length] = if self.is_real_gpu() { [4, 256] } else { [1, 32] };
        let tokens = some_tokens(batch * length, &model).into_iter().map(u32::cast_signed);
        let tokens = Tensor::from_vec(tokens.collect(), [batch, length], &self.device)?;
        let tuning = Finetuning::lora(&model, 8)?;
        let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(1e-4))?;
        let backward = |it: &[Tensor]| tuning.loss(&it[0], &it[0])?.backward().map(|()| Vec::new());
        let mut train = compile(backward).with_state(&tuning);
        let seconds = self.seconds(|| train.step(&mut optimizer, &[&tokens]).wait().map(drop))?;
        let label = format!("LoRA of rank 8, on {batch} x {length} tokens");
        self.record("training_tokens_per_s", &label, tokens.numel() as f64 / seconds, "tokens/s")
    }

    /// What the host does for a token, beside the part of that in which wgpu records the dispatches:
    /// in a generator, and in plain lazy code.
    pub(super) fn host_time(&mut self) -> Result<()> {
        if self.device.info().kind == DeviceKind::Cpu {
            return Ok(());
        }
        let model = self.synthetic(SyntheticModel::narrow())?;
        let mut generator = Generator::new(model.clone(), Sampling::greedy());
        generator.start(&[1], usize::MAX)?;
        // The model has no end token, so each of these is a step.
        let [whole, recording] =
            self.host_times(async || generator.next_token().await.map(drop))?;
        self.record("decode_host_us", "host time of a decode step", whole, "µs")?;
        self.record("decode_recording_us", "of that, wgpu recording it", recording, "µs")?;

        let mut cache = model.new_cache(1)?;
        let [whole, _] = self.host_times(async || {
            let token = Tensor::from_vec(vec![1i32], [1, 1], model.device())?;
            let best = model.forward(&token, &mut cache).await?.argmax(-1, false)?;
            best.item::<i32>().await.map(drop)
        })?;
        self.record("lazy_decode_host_us", "host time of that step as lazy code", whole, "µs")
    }

    /// The medians, in µs, of the time in which a step keeps this thread busy, and of wgpu's recording.
    /// Neither has the submits themselves, in which a driver may wait.
    fn host_times(&self, mut step: impl AsyncFnMut() -> coracle::Result<()>) -> Result<[f64; 2]> {
        let (mut whole, mut recording) = (Vec::new(), Vec::new());
        for _ in 0..200 {
            let (before, mut step, mut busy) = (self.device.stats(), pin!(step()), Duration::ZERO);
            let timed = poll_fn(|task| {
                let started = Instant::now();
                let progress = step.as_mut().poll(task);
                busy += started.elapsed();
                progress
            });
            timed.wait()?;
            let after = self.device.stats();
            whole.push(busy.saturating_sub(after.submit_time - before.submit_time).as_secs_f64());
            recording.push((after.recording_time - before.recording_time).as_secs_f64());
        }
        self.device.synchronize().wait()?;
        Ok([whole, recording].map(|it| 1e6 * median(it)))
    }
}
