//! One run of a program: it claims memory, follows the plan's steps, and yields the results.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use super::{
    Binding, Compiled, Controls, Executor, Pace, read_ahead::ReadAhead, transfer::Transfer,
};
use crate::{
    Result, Shareable, Stats,
    base::MIB,
    ir::{
        plan::{Part, Place, Step},
        program::BufferId,
    },
    storage::{Home, Lease, Pool, Shard, Tiers, Value, check_sources},
};

/// A cancellation is noticed after at most so many dispatches.
const MAX_BATCH: usize = 64;

pub(crate) struct Runner {
    pub controls: Arc<Controls>,
    pub executor: Box<dyn Executor>,
    pub pool: Pool,
    pub tiers: Tiers,
    /// For tensors and the executor's own buffers together. Without one it is `u64::MAX`.
    pub budget: u64,
    /// What the pool was to hold when an allocation failed.
    pub refused: Option<u64>,
    pub(super) residents: Vec<Weak<Shard>>,
    pub(super) pinned: Vec<Weak<Shard>>,
    /// It rises whenever a shard leaves the device.
    pub evictions: u64,
    /// The executor was shown the bindings of the last run.
    pub has_bound: bool,
    pub runs: u64,
    pub(super) uploaded: u64,
    paged_in: u64,
    pub(super) paged_out: u64,
    #[cfg(not(target_arch = "wasm32"))]
    pub profile: Option<super::profile::Profile>,
    #[cfg(not(target_arch = "wasm32"))]
    pub arena: crate::storage::Arena,
    /// The shards that are kept within the GPU's reach.
    #[cfg(not(target_arch = "wasm32"))]
    pub(super) kept: Vec<Weak<Shard>>,
    /// The sources that the GPU is yet to copy from by itself.
    #[cfg(not(target_arch = "wasm32"))]
    pub(super) lenders: Vec<Weak<dyn crate::ByteSource>>,
    #[cfg(feature = "faults")]
    pub(super) faults: super::faults::Faults,
}

/// What one run of a program is given.
#[derive(Default)]
pub(crate) struct Operands {
    pub inputs: Vec<Arc<Value>>,
    pub arguments: Vec<u32>,
    /// The program has more inputs after these, and they lie where they did in its last run.
    pub is_partial: bool,
}

/// Where the buffers of a run are.
pub(crate) struct Run<'a> {
    pub(super) compiled: &'a Compiled,
    pub(super) operands: &'a Operands,
    slots: Vec<Arc<Lease>>,
    pub(super) bindings: Vec<Binding>,
    /// The valid copies off the device.
    pub(super) homes: Vec<Option<Home>>,
    /// The buffers that are on their way to the host, oldest first.
    leaving: VecDeque<BufferId>,
    pub(super) read_ahead: ReadAhead,
    /// How many inputs have arrived and steps were taken.
    turn: usize,
    #[cfg(not(target_arch = "wasm32"))]
    pub(super) host_work: super::hosting::HostWork,
}

impl Run<'_> {
    pub(super) fn input(&self, buffer: BufferId) -> Option<&Arc<Shard>> {
        let input = self.compiled.program.input(buffer)?;
        Some(&self.operands.inputs.get(input.index)?.shards[input.shard])
    }

    /// The input that is all of this buffer, if the run has overwritten that on the device.
    pub fn updated_in_place(&self, buffer: BufferId) -> Option<&Arc<Value>> {
        let Compiled { program, plan, overwrites, .. } = self.compiled;
        let value = self.operands.inputs.get(program.input(buffer)?.index)?;
        (overwrites[buffer] && plan.places[buffer] == Place::Resident && value.shards.len() == 1)
            .then_some(value)
    }

    fn take_turns(&mut self, count: usize) {
        self.read_ahead_from(self.turn);
        self.turn += count;
    }

    /// Fails if a file that kernels read in place has changed.
    fn check_files(&self) -> Result<()> {
        check_sources(self.bindings.iter().filter_map(|binding| match binding {
            Binding::AtHome(home, _) => Some(&*home.source),
            _ => None,
        }))
    }

    pub(super) fn bytes(&self, buffer: BufferId) -> u64 {
        self.input(buffer).map_or(self.compiled.program.buffers[buffer].bytes, |it| it.bytes)
    }
}

