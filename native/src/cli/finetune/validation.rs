//! The loss on examples that a run does not train on.

use anyhow::Result;
use serde_json::{Value, json};

use super::{data::Example, progress::Progress, trainer::Trainer};
use crate::cli::output::note;

pub struct Validation {
    examples: Vec<Example>,
    /// Each with its step.
    losses: Vec<(usize, f32)>,
}

impl Validation {
    pub fn new(examples: Vec<Example>) -> Self {
        Self { examples, losses: Vec::new() }
    }

    /// Each rank takes so many examples at a time.
    pub fn measure(
        &mut self,
        trainer: &Trainer<'_>,
        at_once: usize,
        progress: &mut Progress,
    ) -> Result<()> {
        let (step, loss) = (trainer.steps(), trainer.evaluate(&self.examples, at_once)?);
        note(format!("step {step}: validation loss {loss:.4}"));
        self.losses.push((step, loss));
        progress.log("validation/loss", loss, step)
    }

    pub fn last_loss(&self) -> Option<f32> {
        self.losses.last().map(|it| it.1)
    }

    pub fn to_json(&self) -> Value {
        self.losses.iter().map(|(step, loss)| json!({ "step": step, "loss": loss })).collect()
    }
}
