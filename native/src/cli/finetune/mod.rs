//! `coracle finetune`

mod arguments;
mod best;
mod data;
mod dry_run;
mod folder;
mod health;
mod prepare;
mod progress;
mod reading;
mod recipe;
mod results;
mod room;
mod signals;
mod trainer;
mod validation;

use std::{fmt, path::PathBuf, time::Instant};

use crate::{
    SummaryWriter,
    distributed::{self, World},
    save_checkpoint,
};
use anyhow::{Context, Result, anyhow, bail};
use coracle::{Checkpoint, DeviceKind};
use serde_json::json;

pub use self::arguments::Finetune;
use self::{
    best::Best,
    data::Example,
    folder::{CHECKPOINT, RunFolder, unused_name},
    health::Health,
    progress::Progress,
    results::Results,
    signals::{Listener, Signal},
    trainer::Trainer,
    validation::Validation,
};
use crate::cli::{
    devices::{Devices, on_devices},
    output::{keep_quiet, note, note_paging, print_line},
};

const USUAL_SEQ_LEN: usize = 256;
/// The note that has a [`health::Record`].
const HEALTH: &str = "health";
/// A run that has diverged gets so many steps to come back, since a spike passes.
const STEPS_TO_RECOVER: usize = 100;

/// A signal ended the run after this step.
#[derive(Debug)]
pub struct Stopped(Signal, usize);

impl Stopped {
    pub fn status(&self) -> u8 {
        self.0.status()
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(signal, step) = self;
        write!(f, "{signal} stopped the run; step {step} is saved, and --resume goes on from it")
    }
}

impl std::error::Error for Stopped {}

/// A run that is ready for its next step.
struct Run<'a> {
    arguments: &'a Finetune,
    folder: RunFolder<'a>,
    results: Results,
    trainer: Trainer<'a>,
    health: Health,
    /// Rank 0 alone tends it.
    best: Best,
    examples: Box<dyn Iterator<Item = coracle::Result<Example>>>,
    batch_size: usize,
    validation: Option<Validation>,
    last_step: usize,
    checkpoint_every: usize,
}

pub fn run(arguments: &Finetune, json: bool) -> Result<()> {
    if arguments.dry_run {
        return dry_run::run(arguments, json);
    }
    let stopped = distributed::run(|world| {
        if world.rank() > 0 {
            keep_quiet();
        }
        let (mut saved, mut best) = (None, None);
        let outcome = on_devices(&arguments.device, world, |devices| {
            let mut run = Run::prepare(arguments, world, devices)?;
            let outcome = run.train(devices, json, &mut saved);
            best = run.best.remark();
            outcome
        });
        let outcome = outcome.map_err(|error| match saved {
            None => error,
            Some(0) => anyhow!("{error:#}; the run has saved no checkpoint"),
            Some(step) => anyhow!(
                "{error:#}; the checkpoint {} has step {step}, and --resume goes on from it",
                arguments.out.join(CHECKPOINT).display()
            ),
        });
        let outcome = match (outcome, best) {
            (Err(error), Some(best)) => Err(anyhow!("{error:#}; {best}")),
            (outcome, best) => outcome.inspect(|_| best.into_iter().for_each(note)),
        };
        if world.size() == 1 { outcome } else { outcome.context(format!("rank {}", world.rank())) }
    })?;
    stopped.map_or(Ok(()), |it| Err(it.into()))
}

