//! Whether a run's weights are still worth saving.
//!
//! The loss of a step cannot tell: it is that of the weights before the step, and of other examples
//! each time. So the weights are tried on a fixed sample of the data, and compared with the best that
//! the run ever saved. A slow decline then adds up, also over several resumes.

use std::{fmt, str::FromStr};

use anyhow::{Result, bail, ensure};

use super::{
    data::{Example, Examples},
    trainer::Trainer,
};

const SAMPLE_TARGETS: usize = 512;
const MOST_IN_SAMPLE: usize = 32;

/// What a checkpoint keeps of it.
#[derive(Clone, Copy)]
pub struct Record {
    first_loss: f32,
    best_loss: f32,
    first_largest_weight: f32,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.first_loss, self.best_loss, self.first_largest_weight)
    }
}

impl FromStr for Record {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split(' ').map(str::parse).collect::<Result<Vec<_>, _>>()?[..] {
            [first_loss, best_loss, first_largest_weight] => {
                Ok(Self { first_loss, best_loss, first_largest_weight })
            }
            _ => bail!("it is not three numbers"),
        }
    }
}

impl Record {
    /// Sound training wavers too, and more so the higher its loss is and the more it has learned.
    fn highest_sound_loss(&self) -> f32 {
        let learned = self.first_loss - self.best_loss;
        self.best_loss + 1f32.max(self.best_loss / 4.0).max(learned / 3.0)
    }

    /// Under an adapter the last norm bounds the loss, however far the weights run. AdamW moves a
    /// weight by about its rate in a step, so no rate up to 0.01 gets here.
    fn largest_sound_weight(&self, steps: usize) -> f32 {
        2.0 * self.first_largest_weight + 4.0 + 0.01 * steps as f32
    }
}

pub struct Health {
    sample: Vec<Example>,
    /// A rank's share of a batch, so that a trial takes no more memory than a step.
    pub at_once: usize,
    /// There is none until the weights are first measured.
    pub record: Option<Record>,
    /// On the sample, when the weights were last measured.
    pub loss: f32,
}

impl Health {
    pub fn new(examples: &Examples, at_once: usize, record: Option<Record>) -> Self {
        let sample = examples.sample(SAMPLE_TARGETS, MOST_IN_SAMPLE);
        Self { sample, at_once, record, loss: f32::INFINITY }
    }

    /// Measures the weights, and takes them for the standard, unless there is one.
    pub fn start(&mut self, trainer: &Trainer<'_>) -> Result<()> {
        match self.record {
            None => drop(self.symptom(trainer)?),
            Some(_) => self.loss = trainer.evaluate(&self.sample, self.at_once)?,
        }
        Ok(())
    }

    /// What shows that the run has diverged, if it has. What is not even finite is an error.
    pub fn symptom(&mut self, trainer: &Trainer<'_>) -> Result<Option<String>> {
        let (step, world) = (trainer.steps(), trainer.world);
        // Ranks on different devices may round differently, and must all judge alike.
        let largest = world.mean(trainer.largest_weight()?.into(), 1) as f32;
        let remedy = match self.record {
            Some(_) => "lower --lr",
            None => "the run cannot start from them",
        };
        ensure!(largest.is_finite(), "step {step} left weights that are not finite; {remedy}");
        let loss = trainer.evaluate(&self.sample, self.at_once)?;
        ensure!(loss.is_finite(), "the weights of step {step} give a loss of {loss}; {remedy}");
        self.loss = loss;

        let first = Record { first_loss: loss, best_loss: loss, first_largest_weight: largest };
        let record = self.record.get_or_insert(first);
        Ok(if loss > record.highest_sound_loss() {
            let best = record.best_loss;
            Some(format!("its loss on a fixed sample of the data rose from {best:.3} to {loss:.3}"))
        } else if largest > record.largest_sound_weight(step) {
            let first = record.first_largest_weight;
            Some(format!("its largest weight grew from {first:.2e} to {largest:.2e}"))
        } else {
            record.best_loss = record.best_loss.min(loss);
            None
        })
    }
}
