//! Whether the disk has room for what a run will write.

use std::{fs, path::Path};

use crate::draft_bytes;
use anyhow::{Result, ensure};
use coracle::{models::Finetuning, nn::Module};
use indicatif::HumanBytes;

use super::{best::Best, folder::CHECKPOINT, results::Results};

/// For a tensor's entry in the header of its file.
const ENTRY_BYTES: u64 = 200;
const LOG_BYTES_PER_STEP: u64 = 128;
/// People who mean to stop a run by hand give it more steps than it will take.
const MOST_LOGGED_STEPS: u64 = 10_000;

/// The most bytes by which some saves grow a folder. A file is written whole before the one that it
/// replaces is removed, and the best save stays beside the last. `old` has the sizes of the checkpoint
/// and the weights that are there.
fn peak(weights: u64, saves: usize, old: [u64; 2], has_best: bool) -> u64 {
    // AdamW keeps two numbers for each weight.
    let (checkpoint, whole) = (3 * weights, 4 * weights);
    let present = old.iter().sum::<u64>() + if has_best { whole } else { 0 };
    match saves + usize::from(old[0] > 0) + usize::from(has_best) {
        _ if saves == 0 => weights,
        1 => whole,
        2 => (2 * whole).saturating_sub(present).max(whole),
        _ => (2 * whole + checkpoint).saturating_sub(present).max(checkpoint),
    }
}

/// For a run that has taken `done` of its `steps`, and saves after `every` so many.
pub fn check(
    out: &Path,
    [done, steps, every]: [usize; 3],
    tuning: &Finetuning,
    results: &Results,
    best: &Best,
) -> Result<()> {
    let weights: u64 =
        tuning.parameters().iter().map(|it| 4 * it.tensor().numel() as u64 + ENTRY_BYTES).sum();
    let size = |path: &Path| fs::metadata(path).map_or(0, |it| it.len());
    let (old_checkpoint, old_weights) =
        (size(&out.join(CHECKPOINT)), size(&results.weights_path()));
    let saves = if done < steps { steps.div_ceil(every) - done / every } else { 0 };
    let needed = peak(weights, saves, [old_checkpoint, old_weights], best.is_kept())
        + if saves + done.min(1) > 1 { results.small_files_size() } else { 0 }
        + if old_weights == 0 { results.small_files_size() } else { 0 }
        + LOG_BYTES_PER_STEP * MOST_LOGGED_STEPS.min((steps - done) as u64);

    // Some network file systems do not say, or say that they have no size.
    let Some(disk) = fs4::statvfs(out).ok().filter(|it| it.total_space() > 0) else {
        return Ok(());
    };
    let free = disk.available_space().saturating_add(draft_bytes(out));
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
    fn a_save_needs_room_beside_the_last_and_the_best() {
        let fresh = [1, 2, 9].map(|saves| super::peak(10, saves, [0, 0], false));
        let resumed = [0, 1, 9].map(|saves| super::peak(10, saves, [30, 10], false));
        let with_best = [0, 1, 9].map(|saves| super::peak(10, saves, [30, 10], true));
        assert_eq!([fresh, resumed, with_best], [[40, 80, 110], [10, 40, 70], [10, 30, 30]]);
    }
}
