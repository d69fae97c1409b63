//! Whether the disk has room for what a run will write.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use coracle::{models::Finetuning, nn::Module};
use indicatif::HumanBytes;

use super::{folder::CHECKPOINT, results::Results};
use crate::arguments::Finetune;

/// For a tensor's entry in the header of its file.
const ENTRY_BYTES: u64 = 200;
const LOG_BYTES_PER_STEP: u64 = 128;
/// People who mean to stop a run by hand give it more steps than it will take.
const MOST_LOGGED_STEPS: u64 = 10_000;

/// The bytes that writers which were killed left behind. The next save removes them.
pub fn drafts_in(folder: &Path) -> u64 {
    let is_draft = |name: &str| name.starts_with(".coracle-") && name.ends_with(".incomplete");
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let drafts = entries.filter(|it| it.file_name().to_str().is_some_and(is_draft));
    drafts.filter_map(|it| Some(it.metadata().ok()?.len())).sum()
}

/// The most bytes by which some saves grow a folder. A file is written whole before the one that it
/// replaces is removed.
fn peak(weights: u64, saves: usize, old_checkpoint: u64, old_weights: u64) -> u64 {
    // AdamW keeps two numbers for each weight.
    let checkpoint = if saves > 0 { 3 * weights } else { 0 };
    let grown = checkpoint.saturating_sub(old_checkpoint);
    let later = grown + weights.saturating_sub(old_weights) + checkpoint;
    checkpoint.max(grown + weights).max(if saves > 1 { later } else { 0 })
}

/// For a run that has taken `done` steps.
pub fn check(
    arguments: &Finetune,
    done: usize,
    tuning: &Finetuning,
    results: &Results,
) -> Result<()> {
    let Finetune { out, steps, checkpoint_every: every, .. } = arguments;
    let weights: u64 =
        tuning.parameters().iter().map(|it| 4 * it.tensor().numel() as u64 + ENTRY_BYTES).sum();
    let size = |path: &Path| fs::metadata(path).map_or(0, |it| it.len());
    let (old_checkpoint, old_weights) =
        (size(&out.join(CHECKPOINT)), size(&results.weights_path()));
    let saves = if done < *steps { steps.div_ceil(*every) - done / every } else { 0 };
    let needed = peak(weights, saves, old_checkpoint, old_weights)
        + if old_weights == 0 { results.small_files_size() } else { 0 }
        + LOG_BYTES_PER_STEP * MOST_LOGGED_STEPS.min((steps - done) as u64);

    // Some network file systems do not say, or say that they have no size.
    let Some(disk) = fs4::statvfs(out).ok().filter(|it| it.total_space() > 0) else {
        return Ok(());
    };
    let free = disk.available_space().saturating_add(drafts_in(out));
    ensure!(
        needed <= free,
        "the run needs {} of space in {}, and that disk has {} free; make room, or pass another --out",
        HumanBytes(needed),
        out.display(),
        HumanBytes(free)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_second_save_needs_room_beside_the_first() {
        let fresh = [1, 2, 9].map(|saves| super::peak(10, saves, 0, 0));
        let resumed = [0, 1, 9].map(|saves| super::peak(10, saves, 30, 10));
        assert_eq!((fresh, resumed), ([40, 70, 70], [10, 30, 30]));
    }
}
