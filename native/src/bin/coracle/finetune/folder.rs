//! The output folder of a run, and the settings that a resumed run keeps.

use std::{
    fmt::Display,
    fs::{self, File, TryLockError},
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use coracle::{
    Checkpoint, Device,
    formats::Files,
    models::{Finetuning, LanguageModel},
    nn::Module,
    optim::{GradScaler, Optimizer},
};
use coracle_native::{
    Wait, distributed::World, load_checkpoint, save_checkpoint, write_atomically,
    write_atomically_with,
};
use serde_json::json;
use sha2::{Digest, Sha256};

const CHECKPOINT: &str = "checkpoint.safetensors";
/// The version of the notes that this command puts in a checkpoint.
const VERSION: (&str, &str) = ("finetune", "1");
const SCALER: &str = "loss scale";
/// What a fresh run would destroy.
const RESULTS: [&str; 4] =
    [CHECKPOINT, "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"];
/// What a whole model takes over from its base.
const COMPANIONS: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

/// Tells models apart by the start of each weight, since a folder may move and reading all is slow.
pub fn fingerprint(model: &LanguageModel) -> Result<String> {
    let mut hash = Sha256::new();
    for (name, weight) in model.weights() {
        hash.update(name);
        hash.update(
            weight.flatten(0, -1)?.narrow(0, 0, weight.numel().min(1024))?.to_bytes().wait()?,
        );
    }
    Ok(format!("{:x}", hash.finalize()))
}

pub struct RunFolder<'a> {
    path: &'a Path,
    world: &'a World,
    resumed: Option<Checkpoint>,
    settings: Vec<(&'static str, String)>,
    /// Locked while the run lasts, where the system can do that.
    _lock: Option<File>,
}

impl<'a> RunFolder<'a> {
    /// Every rank reads the checkpoint, and rank 0 alone writes.
    pub fn open(path: &'a Path, resumes: bool, world: &'a World, device: &Device) -> Result<Self> {
        world.agree("--resume", if resumes { "it" } else { "none" })?;
        let mut resumed = None;
        if resumes {
            let checkpoint = load_checkpoint(path.join(CHECKPOINT), device)
                .context("there is nothing to resume")?;
            let is_ours = checkpoint.note(VERSION.0) == Some(VERSION.1);
            ensure!(
                is_ours,
                "the checkpoint in {} is not from this version of coracle finetune",
                path.display()
            );
            resumed = Some(checkpoint);
        } else if let Some(file) = RESULTS.iter().find(|file| path.join(file).exists()) {
            let remedy = if *file == CHECKPOINT {
                "pass --resume, or another --out"
            } else {
                "pass another --out"
            };
            bail!("{} already holds a {file}; {remedy}", path.display());
        }
        let folder = Self { path, world, resumed, settings: Vec::new(), _lock: None };
        if world.rank() > 0 {
            return Ok(folder);
        }
        fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))?;
        let lock = File::open(path).ok();
        let is_taken =
            matches!(lock.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock)));
        ensure!(!is_taken, "another run is writing to {}", path.display());
        Ok(Self { _lock: lock, ..folder })
    }

    /// What the checkpoint has for a setting, if there is one, and otherwise `given` or `default`.
    pub fn setting<T: FromStr + Display>(
        &mut self,
        name: &'static str,
        given: Option<T>,
        default: T,
    ) -> Result<T> {
        let value = match self.resumed.as_ref().map(|it| it.note(name).unwrap_or_default()) {
            Some(saved) => {
                if let Some(given) = given.filter(|it| it.to_string() != saved) {
                    let saved = if saved.is_empty() { "unset" } else { saved };
                    bail!(
                        "the run in {} had {name} {saved:.12}, not {:.12}; resume it as it was, or pass another --out",
                        self.path.display(),
                        given.to_string()
                    );
                }
                saved
                    .parse()
                    .ok()
                    .with_context(|| format!("the checkpoint has no usable {name}"))?
            }
            None => given.unwrap_or(default),
        };
        self.world.agree("their settings", &format!("{name} {:.20}", value.to_string()))?;
        self.settings.push((name, value.to_string()));
        Ok(value)
    }

    /// Lets go of the checkpoint, so that its file can be replaced.
    pub fn resume(&mut self, model: &dyn Module, optimizer: &mut Optimizer) -> Result<()> {
        Ok(self.resumed.take().map_or(Ok(()), |checkpoint| checkpoint.resume(model, optimizer))?)
    }

    /// As the checkpoint left it, if there is one.
    pub fn scaler(&self) -> Result<GradScaler> {
        let Some(note) = self.resumed.as_ref().and_then(|it| it.note(SCALER)) else {
            return Ok(GradScaler::default());
        };
        let (scale, good_steps) =
            serde_json::from_str(note).context("the checkpoint has no usable loss scale")?;
        Ok(GradScaler::new(scale, good_steps)?)
    }

    pub fn save_checkpoint(
        &self,
        checkpoint: Checkpoint,
        scaler: Option<&GradScaler>,
    ) -> Result<()> {
        let checkpoint = checkpoint.with_note(VERSION.0, VERSION.1);
        let checkpoint = scaler
            .iter()
            .fold(checkpoint, |it, scaler| it.with_note(SCALER, json!(scaler.state()).to_string()));
        let checkpoint =
            self.settings.iter().fold(checkpoint, |it, (name, value)| it.with_note(name, value));
        Ok(save_checkpoint(self.path.join(CHECKPOINT), &checkpoint)?)
    }

    /// The files that `generate`, transformers and PEFT read. The weights come last, so a folder that
    /// has them is whole.
    pub fn export(&self, tuning: &Finetuning, base_name: &str, base: &dyn Files) -> Result<()> {
        for file in COMPANIONS {
            if let Some(source) = base.open(file).wait()? {
                write_atomically(self.path.join(file), &source.read(0..source.size()).wait()?)?;
            }
        }
        let [config, weights] = tuning.file_names().map(|file| self.path.join(file));
        write_atomically(config, tuning.config(base_name).as_bytes())?;
        Ok(write_atomically_with(weights, |sink| tuning.write_weights(sink).wait())?)
    }
}
