//! `coracle finetune`

mod data;
mod folder;
mod trainer;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use coracle::{
    DType,
    models::{Finetuning, LanguageModel, Tokenizer},
    nn::Module,
    optim::{AdamW, Optimizer},
};
use coracle_native::{
    LocalModel, SummaryWriter, Wait,
    distributed::{self, DataParallel, ParallelOptions, World},
};
use indicatif::HumanDuration;
use serde_json::json;

use self::{
    data::{Example, Examples},
    folder::RunFolder,
    trainer::Trainer,
};
use crate::{
    arguments::Finetune,
    devices::{Devices, on_devices},
    output::{keep_quiet, note, note_paging, print_line},
    setup,
};

/// SIGTERM ended the run after this step.
#[derive(Debug)]
pub struct Stopped(usize);

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SIGTERM stopped the run; step {} is saved, and --resume goes on from it", self.0)
    }
}

impl std::error::Error for Stopped {}

/// A run that is ready for its next step.
struct Run<'a> {
    arguments: &'a Finetune,
    base: LocalModel,
    folder: RunFolder<'a>,
    trainer: Trainer<'a>,
    examples: Box<dyn Iterator<Item = coracle::Result<Example>>>,
    batch_size: usize,
}

pub fn run(arguments: &Finetune, json: bool) -> Result<()> {
    let stopped = distributed::run(|world| {
        if world.rank() > 0 {
            keep_quiet();
        }
        let outcome = on_devices(&arguments.device, world, |devices| {
            Run::prepare(arguments, world, devices)?.train(devices, json)
        });
        if world.size() == 1 { outcome } else { outcome.context(format!("rank {}", world.rank())) }
    })?;
    stopped.map_or(Ok(()), |it| Err(it.into()))
}

fn dtype_named(name: &str) -> DType {
    [DType::F16, DType::BF16].into_iter().find(|it| it.name() == name).unwrap_or(DType::F32)
}

impl<'a> Run<'a> {
    fn prepare(
        arguments: &'a Finetune,
        world: &'a World,
        devices: &mut Devices<'_>,
    ) -> Result<Self> {
        let (device, last) = (devices.first().clone(), arguments.steps);
        let Finetune { checkpoint_every: every, lr, out, .. } = arguments;
        let (lr, out) = (lr.map_or("unset".into(), |it| it.to_string()), out.display());
        let flags = format!("--steps {last}\n--checkpoint-every {every}\n--lr {lr}\n--out {out}");
        world.agree("their settings", &flags)?;
        let mut base = world.rank_zero_first(|| setup::hub().open(&arguments.model))?;
        let (mut model, tokenizer) =
            (LanguageModel::load(&base, &device).wait()?, Tokenizer::load(&base).wait()?);
        let mut folder = RunFolder::open(&arguments.out, arguments.resume, world, &device)?;
        folder.setting(
            "a model with the hash",
            Some(folder::fingerprint(&model)?),
            String::new(),
        )?;
        let batch_size = folder.setting("--batch-size", arguments.batch_size, 4)?;
        let seq_len =
            folder.setting("--seq-len", arguments.seq_len, model.context_len().min(256))?;
        let seed = folder.setting("--seed", arguments.seed, 0)?;
        let rank = folder.setting("--lora-rank", arguments.lora_rank, 0)?;
        let format = folder.setting(
            "--quantize",
            arguments.quantize.map(|it| it.to_string()),
            String::new(),
        )?;
        if !format.is_empty() {
            ensure!(
                rank > 0,
                "quantised weights cannot be trained; pass --lora-rank with --quantize"
            );
            base = world.rank_zero_first(|| setup::quantised(base, Some(format.parse()?)))?;
            model = LanguageModel::load(&base, &device).wait()?;
        }
        let mixed = folder.setting(
            "--mixed-precision",
            arguments.mixed_precision.clone(),
            String::new(),
        )?;
        let dtype = dtype_named(&mixed);
        let scaler = (dtype == DType::F16).then(|| folder.scaler()).transpose()?;
        let context = model.context_len();
        ensure!(
            seq_len <= context,
            "--seq-len is {seq_len}, but the model's context holds {context} tokens"
        );
        let examples = Examples::read(&arguments.data, &model, &tokenizer, seq_len)?;
        folder.setting("data with the hash", Some(examples.fingerprint()), String::new())?;

        let model = devices.place(model, |model, all| match rank {
            0 => model.split_for_training(all),
            _ => model.split(all, 0),
        })?;
        model.device().manual_seed(seed);
        let (tuning, usual_lr) = match rank {
            0 => (Finetuning::full(&model).wait()?, 5e-5),
            _ => (Finetuning::lora(&model, rank)?, 2e-4),
        };
        let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(usual_lr))?;
        folder.resume(&tuning, &mut optimizer)?;
        arguments.lr.map_or(Ok(()), |lr| optimizer.set_lr(0, lr))?;
        let options = ParallelOptions::default()
            .gradient_dtype(dtype_named(
                arguments.compress_gradients.as_deref().unwrap_or_default(),
            ))
            .shard_state(arguments.shard_optimizer);
        let optimizer = DataParallel::new(world, &tuning, optimizer, options)?;

