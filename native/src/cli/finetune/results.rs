//! The files that `generate`, transformers and PEFT read, and the care that none of the user's is lost
//! to them.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use crate::{
    MappedFile, Wait, draft_bytes, load_checkpoint, write_atomically, write_atomically_with,
};
use anyhow::{Context, Result, bail, ensure};
use coracle::{
    Device, Tensor,
    formats::{Files, SafeTensors, read_json},
    models::{Finetuning, Tokenizer},
    nn::Module,
};
use serde_json::{Map, Value, json};

use super::folder::CHECKPOINT;
use crate::cli::output::note;

const GENERATION: &str = "generation_config.json";
/// Those of its settings that older models have in config.json.
const OLDER_SETTINGS: [&str; 7] = [
    "bad_words_ids",
    "min_length",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "suppress_tokens",
    "top_k",
    "top_p",
];
/// The key in the metadata of the weights that has a hash of the run's settings, and the step.
const MAKER: &str = "coracle.finetune";

/// What a tuned model takes over from its base.
fn companions() -> impl Iterator<Item = &'static str> {
    ["tokenizer.json", GENERATION].into_iter().chain(Tokenizer::SIDE_FILES)
}

/// A link counts even if it leads nowhere. A folder is not overwritten, so it does not.
fn is_there(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| !it.is_dir())
}

type Stamp = Option<(u64, Option<SystemTime>)>;

fn stamp(path: &Path) -> Stamp {
    fs::symlink_metadata(path).ok().map(|it| (it.len(), it.modified().ok()))
}

pub enum Ending {
    Token(u32),
    Text(String),
}

#[derive(Clone)]
pub struct Results {
    folder: PathBuf,
    /// These never change, so each is written once.
    small_files: BTreeMap<&'static str, Vec<u8>>,
    /// The base's generation_config.json, which runs of version 1 copied.
    copied_generation: Option<Vec<u8>>,
    weights: &'static str,
    /// That file as the run last left it.
    left: Stamp,
    /// Whether the weights of a resumed run are missing, or older than its checkpoint.
    pub are_behind: bool,
    run_hash: String,
}

impl Results {
    pub fn new(
        folder: &Path,
        run_hash: String,
        tuning: &Finetuning,
        (base_name, base): (&str, &dyn Files),
    ) -> Result<Self> {
        let [config, weights] = tuning.file_names();
        let mut small_files = BTreeMap::from([(config, tuning.config(base_name).into_bytes())]);
        for file in companions() {
            if let Some(source) = base.open(file).wait()? {
                small_files.insert(file, source.read(0..source.size()).wait()?.into());
            }
        }
        let (folder, copied_generation) = (folder.into(), small_files.get(GENERATION).cloned());
        Ok(Self {
            folder,
            small_files,
            copied_generation,
            weights,
            left: None,
            are_behind: false,
            run_hash,
        })
    }

    /// Adds to what ends the base's replies.
    pub fn end_replies_at(&mut self, ending: Ending, base: &dyn Files) -> Result<()> {
        let read = |file| read_json::<Map<String, Value>>(base, file).wait();
        let mut settings = match read(GENERATION)? {
            Some(own) => own,
            // Once there is such a file, transformers takes nothing from config.json.
            None => {
                let mut config = read("config.json")?.context("there is no config.json")?;
                config.retain(|key, _| {
                    key.ends_with("_token_id") || OLDER_SETTINGS.contains(&key.as_str())
                });
                config
            }
        };
        settings.remove("_from_model_config");
        let (key, end) = match ending {
            Ending::Token(token) => ("eos_token_id", json!(token)),
            Ending::Text(text) => ("stop_strings", json!(text)),
        };
        let mut ends = match settings.remove(key) {
            Some(Value::Array(ends)) => ends,
            lone => lone.into_iter().filter(|it| !it.is_null()).collect(),
        };
        ends.extend((!ends.contains(&end)).then_some(end));
        settings.insert(key.into(), ends.into());
        settings.sort_keys();
        self.small_files.insert(GENERATION, format!("{:#}\n", Value::from(settings)).into());
        Ok(())
    }

