//! One eval, from tracing the graph to storing its results, with programs cached in between.

use std::{
    collections::hash_map::Entry,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64},
    },
};

use rustc_hash::FxHashMap;

use super::{
    Node, Trace,
    deferred::Backlog,
    job::{Job, job_for, recut, run},
};
use crate::{
    ByteSize, ErrorKind, Result, Stats,
    base::lock,
    executor::Runner,
    ir::{Target, graph::Graph},
};

struct CacheLimit {
    programs: usize,
    dispatches: usize,
}

/// The cache stays within one of these: many small programs, or fewer large ones. A dispatch takes some kilobytes
/// of the host's memory, and a server meets ever new shapes, so its cache is always full.
const CACHE_LIMITS: [CacheLimit; 2] = [
    CacheLimit { programs: 256, dispatches: 2_000 },
    CacheLimit { programs: 64, dispatches: 400_000 },
];

/// What a device's handles can see and change while its engine runs.
pub(super) struct Status {
    pub target: Mutex<Target>,
    pub stats: Mutex<Stats>,
    pub deferred: Backlog,
    pub is_destroyed: AtomicBool,
    pub ops_built: AtomicU64,
}

fn target_of(runner: &Runner) -> Target {
    let target = runner.executor.target();
    Target { max_whole_bytes: target.max_whole_bytes.min(runner.limit() / 8), ..target }
}

pub(super) struct Engine {
    pub status: Arc<Status>,
    pub runner: Runner,
    /// Each with the number of the eval that last used it.
    pub programs: FxHashMap<Graph, (Job, u64)>,
    /// The counts that only the engine knows, and the peak before the budget last changed.
    pub counts: Stats,
    evals: u64,
}

impl Engine {
    pub fn new(runner: Runner) -> Self {
        let (stats, deferred, is_destroyed, ops_built, programs, counts) = Default::default();
        let status =
            Status { target: target_of(&runner).into(), stats, deferred, is_destroyed, ops_built };
        let engine = Self { status: Arc::new(status), runner, programs, counts, evals: 0 };
        engine.publish_stats();
        engine
    }

    pub fn publish_stats(&self) {
        *lock(&self.status.stats) = self.stats();
    }

    pub fn stats(&self) -> Stats {
        let Stats { programs_built, dispatches, recoveries, peak, .. } = self.counts;
        let stats = self.runner.stats();
        let peak = peak.max(self.runner.pool.peak() + stats.allocated);
        Stats { programs_built, dispatches, recoveries, peak, ..stats }
    }

    pub fn target(&self) -> Target {
        target_of(&self.runner)
    }

    /// What a program may take.
    pub fn room(&mut self) -> u64 {
        self.runner.limit().saturating_sub(self.runner.pinned_bytes())
    }

    pub async fn eval(&mut self, roots: &[&Arc<Node>]) -> Result<()> {
        let (graph, mut trace) = Trace::of(roots)?;
        if graph.nodes.iter().all(|node| node.op().is_none() || node.is_generated()) {
            return Ok(());
        }
        self.evals += 1;
        let room = self.room();
        let arguments = &trace.operands.arguments;
        let (mut entry, is_new) = match self.programs.entry(graph) {
            Entry::Occupied(entry) if entry.get().0.suits(room, arguments) => (entry, false),
            entry => {
                let job = job_for(entry.key(), arguments, &mut self.runner, room)?;
                self.counts.programs_built += 1;
                (entry.insert_entry((job, 0)), true)
            }
        };
        let (job, last_used) = entry.get_mut();
        *last_used = self.evals;
        let outcome = run(job, |at| &trace.nodes[at], &mut trace.operands, &mut self.runner).await;
        if outcome.is_ok() {
            self.counts.dispatches += job.compiled.dispatches;
        }
        // A program whose run failed is in the cache too.
        if is_new {
            self.forget_old_programs();
        }
        outcome.map_err(|it| it.blaming(trace.lookups()))
    }

    pub async fn pin(&mut self, node: &Arc<Node>) -> Result<()> {
        let mut value = node.evaluated()?;
        let (bytes, pinned) = (Runner::bytes_to_pin(&value), self.runner.pinned_bytes());
        self.check_pinned(bytes + pinned, self.runner.budget)?;
        let most = value.dtype.elements_in(self.target().max_buffer_bytes);
        if value.cuts.longest() > most {
            let cuts = value.cuts.within(most, &[], value.dtype.block_len());
            value = recut(node, &cuts, &mut self.runner).await?;
        }
        self.runner.pin(&value).await
    }

    pub fn check_pinned(&self, bytes: u64, budget: u64) -> Result<()> {
        let needed = bytes + self.runner.executor.overhead(budget);
        if bytes == 0 || needed <= budget {
            return Ok(());
        }
        let (working_set, sufficient) = (ByteSize(bytes), ByteSize(needed).with_room_to_page());
        Err(ErrorKind::Budget { op: "pin", working_set, budget: ByteSize(budget), sufficient }
            .into())
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub async fn measure_peak_flops(&mut self) -> Result<f64> {
        let (mut count, mut best) = (1 << 26, 0f64);
        for _ in 0..12 {
            self.runner.begin()?;
            let started = std::time::Instant::now();
            let done = self.runner.executor.multiply_adds(count).await?;
            let rate = done as f64 / started.elapsed().as_secs_f64();
            // Each run is sized for 40 ms, far from any watchdog.
            (count, best) = (((0.04 * rate) as u64).max(1 << 24), best.max(2.0 * rate));
        }
        Ok(best)
    }

    fn has_too_many_programs(&self) -> bool {
        let sizes = self.programs.values().map(|(job, _)| job.compiled.program.dispatches.len());
        // The largest is not counted, since a paged program alone can exceed any limit.
        let dispatches = sizes.clone().sum::<usize>() - sizes.max().unwrap_or(0);
        CACHE_LIMITS
            .iter()
            .all(|it| self.programs.len() > it.programs || dispatches > it.dispatches)
    }

    /// It drops no more than it must, so that the memory of a long run is level.
    fn forget_old_programs(&mut self) {
        while self.has_too_many_programs() {
            let oldest = self.programs.values().map(|&(_, used)| used).min();
            self.programs.retain(|_, (_, used)| Some(*used) != oldest);
        }
    }
}