        let done = optimizer.optimizer().steps() as usize;
        ensure!(done <= last, "the run has taken {done} steps already; pass more --steps");
        let trained: usize = tuning.parameters().iter().map(|it| it.tensor().numel()).sum();
        let ranks =
            if world.size() > 1 { format!(" on {} ranks", world.size()) } else { String::new() };
        note(format!("training {trained} parameters{ranks}, from step {done} to {last}"));
        if batch_size < world.size() {
            note(format!(
                "--batch-size {batch_size} is that of all ranks together, so some get no example"
            ));
        }
        let (micro_batch, width) = (arguments.micro_batch.unwrap_or(batch_size), examples.width);
        let device = model.device().clone();
        let trainer =
            Trainer { world, tuning, optimizer, device, micro_batch, width, dtype, scaler };
        let examples = Box::new(examples.stream(seed, done * batch_size)?);
        Ok(Self { arguments, base, folder, trainer, examples, batch_size })
    }

    fn train(mut self, devices: &Devices<'_>, json: bool) -> Result<Option<Stopped>> {
        let (arguments, world) = (self.arguments, self.trainer.world);
        let (done, last) = (self.trainer.optimizer.optimizer().steps() as usize, arguments.steps);
        let mut log = (world.rank() == 0)
            .then(|| SummaryWriter::new(arguments.out.join("logs")))
            .transpose()?;
        log.iter_mut().try_for_each(|log| log.purge_from(done as u64 + 1))?;
        let is_terminated = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(signal_hook::consts::SIGTERM, is_terminated.clone())?;

        let (mut losses, mut uploaded_last_step, started) = (Vec::new(), 0, Instant::now());
        for step in done + 1..=last {
            let batch =
                self.examples.by_ref().take(self.batch_size).collect::<Result<Vec<_>, _>>()?;
            let (before, step_started) = (devices.stats(), Instant::now());
            let loss = self.trainer.step(&batch)?;
            let (after, seconds) = (devices.stats(), step_started.elapsed().as_secs_f32());
            ensure!(loss.is_finite(), "the loss of step {step} is {loss}; lower --lr");
            losses.push(loss);
            uploaded_last_step = after.uploaded - before.uploaded;
            // The first step of a run has no optimizer state to move yet.
            if step > 1 || last == 1 {
                note_paging(&before, &after);
            }
            let left = HumanDuration(
                started.elapsed().mul_f64((last - step) as f64 / losses.len() as f64),
            );
            note(format!("step {step}/{last}: loss {loss:.4}, {seconds:.2} s, {left} left"));
            if let Some(log) = &mut log {
                log.add_scalar("train/loss", loss, step as u64)?;
                log.add_scalar("train/seconds", seconds, step as u64)?;
            }
            let stops = step < last && world.any(is_terminated.load(Relaxed));
            if step % arguments.checkpoint_every == 0 || step == last || stops {
                self.save(step)?;
            }
            if stops {
                return Ok(Some(Stopped(step)));
            }
        }
        if world.rank() > 0 {
            return Ok(None);
        }
        if done == last {
            self.export()?;
        }
        let (out, traffic) =
            (arguments.out.display().to_string(), self.trainer.optimizer.traffic());
        if !json {
            return print_line(out).map(|()| None);
        }
        let traffic = json!({ "buckets": traffic.buckets, "reduced": traffic.reduced, "broadcast": traffic.broadcast });
        let result = json!({ "losses": losses, "steps": last, "out": out, "ranks": world.size(), "traffic": traffic });
        devices.print_result(result, uploaded_last_step).map(|()| None)
    }

    /// Every rank takes part, and rank 0 writes.
    fn save(&mut self, step: usize) -> Result<()> {
        let Some(checkpoint) = self.trainer.optimizer.checkpoint(&self.trainer.tuning)? else {
            return Ok(());
        };
        self.trainer.check_is_finite(step)?;
        self.folder.save_checkpoint(checkpoint, self.trainer.scaler.as_ref())?;
        self.export()
    }

    fn export(&self) -> Result<()> {
        self.folder.export(&self.trainer.tuning, &self.arguments.model, &self.base)
    }
}
