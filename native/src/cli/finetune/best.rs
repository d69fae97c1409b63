//! Keeps a run's best checkpoint when a worse one takes its place.
//!
//! Any rise of the loss counts, since small ones add up to the loss of all that the run had learned.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use crate::write_atomically;
use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::folder::{CHECKPOINT, unused_name};
use crate::cli::output::note;

/// The file that shows a folder to be the run's own. It has the run's hash, the step and its loss on
/// one line, and then the [`listing`] of the folder.
const MARK: &str = ".coracle-best";

#[derive(Clone, Copy)]
struct Save {
    step: usize,
    /// On the validation data, or else on the fixed sample.
    loss: f32,
}

pub struct Best {
    out: PathBuf,
    run_hash: String,
    is_validated: bool,
    /// What `out` itself holds.
    last: Option<Save>,
    kept: Option<(PathBuf, Save)>,
}

/// A line for each file but the mark, which changes when the file does.
fn listing(folder: &Path) -> io::Result<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, metadata) = (entry.file_name(), entry.metadata()?);
        if metadata.is_dir() {
            lines.push(format!("{}/\n{}", name.display(), listing(&entry.path())?));
        } else if name != MARK {
            let time = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
            lines.push(format!("{} {} {}\n", name.display(), metadata.len(), time.as_nanos()));
        }
    }
    lines.sort();
    Ok(lines.concat())
}

/// A save replaces a file and never writes into it, so a link keeps the old contents.
fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from.canonicalize()?, to).or_else(|_| {
        fs::copy(from, to)?;
        fs::File::options().write(true).open(to)?.sync_all()
    })
}

impl Best {
    pub fn new(out: &Path, run_hash: String, resumes: bool, is_validated: bool) -> Self {
        let best = Self { out: out.into(), run_hash, is_validated, last: None, kept: None };
        let folders = fs::read_dir(out).into_iter().flatten().flatten().filter(|_| resumes);
        let own = folders.filter_map(|it| Some((it.path(), best.save_in(&it.path())?)));
        let kept = own.min_by(|a, b| a.1.loss.total_cmp(&b.1.loss));
        Self { kept, ..best }
    }

    /// What a folder holds, if this run made it. One that was renamed or changed is the user's.
    fn save_in(&self, folder: &Path) -> Option<Save> {
        let mark = fs::read_to_string(folder.join(MARK)).ok()?;
        let (head, files) = mark.split_once('\n')?;
        let (step, loss) = head.strip_prefix(&self.run_hash)?.trim().split_once(' ')?;
        let save = Save { step: step.parse().ok()?, loss: loss.parse().ok()? };
        let ending = folder.file_name()?.to_str()?.strip_prefix(&format!("best-{step}"))?;
        let has_its_name = ending.chars().all(|it| it == '-' || it.is_ascii_digit());
        (has_its_name && listing(folder).ok()? == files).then_some(save)
    }

    pub fn is_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// Says where it is, if it is not the last checkpoint.
    pub fn remark(&self) -> Option<String> {
        let (folder, Save { step, loss }) = self.kept.as_ref()?;
        let data =
            if self.is_validated { "the validation data" } else { "a fixed sample of the data" };
        Some(format!(
            "the best step so far, {step}, with a loss of {loss:.3} on {data}, is kept in {}",
            folder.display()
        ))
    }

    pub fn to_json(&self) -> Value {
        let best = self.kept.clone().or_else(|| Some((self.out.clone(), self.last?)));
        best.map(|(path, it)| json!({ "step": it.step, "loss": it.loss, "path": path.to_string_lossy() })).into()
    }

    /// Comes before a save with this loss. `weights` and `small_files` name the model's files.
    pub fn before_save(&mut self, loss: f32, weights: &str, small_files: &[&str]) -> Result<()> {
        let is_best = |last: &Save| self.kept.as_ref().is_none_or(|it| last.loss < it.1.loss);
        let Some(last) = self.last.filter(|it| it.loss < loss && is_best(it)) else {
            return Ok(());
        };
        let failure = || format!("cannot keep step {} in {}", last.step, self.out.display());
        let folder =
            unused_name(&self.out, &format!("best-{}", last.step)).with_context(failure)?;
        fs::create_dir(&folder).with_context(failure)?;
        self.fill(&folder, last, weights, small_files)
            .inspect_err(|_| drop(fs::remove_dir_all(&folder)))
            .with_context(failure)?;
        self.discard();
        self.kept = Some((folder, last));
        self.remark().into_iter().for_each(note);
        Ok(())
    }

    fn fill(&self, folder: &Path, save: Save, weights: &str, small_files: &[&str]) -> Result<()> {
        let is_there = |name: &&str| self.out.join(name).is_file();
        for name in [CHECKPOINT, weights].into_iter().filter(is_there) {
            link_or_copy(&self.out.join(name), &folder.join(name))?;
        }
        // People edit these in place.
        for name in small_files.iter().copied().filter(is_there) {
            write_atomically(folder.join(name), &fs::read(self.out.join(name))?)?;
        }
        let mark = format!("{} {} {}\n{}", self.run_hash, save.step, save.loss, listing(folder)?);
        Ok(write_atomically(folder.join(MARK), mark.as_bytes())?)
    }

    /// Comes once `out` holds this step whole.
    pub fn after_save(&mut self, step: usize, loss: f32) {
        self.last = Some(Save { step, loss });
        if self.kept.as_ref().is_some_and(|it| loss <= it.1.loss) {
            self.discard();
        }
    }

    fn discard(&mut self) {
        let Some((folder, _)) = self.kept.take().filter(|it| self.save_in(&it.0).is_some()) else {
            return;
        };
        note(match fs::remove_dir_all(&folder) {
            Ok(()) => format!("a later step is as good, so {} is removed", folder.display()),
            Err(error) => format!("cannot remove {}: {error}", folder.display()),
        });
    }
}