impl Runner {
    pub fn new(executor: Box<dyn Executor>, budget: u64, tiers: Tiers) -> Self {
        Self {
            controls: Arc::default(),
            executor,
            pool: Pool::default(),
            tiers,
            budget,
            refused: None,
            residents: Vec::new(),
            pinned: Vec::new(),
            evictions: 0,
            has_bound: false,
            runs: 0,
            uploaded: 0,
            paged_in: 0,
            paged_out: 0,
            #[cfg(not(target_arch = "wasm32"))]
            profile: None,
            #[cfg(not(target_arch = "wasm32"))]
            arena: Default::default(),
            #[cfg(not(target_arch = "wasm32"))]
            kept: Vec::new(),
            #[cfg(not(target_arch = "wasm32"))]
            lenders: Vec::new(),
            #[cfg(feature = "faults")]
            faults: Default::default(),
        }
    }

    pub fn stats(&self) -> Stats {
        Stats {
            budget: Some(self.budget).filter(|&it| it < u64::MAX),
            allocated: self.executor.overhead(self.budget),
            uploaded: self.uploaded,
            paged_in: self.paged_in,
            paged_out: self.paged_out,
            buffers_created: self.pool.created(),
            ..self.executor.stats()
        }
    }

    /// Whether a program's next run may be partial, if it claims at most so many bytes. It must evict
    /// nothing, as it does not know all that it uses.
    #[cfg_attr(
        not(feature = "compile"),
        expect(dead_code, reason = "only compiled functions have partial runs")
    )]
    pub fn allows_partial(&mut self, compiled: &Compiled, bytes: u64) -> bool {
        (self.pool.leased() + bytes <= self.limit() && self.controls.pace(true).slice.is_none())
            && self.executor.promise(compiled)
    }

    /// Returns once the work is done, or queued on the GPU. Until it first writes to an input, a
    /// failure loses nothing. From then on it is neither cancelled nor withdrawn.
    pub async fn run<'a>(
        &mut self,
        compiled: &'a mut Compiled,
        operands: &'a Operands,
        before_overwriting: impl FnOnce() + Shareable,
    ) -> Result<Run<'a>> {
        self.begin()?;
        self.controls.pace(true).go_on()?;
        self.executor.prepare(compiled, &self.controls).await?;
        let count = compiled.program.buffers.len();
        let (bindings, homes) = (vec![Binding::None; count], vec![None; count]);
        let mut run = Run {
            compiled,
            operands,
            slots: Vec::new(),
            bindings,
            homes,
            leaving: VecDeque::new(),
            read_ahead: ReadAhead::default(),
            turn: 0,
            #[cfg(not(target_arch = "wasm32"))]
            host_work: Default::default(),
        };
        #[cfg(not(target_arch = "wasm32"))]
        let started = self.profile_plan(&run);
        let arrivals = self.claim(&mut run).await?;
        run.check_files()?;
        let is_plain = !run.compiled.plan.is_paged && self.controls.pace(true).slice.is_none();
        self.has_bound = is_plain || operands.is_partial;
        if self.has_bound {
            self.executor.bind(run.compiled, &run.bindings, operands.is_partial);
        }
        #[cfg(not(target_arch = "wasm32"))]
        if run.compiled.plan.is_paged
            && let (Some(bus), Some(slot)) =
                (self.executor.bus(), run.slots.iter().max_by_key(|it| it.bytes))
        {
            bus.choose_way(slot).await?;
        }
        for &buffer in &arrivals {
            run.take_turns(1);
            self.controls.make_way(self.controls.pace(true)).await?;
            let home = run.homes[buffer].clone().ok_or_else(Shard::lost)?;
            let transfer = Transfer::of(home, 0..run.bytes(buffer));
            self.upload(&transfer, run.bindings[buffer].lease()).await?;
        }
        #[cfg(not(target_arch = "wasm32"))]
        self.profile_step(&run, None, started).await?;

        let (harmless, rest) = run.compiled.plan.steps.split_at(run.compiled.harmless_steps);
        self.follow(harmless, &mut run, true).await?;
        if !rest.is_empty() {
            self.controls.begin_overwriting();
        }
        before_overwriting();
        for buffer in (0..count).filter(|&it| run.compiled.overwrites[it]) {
            run.input(buffer).iter().for_each(|shard| shard.forget_home());
        }
        self.follow(rest, &mut run, false).await?;
        #[cfg(not(target_arch = "wasm32"))]
        self.finish_host_work(&mut run).await?;
        while !run.leaving.is_empty() {
            self.land(&mut run, true).await?;
        }
        self.finish().await?;
        for buffer in arrivals {
            let shard = run.input(buffer).expect("only inputs arrive");
            self.paged_in += if shard.copies().was_evicted { shard.bytes } else { 0 };
            self.admit(shard, run.bindings[buffer].lease().clone());
        }
        Ok(run)
    }

    fn reads_at_home(&self, run: &Run<'_>, buffer: BufferId) -> Option<Binding> {
        let home = run.homes[buffer].as_ref().filter(|_| !run.compiled.overwrites[buffer])?;
        let dtype = run.operands.inputs[run.compiled.program.input(buffer)?.index].dtype;
        let alignment = if dtype.blocks().is_some() { 1 } else { dtype.size() };
        let is_readable = self.executor.reads_at(home, alignment);
        is_readable.then(|| Binding::AtHome(home.clone(), run.bytes(buffer)))
    }

    /// Gets all the memory of a run. Returns the inputs that become resident with it.
    async fn claim(&mut self, run: &mut Run<'_>) -> Result<Vec<BufferId>> {
        let Compiled { program, plan, .. } = run.compiled;
        let is_streamed = |buffer: &BufferId| plan.places[*buffer] != Place::Resident;
        if plan.downloads > 0 && !self.tiers.has_room() {
            return Err(Tiers::no_room(plan.downloads));
        }
        if plan.is_paged {
            let streamed = (0..plan.places.len()).filter(is_streamed);
            let streamed: Vec<_> = streamed.filter_map(|it| run.input(it).cloned()).collect();
            self.evict(&streamed).await?;
        }
        let (mut lacking, mut is_cold) = (Vec::new(), false);
        for buffer in 0..plan.places.len() {
            if let Some(input) = program.input(buffer) {
                let Some(value) = run.operands.inputs.get(input.index) else { continue };
                let shard = &value.shards[input.shard];
                let mut copies = shard.copies();
                let is_new = std::mem::replace(&mut copies.last_run, self.runs) == 0;
                run.homes[buffer].clone_from(&copies.home);
                let resident = copies.resident.clone().map(Binding::Leased);
                if let Some(binding) = resident.or_else(|| self.reads_at_home(run, buffer)) {
                    is_cold |=
                        is_new && shard.bytes >= MIB && matches!(binding, Binding::AtHome(..));
                    run.bindings[buffer] = binding;
                    continue;
                }
                copies.home.as_ref().ok_or_else(Shard::lost)?;
            }
            lacking.extend((!is_streamed(&buffer)).then_some(buffer));
        }
        let own = lacking.iter().map(|&buffer| program.buffers[buffer].bytes);
        let sizes: Vec<_> = plan.slots.iter().copied().chain(own).collect();
        run.slots = self.lease(&sizes, plan.slots.len()).await?;
        for (&buffer, lease) in lacking.iter().zip(run.slots.split_off(plan.slots.len())) {
            run.bindings[buffer] = Binding::Leased(lease);
        }
        for (binding, place) in run.bindings.iter_mut().zip(&plan.places) {
            if let (Binding::None, Place::Slot(slot)) = (&binding, *place) {
                *binding = Binding::Leased(run.slots[slot].clone());
            }
        }
        lacking.retain(|&buffer| program.input(buffer).is_some());
        run.list_reads(&lacking, is_cold);
        Ok(lacking)
    }

    async fn follow(&mut self, mut rest: &[Step], run: &mut Run<'_>, may_stop: bool) -> Result<()> {
        let controls = self.controls.clone();
        let pace = controls.pace(may_stop);
        let goes_singly = pace.slice.is_some();
        #[cfg(not(target_arch = "wasm32"))]
        let goes_singly = goes_singly || self.profile.is_some();
        let most = if goes_singly { 1 } else { MAX_BATCH };
        while !rest.is_empty() {
            let dispatches =
                rest.iter().take(most).take_while(|it| it.dispatch().is_some()).count();
            let steps;
            (steps, rest) = rest.split_at(dispatches.max(1));
            controls.make_way(pace).await?;
            run.take_turns(steps.len());
            #[cfg(not(target_arch = "wasm32"))]
            let started = self.profile.is_some().then(std::time::Instant::now);
            self.take(steps, run, pace).await?;
            #[cfg(not(target_arch = "wasm32"))]
            self.profile_step(run, steps.first(), started).await?;
        }
        run.check_files()
    }

    /// Takes one step, or several dispatches.
    async fn take(&mut self, steps: &[Step], run: &mut Run<'_>, pace: Pace<'_>) -> Result<()> {
        match steps[0] {
            Step::Dispatch(_) => {
                let Run { compiled, bindings, operands, .. } = run;
                return self
                    .executor
                    .dispatch(compiled, steps, bindings, &operands.arguments, pace)
                    .await;
            }
            Step::Reserve { buffer, slot } => {
                run.bindings[buffer] = Binding::Leased(run.slots[slot].clone());
            }
            Step::Upload { buffer, .. } if matches!(run.bindings[buffer], Binding::AtHome(..)) => {}
            Step::Upload { buffer, slot, ref part, is_last } => {
                let home = self.home_of(buffer, run).await?;
                let home = if is_last { home.take() } else { home.clone() };
                let home = home.expect("the plan stores a buffer before it loads it");
                #[cfg(not(target_arch = "wasm32"))]
                let home = self.kept_copy(run, buffer, part).await?.unwrap_or(home);
                let transfer = match *part {
                    Part::Bytes(ref bytes) => Transfer::of(home, bytes.clone()),
                    Part::Rows(at) => {
                        Transfer::rows(home, &run.compiled.program.dispatches[at], run.operands)
                    }
                };
                let before = self.uploaded;
                self.upload(&transfer.within(run.bytes(buffer)), &run.slots[slot]).await?;
                self.paged_in += self.uploaded - before;
                run.bindings[buffer] = Binding::Leased(run.slots[slot].clone());
            }
            Step::Download(buffer) => {
                // An older copy must not land as this one.
                while run.leaving.contains(&buffer) {
                    self.land(run, true).await?;
                }
                let (lease, bytes) = (run.bindings[buffer].lease(), run.bytes(buffer));
                self.paged_out += bytes;
                run.homes[buffer] = None;
                #[cfg(not(target_arch = "wasm32"))]
                if let Some(home) = self.send_out(lease, bytes).await? {
                    run.homes[buffer] = Some(home);
                    return Ok(());
                }
                self.executor.download(lease, bytes).await?;
                run.leaving.push_back(buffer);
                while self.land(run, false).await? {}
            }
            #[cfg(not(target_arch = "wasm32"))]
            Step::OnHost(_) | Step::Discard(_) => self.leave_to_host(&steps[0], run).await?,
            #[cfg(target_arch = "wasm32")]
            Step::OnHost(_) | Step::Discard(_) => unreachable!("a browser's plans have none"),
        }
        Ok(())
    }

    /// It waits for the buffer if that is on its way to the host.
    pub(super) async fn home_of<'a>(
        &mut self,
        buffer: BufferId,
        run: &'a mut Run<'_>,
    ) -> Result<&'a mut Option<Home>> {
        while run.homes[buffer].is_none() && !run.leaving.is_empty() {
            self.land(run, true).await?;
        }
        Ok(&mut run.homes[buffer])
    }

    /// Gives a home to the oldest download, and says whether that had arrived.
    async fn land(&mut self, run: &mut Run<'_>, waits: bool) -> Result<bool> {
        let Some(data) = self.executor.collect(waits).await? else { return Ok(false) };
        let buffer = run.leaving.pop_front().expect("a run collects what it downloads");
        run.homes[buffer] = Some(self.hold(data).await?);
        Ok(true)
    }

    /// The shard of so many bytes that a run left in a buffer.
    pub fn result(&mut self, run: &Run<'_>, buffer: BufferId, bytes: u64) -> Arc<Shard> {
        if run.compiled.plan.places[buffer] != Place::Resident {
            return Shard::new(bytes, run.homes[buffer].clone());
        }
        let shard = Shard::new(bytes, None);
        self.admit(&shard, run.bindings[buffer].lease().clone());
        shard
    }
}
