//! Gets a plan's buffers within a budget, evicting what other programs left resident.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;

use super::{Buffers, Compiled};
use crate::{
    ByteSize, Result,
    graph::Trace,
    plan::{Needs, Place, Plan, plan},
    program::{BufferId, Program, Role},
    storage::{Lease, Pool, Shard},
};

pub(super) struct Residency {
    pub pool: Pool,
    /// What the pool may hold.
    pub limit: u64,
    /// The clean shards that are on the device, oldest first.
    residents: Vec<Weak<Shard>>,
}

/// The memory of one run.
pub(super) struct Claim {
    /// Streamed buffers have none until they are uploaded.
    pub buffers: Buffers,
    pub slots: Vec<Arc<Lease>>,
    /// The buffers that become resident with this run. Once it is filled, only the clean ones,
    /// which have to be uploaded first.
    pub arrivals: Vec<BufferId>,
}

fn clean_shard(role: Role, trace: &Trace) -> Option<&Arc<Shard>> {
    match role {
        Role::Clean { input, shard } => Some(&trace.inputs[input].shards[shard]),
        _ => None,
    }
}

impl Claim {
    /// The sizes of the buffers that it still lacks.
    pub fn sizes(&self, program: &Program, plan: &Plan) -> Vec<u64> {
        let arrivals = self.arrivals.iter().map(|&id| program.buffers[id].bytes);
        plan.slots.iter().copied().chain(arrivals).collect()
    }

    /// Takes a buffer for each of [`Self::sizes`].
    pub fn fill(&mut self, program: &Program, plan: &Plan, leases: Vec<Arc<Lease>>) {
        self.slots = leases;
        for (&id, lease) in self.arrivals.iter().zip(self.slots.split_off(plan.slots.len())) {
            self.buffers[id] = Some(lease);
        }
        for (buffer, place) in self.buffers.iter_mut().zip(&plan.places) {
            if let Place::Slot(slot) = *place {
                *buffer = Some(self.slots[slot].clone());
            }
        }
        self.arrivals.retain(|&id| program.buffers[id].role != Role::Output);
    }

    pub fn lease(&self, buffer: BufferId) -> &Arc<Lease> {
        self.buffers[buffer].as_ref().expect("the plan places a buffer before its use")
    }
}

impl Residency {
    pub fn new(limit: u64) -> Self {
        Self { pool: Pool::default(), limit, residents: Vec::new() }
    }

    /// Makes sure that the program has a plan which suits the room that there is now.
    pub fn update_plan(&mut self, compiled: &mut Compiled) -> Result<(), Needs> {
        let limit = self.limit;
        let pinned = if limit < u64::MAX { self.pinned_bytes(&compiled.program) } else { 0 };
        let room = limit.saturating_sub(pinned);
        // A little more room is not worth moving the resident set for.
        let suits = |(plan, planned_for): &(Plan, u64)| {
            plan.bytes <= room && (plan.streamed_bytes == 0 || room <= planned_for + limit / 128)
        };
        if !compiled.plan.as_ref().is_some_and(suits) {
            let planned = plan(&compiled.program, room).map_err(|it| Needs(it.0 + pinned))?;
            if planned.streamed_bytes > 0 {
                let streamed = ByteSize(planned.streamed_bytes);
                tracing::debug!(target: "coracle::program", "paging: each run uploads {streamed}");
            }
            compiled.plan = Some((planned, room));
        }
        Ok(())
    }

    /// What other tensors hold that cannot be evicted.
    fn pinned_bytes(&mut self, program: &Program) -> u64 {
        // Holding the shards keeps another thread from freeing them between the two counts.
        let shards = self.shards();
        let clean: u64 =
            shards.iter().filter_map(|shard| shard.resident()).map(|it| it.bytes).sum();
        let own = program.buffers.iter().filter(|it| matches!(it.role, Role::Dirty { .. }));
        self.pool.leased().saturating_sub(clean + own.map(|it| it.bytes).sum::<u64>())
    }

    /// Takes hold of the buffers that exist, and makes room for the rest. Those that are
    /// `read_at_home` get none.
    pub fn claim(
        &mut self,
        program: &Program,
        plan: &Plan,
        trace: &Trace,
        read_at_home: &dyn Fn(BufferId) -> bool,
    ) -> Result<Claim> {
        let buffers = vec![None; program.buffers.len()];
        let mut claim = Claim { buffers, slots: Vec::new(), arrivals: Vec::new() };
        for (id, buffer) in program.buffers.iter().enumerate() {
            if plan.places[id] == Place::Resident && !read_at_home(id) {
                claim.buffers[id] = match buffer.role {
                    Role::Dirty { input } => Some(trace.inputs[input].lease()?),
                    role => clean_shard(role, trace).and_then(|shard| shard.resident()),
                };
                claim.arrivals.extend(claim.buffers[id].is_none().then_some(id));
            }
        }
        self.evict_for(claim.sizes(program, plan).iter().sum(), &claim.buffers);
        Ok(claim)
    }

    /// Drops clean shards, except those in `needed`, until `incoming` more bytes fit.
    fn evict_for(&mut self, incoming: u64, needed: &Buffers) {
        let target = self.limit.saturating_sub(incoming);
        if self.pool.leased() <= target {
            return;
        }
        let needed: FxHashSet<u64> = needed.iter().flatten().map(|lease| lease.id).collect();
        for shard in self.shards() {
            if self.pool.leased() > target
                && shard.resident().is_some_and(|it| !needed.contains(&it.id))
            {
                shard.set_resident(None);
            }
        }
    }

    /// Keeps a run's arrivals for later runs. Call it once their uploads are sent.
    pub fn admit(&mut self, claim: &Claim, program: &Program, trace: &Trace) {
        for &id in &claim.arrivals {
            let shard = clean_shard(program.buffers[id].role, trace).expect("arrivals are clean");
            shard.set_resident(Some(claim.lease(id).clone()));
            // Dead entries are cleared whenever the list would grow.
            if self.residents.len() == self.residents.capacity() {
                self.shards();
            }
            self.residents.push(Arc::downgrade(shard));
        }
    }

    /// The resident shards. The others leave the list.
    fn shards(&mut self) -> Vec<Arc<Shard>> {
        self.residents.retain(|it| it.upgrade().is_some_and(|it| it.resident().is_some()));
        self.residents.iter().filter_map(Weak::upgrade).collect()
    }
}
