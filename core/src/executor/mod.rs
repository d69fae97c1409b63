//! Runs a planned program, on the CPU or on a GPU.
//!
//! The [`Runner`] does all that is the same for both: it makes room, follows the plan's steps, and
//! hands out the results. An [`Executor`] allocates, copies and launches.

#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod allotment;
pub(crate) mod cpu;
#[cfg(feature = "faults")]
mod faults;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
#[cfg(not(target_arch = "wasm32"))]
mod hosting;
mod kernel_cache;
mod options;
mod pace;
#[cfg(not(target_arch = "wasm32"))]
mod profile;
#[cfg(not(target_arch = "wasm32"))]
mod reach;
mod read_ahead;
mod report;
mod residency;
mod runner;
mod transfer;

use std::sync::{Arc, Mutex, PoisonError};

#[cfg(feature = "faults")]
pub use self::{faults::Fault, options::Transfers};
pub use self::{
    kernel_cache::KernelCache,
    options::{DeviceChoice, DeviceOptions, KernelStyle},
    report::{AllocatorPeaks, DeviceInfo, DeviceKind, Stats},
};
pub(crate) use self::{
    pace::{Controls, Pace},
    runner::{Operands, Runner},
};
use crate::{
    BoxFuture, Result, Shareable,
    ir::{
        Target,
        plan::{Plan, Step},
        program::Program,
    },
    storage::{Home, Lease, Memory},
};

/// A program with its plan, and with what an executor worked out for it on its first run.
pub(crate) struct Compiled {
    pub program: Program,
    pub plan: Plan,
    /// For each buffer, whether it is an input that the program writes to.
    pub overwrites: Vec<bool>,
    /// How many of the plan's steps are dispatches.
    pub dispatches: u64,
    /// How many steps come before the first that writes to an input.
    harmless_steps: usize,
    #[cfg(feature = "gpu")]
    launches: gpu::Launches,
}

impl Compiled {
    pub fn new(program: Program, plan: Plan) -> Self {
        let mut overwrites = vec![false; program.buffers.len()];
        for buffer in program.dispatches.iter().flat_map(|dispatch| dispatch.writes()) {
            overwrites[buffer] = program.input(buffer).is_some();
        }
        let dispatches = plan.steps.iter().filter_map(Step::dispatch).count() as u64;
        let is_harmless = |step: &&Step| {
            let (Step::Dispatch(at) | Step::OnHost(at)) = **step else { return true };
            program.dispatches[at].writes().all(|it| !overwrites[it])
        };
        Self {
            harmless_steps: plan.steps.iter().take_while(is_harmless).count(),
            program,
            plan,
            overwrites,
            dispatches,
            #[cfg(feature = "gpu")]
            launches: Default::default(),
        }
    }
}

/// The memory behind a buffer of a program, at some point of a run.
#[derive(Clone)]
pub(crate) enum Binding {
    None,
    Leased(Arc<Lease>),
    /// So many bytes are read where they lie.
    AtHome(Home, u64),
    /// The host writes a result there.
    #[cfg(not(target_arch = "wasm32"))]
    Fresh(Arc<crate::storage::Extent>),
}

impl Binding {
    fn lease(&self) -> &Arc<Lease> {
        match self {
            Self::Leased(lease) => lease,
            _ => unreachable!("the plan places a buffer before its use"),
        }
    }
}