impl Run<'_> {
    /// Until the training is over, `saved` has the step of the checkpoint, for the message of an error.
    fn train(
        &mut self,
        devices: &Devices<'_>,
        json: bool,
        saved: &mut Option<usize>,
    ) -> Result<Option<Stopped>> {
        let (arguments, world) = (self.arguments, self.trainer.world);
        let (done, last) = (self.trainer.steps(), self.last_step);
        *saved = Some(done);
        let mut log = (world.rank() == 0)
            .then(|| SummaryWriter::new(arguments.out.join("logs")))
            .transpose()?;
        log.iter_mut().try_for_each(|log| log.purge_from(done as u64 + 1))?;
        let mut progress = Progress::start(log, last);
        if done < last {
            self.health.start(&self.trainer)?;
            self.validate(&mut progress)?;
        }
        if 0 < done && done < last && world.rank() == 0 {
            // They may be kept with the checkpoint, as the best.
            if self.results.are_behind {
                self.results.write(&self.trainer.tuning, done)?;
            }
            self.best.after_save(done, self.merit());
        }
        let (signals, mut diverged_at) = (Listener::start()?, None);

        progress.restart();
        let mut uploaded_last_step = 0;
        let is_on_gpu = self.trainer.device.info().kind != DeviceKind::Cpu;
        for step in done + 1..=last {
            let batch =
                self.examples.by_ref().take(self.batch_size).collect::<Result<Vec<_>, _>>()?;
            let before = devices.stats();
            let (loss, after) = (self.trainer.step(&batch), devices.stats());
            progress.catch_up()?;
            progress.running = Some((step, loss?));
            uploaded_last_step = after.uploaded - before.uploaded;
            // The first step of a run has no optimizer state to move yet.
            if step > 1 || last == 1 {
                note_paging(&before, &after);
            }
            // Otherwise the step is all but over, and the next would only hold up its line.
            let is_worth_running_ahead = (is_on_gpu && self.trainer.backward.is_some())
                && (step > done + 1 && after.paging_since(&before).is_none());
            let is_due = step == last || step % self.checkpoint_every == 0;
            if is_due || !is_worth_running_ahead {
                progress.catch_up()?;
            }
            let signal = if step < last { signals.heard(world) } else { None };
            if !is_due && signal.is_none() {
                continue;
            }
            progress.catch_up()?;
            let is_end = step == last || signal.is_some();
            match self.health.symptom(&self.trainer)? {
                None => {
                    diverged_at = None;
                    self.validate(&mut progress)?;
                    self.save(saved)?;
                }
                Some(symptom)
                    if is_end || step >= *diverged_at.get_or_insert(step) + STEPS_TO_RECOVER =>
                {
                    let aside = self
                        .set_aside()?
                        .map(|it| format!(" (that step is kept in {})", it.display()));
                    bail!(
                        "the run has diverged by step {step}: {symptom}{}; lower --lr",
                        aside.unwrap_or_default()
                    );
                }
                Some(symptom) => note(format!("step {step} is not saved, since {symptom}")),
            }
            if let Some(signal) = signal {
                return Ok(Some(Stopped(signal, step)));
            }
            progress.step_started = Instant::now();
        }
        if world.rank() > 0 {
            return Ok(None);
        }
        if done == last {
            self.results.write(&self.trainer.tuning, last)?;
        }
        *saved = None;
        let (out, traffic) =
            (arguments.out.display().to_string(), self.trainer.optimizer.traffic());
        if !json {
            return print_line(out).map(|()| None);
        }
        let traffic = json!({ "buckets": traffic.buckets, "reduced": traffic.reduced, "broadcast": traffic.broadcast });
        let mut result = json!({ "losses": progress.losses, "steps": last, "out": out, "ranks": world.size(), "traffic": traffic });
        if let Some(validation) = &self.validation {
            (result["validation"], result["best"]) = (validation.to_json(), self.best.to_json());
        }
        devices.print_result(result, uploaded_last_step).map(|()| None)
    }

    fn validate(&mut self, progress: &mut Progress) -> Result<()> {
        self.validation
            .iter_mut()
            .try_for_each(|it| it.measure(&self.trainer, self.health.at_once, progress))
    }

    /// The loss by which the best checkpoint is chosen.
    fn merit(&self) -> f32 {
        self.validation.as_ref().and_then(Validation::last_loss).unwrap_or(self.health.loss)
    }

    /// Every rank takes part, and rank 0 gets it.
    fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        let checkpoint = self.trainer.optimizer.checkpoint(&*self.trainer.tuning)?;
        Ok(checkpoint.map(|it| self.folder.with_notes(it, self.trainer.scaler.as_ref())))
    }

    fn save(&mut self, saved: &mut Option<usize>) -> Result<()> {
        let (step, record) = (self.trainer.steps(), self.health.record);
        if let Some(checkpoint) = self.checkpoint()? {
            let checkpoint =
                record.iter().fold(checkpoint, |it, record| it.with_note(HEALTH, record));
            let (weights, small_files) = self.results.names();
            self.best.before_save(self.merit(), weights, &small_files)?;
            save_checkpoint(self.arguments.out.join(CHECKPOINT), &checkpoint)?;
        }
        // No other rank may name a checkpoint that is not there yet.
        self.trainer.world.barrier();
        *saved = Some(step);
        if self.trainer.world.rank() == 0 {
            self.results.write(&self.trainer.tuning, step)?;
            self.best.after_save(step, self.merit());
        }
        Ok(())
    }

    /// Saves a step that has diverged in a folder of its own, since the user may judge otherwise. It
    /// has no record of health, so a run that resumes there takes it as sound.
    fn set_aside(&mut self) -> Result<Option<PathBuf>> {
        let step = self.trainer.steps();
        let folder = unused_name(&self.arguments.out, &format!("diverged-{step}"));
        let kept = self.checkpoint()?.zip(folder).and_then(|(checkpoint, folder)| {
            let written = save_checkpoint(folder.join(CHECKPOINT), &checkpoint)
                .map_err(anyhow::Error::from)
                .and_then(|()| {
                    self.results.in_folder(folder.clone()).write(&self.trainer.tuning, step)
                });
            written.inspect_err(|error| note(format!("{error:#}"))).ok().map(|()| folder)
        });
        // A rank that fails ends the job, so the others wait for the files.
        self.trainer.world.barrier();
        Ok(kept)
    }
}
