//! The settings that change how a run learns. Each is off unless it is given, and a resumed run keeps them.

use anyhow::{Result, ensure};
use coracle::{
    models::Lora,
    optim::{AdamW, Schedule},
};

use super::{Finetune, folder::RunFolder};

pub struct Recipe {
    pub lora: Option<Lora>,
    pub packs: bool,
    pub max_grad_norm: Option<f64>,
    weight_decay: Option<f64>,
    warmup: Option<u64>,
    decay: Option<String>,
}

impl Recipe {
    /// A `rank` of 0 trains every weight.
    pub fn of(arguments: &Finetune, rank: usize, folder: &mut RunFolder<'_>) -> Result<Self> {
        let alpha = folder.option("--lora-alpha", arguments.lora_alpha)?;
        let dropout = folder.option("--lora-dropout", arguments.lora_dropout)?;
        let targets = folder.option("--lora-targets", arguments.lora_targets.clone())?;
        ensure!(
            rank > 0 || (alpha.is_none() && dropout.is_none() && targets.is_none()),
            "--lora-alpha, --lora-dropout and --lora-targets need --lora-rank"
        );
        let mut lora = alpha.into_iter().fold(Lora::new(rank), Lora::alpha);
        lora = dropout.into_iter().fold(lora, Lora::dropout);
        lora = targets.iter().map(|it| it.split(',').map(str::trim)).fold(lora, Lora::targets);
        Ok(Self {
            lora: (rank > 0).then_some(lora),
            packs: folder.option("--pack", arguments.pack.then_some(true))?.is_some(),
            max_grad_norm: folder.option("--max-grad-norm", arguments.max_grad_norm)?,
            weight_decay: folder.option("--weight-decay", arguments.weight_decay)?,
            warmup: folder.option("--warmup", arguments.warmup)?,
            decay: folder.option("--schedule", arguments.schedule.clone())?,
        })
    }

    /// With the usual learning rate.
    pub fn rule(&self) -> AdamW {
        let rule = AdamW::new(if self.lora.is_some() { 2e-4 } else { 5e-5 });
        self.weight_decay.into_iter().fold(rule, AdamW::weight_decay)
    }

    pub fn schedule(&self, steps: usize) -> Schedule {
        let decay = match self.decay.as_deref() {
            Some("linear") => Schedule::linear(steps as u64, 0.0),
            Some("cosine") => Schedule::cosine(steps as u64, 0.0),
            _ => Schedule::constant(),
        };
        decay.warmup(self.warmup.unwrap_or(0))
    }
}
