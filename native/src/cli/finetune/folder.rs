//! The output folder of a run, and the settings that a resumed run keeps.

use std::{
    fmt::Display,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::{Wait, distributed::World, load_checkpoint};
use anyhow::{Context, Result, bail, ensure};
use coracle::{
    Checkpoint, Device,
    models::LanguageModel,
    nn::Module,
    optim::{GradScaler, Optimizer},
};
use serde_json::json;
use sha2::{Digest, Sha256};

pub const CHECKPOINT: &str = "checkpoint.safetensors";
/// The note that has the version of the others, and of the way in which the data is read.
const VERSION: &str = "finetune";
const SCALER: &str = "loss scale";
/// What a fresh run would destroy.
const RESULTS: [&str; 4] =
    [CHECKPOINT, "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"];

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

/// A path in `folder` that nothing has yet: `name`, or that with a number.
pub fn unused_name(folder: &Path, name: &str) -> Option<PathBuf> {
    let numbered = (2..=100).map(|at| folder.join(format!("{name}-{at}")));
    [folder.join(name)].into_iter().chain(numbered).find(|it| it.symlink_metadata().is_err())
}

pub struct RunFolder<'a> {
    path: &'a Path,
    world: &'a World,
    resumed: Option<Checkpoint>,
    /// A run keeps the one that it started with.
    pub version: u32,
    settings: Vec<(&'static str, String)>,
    /// Locked while the run lasts, where the system can do that.
    _lock: Option<File>,
}

impl<'a> RunFolder<'a> {
    /// Every rank reads the checkpoint, and rank 0 alone writes.
    pub fn open(path: &'a Path, resumes: bool, world: &'a World, device: &Device) -> Result<Self> {
        world.agree("--resume", if resumes { "it" } else { "none" })?;
        let (mut resumed, mut version) = (None, 3);
        if resumes {
            let checkpoint = load_checkpoint(path.join(CHECKPOINT), device)
                .context("there is nothing to resume")?;
            version = match checkpoint.note(VERSION) {
                Some("1") => 1,
                Some("2") => 2,
                Some("3") => 3,
                _ => bail!(
                    "the checkpoint in {} is not from this version of coracle finetune",
                    path.display()
                ),
            };
            resumed = Some(checkpoint);
        } else if let Some(file) =
            RESULTS.iter().find(|file| path.join(file).symlink_metadata().is_ok())
        {
            let remedy = if *file == CHECKPOINT {
                "pass --resume, or another --out"
            } else {
                "pass another --out"
            };
            bail!("{} already holds a {file}; {remedy}", path.display());
        }
        let folder = Self { path, world, resumed, version, settings: Vec::new(), _lock: None };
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

    /// The same for a setting that is off unless it is given. One that is off leaves no note.
    pub fn option<T: FromStr + Display + Default>(
        &mut self,
        name: &'static str,
        given: Option<T>,
    ) -> Result<Option<T>> {
        let is_on = given.is_some() || self.saved::<String>(name)?.is_some();
        self.world
            .agree("their settings", &format!("{name} {}", if is_on { "set" } else { "unset" }))?;
        is_on.then(|| self.setting(name, given, T::default())).transpose()
    }

    /// A note of the checkpoint, if there is one and it has that note.
    pub fn saved<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let note = self.resumed.as_ref().and_then(|it| it.note(name));
        let parse = |it: &str| {
            it.parse().ok().with_context(|| format!("the checkpoint has no usable {name}"))
        };
        note.map(parse).transpose()
    }

    /// Has every checkpoint note a value that is not the user's to set.
    pub fn keep(&mut self, name: &'static str, value: impl Display) {
        self.settings.push((name, value.to_string()));
    }

    /// Tells this run from those with other settings, models or data.
    pub fn hash(&self) -> String {
        let lines: String =
            self.settings.iter().map(|(name, it)| format!("{name} {it}\n")).collect();
        format!("{:.32x}", Sha256::digest(lines))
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

    /// Adds what a resumed run needs beside the tensors.
    pub fn with_notes(&self, checkpoint: Checkpoint, scaler: Option<&GradScaler>) -> Checkpoint {
        let checkpoint = checkpoint.with_note(VERSION, self.version);
        let checkpoint = scaler
            .iter()
            .fold(checkpoint, |it, scaler| it.with_note(SCALER, json!(scaler.state()).to_string()));
        self.settings.iter().fold(checkpoint, |it, (name, value)| it.with_note(name, value))
    }
}
