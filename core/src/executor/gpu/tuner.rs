//! Decides when kernels are timed, and remembers which were fastest.
//!
//! Only a *steady* program is tuned: one that has been run and read from twice just before, as in a
//! loop that decodes or trains. So no first result waits for the tuner.

use std::{
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustc_hash::FxHashMap;
use web_time::Instant;

use super::{cache::Shelf, kernels::Candidate};
use crate::{
    base::IS_NATIVE,
    ir::program::{Dispatch, Kernel},
};

/// All the time that one device may spend on tuning. The next run goes on from the cache.
const MAX_TIME: Duration = Duration::from_secs(10);
/// A loop gives the tuner at most one part of its time in so many.
const TIME_SHARE: u32 = 5;
/// A longer pause between two turns of a loop is idleness, which earns the tuner no time.
const MAX_TURN: Duration = Duration::from_secs(2);
/// A loop may run and read a few other programs on each turn.
const MAX_READS_APART: u64 = 4;
const BLOB: &str = "tuning";

#[derive(Default)]
pub(super) struct Tuner {
    pub is_on: bool,
    pub time: Duration,
    pub count: u64,
    /// The best candidate as it prints, by [`class_of`] a dispatch.
    choices: FxHashMap<String, String>,
    shelf: Option<Shelf>,
    /// A class gets one trial. If that leads to nothing, another process may try it again.
    trials: FxHashMap<String, DueTrial>,
    /// How long steady loops have run, and when one last took a turn.
    loop_time: Duration,
    last_turn: Option<Instant>,
    /// Someone waits for the next read.
    pub is_in_haste: bool,
    /// How often a result was read after a run.
    reads: u64,
    has_run_since_read: bool,
    is_running: bool,
    may_try: bool,
}

/// Whether a class has had its trial. All its launches share one, so none is rebuilt to learn that.
#[derive(Clone, Default)]
pub(super) struct DueTrial(Arc<AtomicBool>);

impl DueTrial {
    pub fn is_done(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn mark_done(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// How regularly a program has run.
#[derive(Default)]
pub(super) struct Rhythm {
    reads_at_last_run: Option<u64>,
    turns: u32,
}

/// What dispatches share if the same kernel should be best for them. Sizes count by their magnitude.
pub(super) fn class_of(dispatch: &Dispatch, candidates: &[Candidate]) -> String {
    let sizes: &[usize] = match &dispatch.kernel {
        Kernel::Elementwise { count } => &[*count],
        Kernel::Reduce(it) => &[it.outer, it.len, it.inner],
        Kernel::Norm(it) => &[it.rows, it.len],
        Kernel::Matmul(it) => &[it.batches, it.lhs.lines, it.depth, it.rhs.lines],
        Kernel::Joint(all) => &[all.len(), all[0].0.lhs.lines, all[0].0.depth, all[0].0.rhs.lines],
        Kernel::Attention(it) => &[it.queries(), it.tokens, it.keys, it.head_size],
        Kernel::AttentionBackward(it) if IS_NATIVE => {
            &[1 << it.pass.number, it.heads, it.pass.queries, it.pass.keys, it.pass.head_size]
        }
        _ => &[],
    };
    let mut class = String::from(dispatch.name());
    for size in sizes {
        let _ = write!(class, " {}", size.next_power_of_two());
    }
    for operand in dispatch.kernel.operands().1 {
        let _ = write!(class, " {}", operand.dtype);
    }
    if let Kernel::Matmul(it) = &dispatch.kernel {
        let _ = write!(class, " {:?} {:?} {}", it.left_layout(), it.right_layout(), it.precision);
    }
    format!("{class} {candidates:?}")
}

fn stored_choices(shelf: Option<&Shelf>) -> FxHashMap<String, String> {
    let blob = shelf.and_then(|it| it.load(BLOB)).unwrap_or_default();
    let pairs =
        str::from_utf8(&blob).unwrap_or_default().lines().filter_map(|it| it.split_once('\t'));
    pairs.map(|(class, choice)| (class.into(), choice.into())).collect()
}

impl Tuner {
    pub fn new(shelf: Option<Shelf>) -> Self {
        Self { is_on: true, choices: stored_choices(shelf.as_ref()), shelf, ..Self::default() }
    }

    pub fn choice(&self, class: &str, candidates: &[Candidate]) -> Option<Candidate> {
        let name = self.choices.get(class)?;
        candidates.iter().copied().find(|it| format!("{it:?}") == *name)
    }

    pub fn trial_of(&mut self, class: String) -> DueTrial {
        self.trials.entry(class).or_default().clone()
    }

    pub fn record(&mut self, class: String, best: Candidate) {
        tracing::debug!(target: "coracle::tuning", "{class}: {best:?}");
        self.count += 1;
        self.choices.insert(class, format!("{best:?}"));
        let Some(shelf) = &self.shelf else { return };
        // Another process may have added to it meanwhile.
        let mut all = stored_choices(Some(shelf));
        all.extend(self.choices.clone());
        let lines: String =
            all.iter().flat_map(|(class, best)| [class, "\t", best, "\n"]).collect();
        shelf.store(BLOB, lines.as_bytes());
    }

    /// Call it before any work, a run or not.
    pub fn note_work(&mut self) {
        (self.is_running, self.may_try) = (false, false);
    }

    /// A download during a run is the pager's, and not a read.
    pub fn note_download(&mut self) {
        if !self.is_running && std::mem::take(&mut self.has_run_since_read) {
            (self.reads, self.is_in_haste) = (self.reads + 1, false);
        }
    }

    /// Says whether the program is steady.
    pub fn note_run(&mut self, rhythm: &mut Rhythm) -> bool {
        (self.is_running, self.has_run_since_read) = (true, true);
        let apart = rhythm.reads_at_last_run.replace(self.reads).map(|it| self.reads - it);
        match apart {
            Some(0) => return false,
            Some(..=MAX_READS_APART) => rhythm.turns = rhythm.turns.saturating_add(1),
            _ => rhythm.turns = 0,
        }
        let is_steady = rhythm.turns >= 2 && !self.is_in_haste;
        if is_steady && self.is_on {
            self.loop_time += self
                .last_turn
                .replace(Instant::now())
                .map_or(Duration::ZERO, |it| it.elapsed().min(MAX_TURN));
            self.may_try = self.time <= (self.loop_time / TIME_SHARE).min(MAX_TIME);
        }
        is_steady
    }

    pub fn has_turn(&self) -> bool {
        self.may_try
    }

    /// Whether a trial may start now. A run gets one at most.
    pub fn take_turn(&mut self) -> bool {
        std::mem::take(&mut self.may_try)
    }

    pub fn time_left(&self) -> Duration {
        MAX_TIME.saturating_sub(self.time)
    }
}