/// Bytes that are on their way from a GPU. Waiting for them needs no executor.
pub(crate) struct Delivery(Mutex<BoxFuture<'static, Result<Vec<u8>>>>);

impl Delivery {
    pub fn arrival(self) -> BoxFuture<'static, Result<Vec<u8>>> {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The candidate that a dispatch was made to take.
#[cfg(feature = "check")]
pub(crate) struct Taken {
    pub name: String,
    /// The length of its list.
    pub among: usize,
}

/// Copies and dispatches take effect in the order of the calls, though perhaps later.
///
/// A trait and not an enum, so that a program which opens only one kind of device links only that.
pub(crate) trait Executor: Shareable {
    /// What it can do with any amount of memory.
    fn target(&self) -> Target;

    /// Has it do nothing that can wait, until the next read.
    fn hasten(&mut self) {}

    /// What it takes of a budget for itself.
    fn overhead(&self, budget: u64) -> u64;

    /// Resizes what it takes for itself.
    fn fit(&mut self, _budget: u64) -> BoxFuture<'_, Result<()>> {
        done()
    }

    /// Whether it computes on such data with no copy.
    fn reads_at(&self, _home: &Home, _alignment: usize) -> bool {
        false
    }

    /// Its way to the host's memory, if that is not its own.
    #[cfg(not(target_arch = "wasm32"))]
    fn bus(&mut self) -> Option<&mut dyn reach::Bus> {
        None
    }

    /// Forgets what was left of earlier work that failed, or was dropped, halfway.
    fn clear(&mut self) -> Result<()>;

    fn prepare<'a>(
        &'a mut self,
        _: &'a mut Compiled,
        _: &'a Controls,
    ) -> BoxFuture<'a, Result<()>> {
        done()
    }

    /// Whether it remembers the bindings of this program's last run, so that the next may be *partial*:
    /// it leaves out the inputs that are the same.
    fn promise(&mut self, _: &Compiled) -> bool {
        false
    }

    /// Shows it the bindings of a run that is neither paged nor in slices, before the first dispatch.
    fn bind(&mut self, _: &Compiled, _: &[Binding], _is_partial: bool) {}

    /// Lets go of the buffers with these ids.
    fn forget(&mut self, _ids: Vec<u64>) {}

    /// All of these buffers or none. The buffers with the ids in `freed` were destroyed, and if room
    /// `is_tight` their memory must be back first.
    fn create(
        &mut self,
        sizes: Vec<u64>,
        freed: Vec<u64>,
        is_tight: bool,
    ) -> BoxFuture<'_, Result<Vec<Memory>>>;

    /// `at` is a multiple of four.
    fn upload<'a>(
        &'a mut self,
        data: &'a [u8],
        to: &'a Lease,
        at: u64,
    ) -> BoxFuture<'a, Result<()>>;

    /// Starts to read the first bytes of a buffer.
    fn download<'a>(&'a mut self, from: &'a Lease, bytes: u64) -> BoxFuture<'a, Result<()>>;

    /// Sends off the first bytes of some buffers, end to end, if it has a way for so many.
    fn post<'a>(
        &'a mut self,
        _parts: &'a [(Arc<Lease>, u64)],
    ) -> BoxFuture<'a, Result<Option<Delivery>>> {
        Box::pin(std::future::ready(Ok(None)))
    }

    /// The oldest download, if it has arrived or the caller `waits` for it.
    fn collect(&mut self, waits: bool) -> BoxFuture<'_, Result<Option<Vec<u8>>>>;

    /// Takes steps that are all dispatches.
    fn dispatch<'a>(
        &'a mut self,
        compiled: &'a Compiled,
        steps: &'a [Step],
        bindings: &'a [Binding],
        arguments: &'a [u32],
        pace: Pace<'a>,
    ) -> BoxFuture<'a, Result<()>>;

    /// Sends off the rest of a run, and reports a bad index. No download is left by then.
    fn finish(&mut self) -> BoxFuture<'_, Result<()>> {
        done()
    }

    fn synchronize(&mut self) -> BoxFuture<'_, Result<()>> {
        done()
    }

    /// If the device was lost, opens a new one in its place and says so.
    fn reopen(&mut self, _budget: u64) -> BoxFuture<'_, Result<bool>> {
        Box::pin(std::future::ready(Ok(false)))
    }

    /// Does about so many f32 multiply-adds and nothing else, and says how many once they are done.
    #[cfg(not(target_arch = "wasm32"))]
    fn multiply_adds(&mut self, about: u64) -> BoxFuture<'_, Result<u64>>;

    /// Those counts that only it knows.
    fn stats(&self) -> Stats;

    #[cfg(feature = "faults")]
    fn lose_after(&mut self, _submits: u64) {}

    /// Has every dispatch take its candidate at this place, counted around its list. Returns what
    /// they took since the last call.
    #[cfg(feature = "check")]
    fn force_candidate(&mut self, _place: usize) -> Vec<Taken> {
        Vec::new()
    }

    #[cfg(feature = "faults")]
    fn spoil_candidates(&mut self) {}
}

fn done<'a>() -> BoxFuture<'a, Result<()>> {
    Box::pin(std::future::ready(Ok(())))
}