    /// The same for a new folder.
    pub fn in_folder(&self, folder: PathBuf) -> Self {
        Self { folder, left: None, ..self.clone() }
    }

    /// Those of the weights, and of the other files.
    pub fn names(&self) -> (&'static str, Vec<&'static str>) {
        (self.weights, self.small_files.keys().copied().collect())
    }

    pub fn weights_path(&self) -> PathBuf {
        self.folder.join(self.weights)
    }

    pub fn small_files_size(&self) -> u64 {
        self.small_files.values().map(|it| it.len().next_multiple_of(4096) as u64).sum()
    }

    /// For a fresh run. A file that it would not overwrite would still be read as part of its model.
    pub fn check_folder_is_free(&self) -> Result<()> {
        let mut names = self.small_files.keys().copied().chain(companions());
        match names.find(|it| is_there(&self.folder.join(it))) {
            Some(file) => {
                bail!("{} already holds a {file}; pass another --out", self.folder.display())
            }
            None => Ok(()),
        }
    }

    /// For a run that resumes at a step.
    pub fn take_over(&mut self, step: usize, is_version_1: bool) -> Result<()> {
        for (name, bytes) in &self.small_files {
            let path = self.folder.join(name);
            if !self.is_due(name) && fs::read(&path).is_ok_and(|it| it != *bytes) {
                note(format!(
                    "{} is not what this run would write, and is left as it is",
                    path.display()
                ));
            }
        }
        let path = self.weights_path();
        self.are_behind = match is_there(&path).then(|| self.has_older_weights(step, is_version_1))
        {
            None => true,
            Some(Ok(is_older)) => is_older,
            Some(Err(_)) => return self.refuse_weights(),
        };
        self.left = stamp(&path);
        Ok(())
    }

    fn refuse_weights(&self) -> Result<()> {
        bail!(
            "{} is not the file that this run wrote, and is not overwritten; move it out of --out",
            self.weights_path().display()
        )
    }

    /// They are those of the checkpoint, or older ones if the run was killed between the two. Any
    /// others are an error.
    fn has_older_weights(&self, step: usize, is_version_1: bool) -> Result<bool> {
        let file = SafeTensors::open(Arc::new(MappedFile::open(self.weights_path())?)).wait()?;
        let is_older = match file.metadata().get(MAKER).and_then(|it| it.split_once(' ')) {
            Some((hash, made_at)) => hash == self.run_hash && made_at.parse::<usize>()? < step,
            None => is_version_1 && draft_bytes(&self.folder) > 0,
        };
        let cpu = Device::cpu();
        let saved = load_checkpoint(self.folder.join(CHECKPOINT), &cpu)?.state_dict();
        ensure!(file.names().count() == saved.len());
        for (name, tensor) in &saved {
            let (found, bytes) =
                (file.load(name, &cpu).wait()?, |it: &Tensor| it.to_bytes().wait());
            ensure!(
                found.shape() == tensor.shape() && (is_older || bytes(&found)? == bytes(tensor)?)
            );
        }
        Ok(is_older)
    }

    fn is_due(&self, name: &str) -> bool {
        let path = self.folder.join(name);
        let is_outdated = || {
            let copied =
                self.copied_generation.as_ref().filter(|&it| *it != self.small_files[name]);
            copied
                .is_some_and(|it| !path.is_symlink() && fs::read(&path).is_ok_and(|own| own == *it))
        };
        !is_there(&path) || name == GENERATION && is_outdated()
    }

    /// The weights come last, so a folder that has them is whole.
    pub fn write(&mut self, tuning: &Finetuning, step: usize) -> Result<()> {
        for (name, bytes) in self.small_files.iter().filter(|it| self.is_due(it.0)) {
            write_atomically(self.folder.join(name), bytes)?;
        }
        let path = self.weights_path();
        if is_there(&path) && stamp(&path) != self.left {
            return self.refuse_weights();
        }
        let tensors = tuning.state_dict();
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let maker = format!("{} {step}", self.run_hash);
        let metadata = [("format".into(), "pt".into()), (MAKER.into(), maker)].into();
        write_atomically_with(&path, |sink| SafeTensors::write(&named, &metadata, sink).wait())?;
        self.left = stamp(&path);
        Ok(())
    }
}
