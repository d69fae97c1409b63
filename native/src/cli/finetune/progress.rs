//! Reports the steps of a run. A step may still be on the GPU while the next is submitted.

use std::time::Instant;

use crate::SummaryWriter;
use anyhow::{Result, ensure};
use indicatif::HumanDuration;

use super::trainer::Loss;
use crate::cli::output::note;

pub struct Progress {
    /// Rank 0 alone has one.
    log: Option<SummaryWriter>,
    last_step: usize,
    /// The step whose loss has not been waited for.
    pub running: Option<(usize, Loss)>,
    pub losses: Vec<f32>,
    started: Instant,
    /// When the last step ended, or the last checkpoint was saved.
    pub step_started: Instant,
}

impl Progress {
    pub fn start(log: Option<SummaryWriter>, last_step: usize) -> Self {
        let started = Instant::now();
        Self { log, last_step, running: None, losses: Vec::new(), started, step_started: started }
    }

    /// The time so far counts for no step.
    pub fn restart(&mut self) {
        (self.started, self.step_started) = (Instant::now(), Instant::now());
    }

    /// Waits for the step that is running, if one is, and reports it.
    pub fn catch_up(&mut self) -> Result<()> {
        let Some((step, loss)) = self.running.take() else { return Ok(()) };
        let (loss, last) = (loss.wait()?, self.last_step);
        let seconds =
            std::mem::replace(&mut self.step_started, Instant::now()).elapsed().as_secs_f32();
        ensure!(loss.is_finite(), "the loss of step {step} is {loss}; lower --lr");
        self.losses.push(loss);
        let share_left = (last - step) as f64 / self.losses.len() as f64;
        let left = HumanDuration(self.started.elapsed().mul_f64(share_left));
        note(format!("step {step}/{last}: loss {loss:.4}, {seconds:.2} s, {left} left"));
        self.log("train/loss", loss, step)?;
        self.log("train/seconds", seconds, step)
    }

    pub fn log(&mut self, name: &str, value: f32, step: usize) -> Result<()> {
        Ok(self.log.iter_mut().try_for_each(|log| log.add_scalar(name, value, step as u64))?)
    }
}
