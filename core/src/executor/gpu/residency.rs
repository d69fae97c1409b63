//! Gets a plan's buffers within the budget, evicting what other programs left resident.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashSet;

use super::{Gpu, TENSOR_USAGE};
use crate::{
    ByteSize, Result,
    executor::{Buffers, Compiled},
    graph::Trace,
    plan::{Needs, Place, Plan, plan},
    program::{BufferId, Program, Role},
    storage::{Lease, Memory, Shard},
};

/// The clean shards that are on the device, oldest first.
#[derive(Default)]
pub(super) struct Residents(Vec<Weak<Shard>>);

impl Residents {
    pub fn admit(&mut self, shard: &Arc<Shard>, lease: Arc<Lease>) {
        shard.set_resident(Some(lease));
        // Dead entries are cleared whenever the list would grow.
        if self.0.len() == self.0.capacity() {
            self.prune();
        }
        self.0.push(Arc::downgrade(shard));
    }

    fn prune(&mut self) {
        self.0.retain(|shard| shard.upgrade().is_some_and(|shard| shard.resident().is_some()));
    }

    fn shards(&mut self) -> Vec<Arc<Shard>> {
        self.prune();
        self.0.iter().filter_map(Weak::upgrade).collect()
    }
}

/// The memory of one run.
pub(super) struct Acquired {
    /// Streamed buffers have none until they are uploaded.
    pub buffers: Buffers,
    pub slots: Vec<Arc<Lease>>,
    /// Clean buffers that become resident with this run, and have to be uploaded first.
    pub arrivals: Vec<BufferId>,
}

pub(super) fn clean_shard(role: Role, trace: &Trace) -> Option<&Arc<Shard>> {
    match role {
        Role::Clean { input, shard } => Some(&trace.inputs[input].shards[shard]),
        _ => None,
    }
}

impl Gpu {
    /// Makes sure that the program has a plan which suits the room that there is now.
    pub(super) fn update_plan(&mut self, compiled: &mut Compiled) -> Result<()> {
        let limit = self.budget.for_tensors();
        let pinned = if self.budget.0.is_some() { self.pinned_bytes(&compiled.program) } else { 0 };
        let room = limit.saturating_sub(pinned);
        // A little more room is not worth moving the resident set for.
        let suits = |(plan, planned_for): &(Plan, u64)| {
            plan.bytes <= room && (plan.streamed_bytes == 0 || room <= planned_for + limit / 128)
        };
        if !compiled.plan.as_ref().is_some_and(suits) {
            let planned = plan(&compiled.program, room);
            let planned = planned.map_err(|Needs(least)| self.budget.exceeded(least + pinned))?;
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
        let shards = self.residents.shards();
        let clean: u64 =
            shards.iter().filter_map(|shard| shard.resident()).map(|it| it.bytes).sum();
        let own = program.buffers.iter().filter(|it| matches!(it.role, Role::Dirty { .. }));
        self.pool.leased().saturating_sub(clean + own.map(|it| it.bytes).sum::<u64>())
    }

    pub(super) async fn acquire(
        &mut self,
        program: &Program,
        plan: &Plan,
        trace: &Trace,
    ) -> Result<Acquired> {
        let mut buffers: Buffers = vec![None; program.buffers.len()];
        let mut missing = Vec::new();
        for (id, buffer) in program.buffers.iter().enumerate() {
            if plan.places[id] == Place::Resident {
                buffers[id] = match buffer.role {
                    Role::Dirty { input } => Some(trace.inputs[input].lease()?),
                    role => clean_shard(role, trace).and_then(|shard| shard.resident()),
                };
                missing.extend(buffers[id].is_none().then_some(id));
            }
        }
        let sizes =
            plan.slots.iter().copied().chain(missing.iter().map(|&id| program.buffers[id].bytes));
        let sizes: Vec<u64> = sizes.collect();
        self.evict_for(sizes.iter().sum(), &buffers);

        let mut slots = self.lease(&sizes).await?;
        for (&id, lease) in missing.iter().zip(slots.split_off(plan.slots.len())) {
            buffers[id] = Some(lease);
        }
        for (buffer, place) in buffers.iter_mut().zip(&plan.places) {
            if let Place::Slot(slot) = *place {
                *buffer = Some(slots[slot].clone());
            }
        }
        missing.retain(|&id| program.buffers[id].role != Role::Output);
        Ok(Acquired { buffers, slots, arrivals: missing })
    }

    /// Drops clean shards, except those in `needed`, until `incoming` more bytes fit.
    fn evict_for(&mut self, incoming: u64, needed: &Buffers) {
        let target = self.budget.for_tensors().saturating_sub(incoming);
        if self.pool.leased() <= target {
            return;
        }
        let needed: FxHashSet<u64> = needed.iter().flatten().map(|lease| lease.id).collect();
        for shard in self.residents.shards() {
            if self.pool.leased() > target
                && shard.resident().is_some_and(|it| !needed.contains(&it.id))
            {
                shard.set_resident(None);
            }
        }
    }

    async fn lease(&mut self, sizes: &[u64]) -> Result<Vec<Arc<Lease>>> {
        let mut leases: Vec<_> = sizes.iter().map(|&bytes| self.pool.reuse(bytes)).collect();
        let incoming =
            sizes.iter().zip(&leases).filter(|(_, it)| it.is_none()).map(|(bytes, _)| bytes).sum();
        if incoming > 0 {
            let freed = self.pool.make_room(incoming, self.budget.for_tensors());
            self.has_unreleased_buffers |= !freed.is_empty();
            if !freed.is_empty() {
                self.pipelines.forget_buffers(freed);
            }
            // The driver keeps a destroyed buffer until the work that uses it has finished.
            if self.has_unreleased_buffers && self.budget.0.is_some() {
                self.context.wait_until_idle().await?;
                self.has_unreleased_buffers = false;
            }
        }
        // Largest first, so that small buffers fill the gaps in wgpu's blocks.
        let mut lacking: Vec<_> =
            sizes.iter().zip(&mut leases).filter(|(_, it)| it.is_none()).collect();
        lacking.sort_by_key(|&(&bytes, _)| std::cmp::Reverse(bytes));
        for (&bytes, lease) in lacking {
            let buffer = self.context.create_buffer(bytes, TENSOR_USAGE).await?;
            *lease = Some(self.pool.adopt(Memory::Gpu(buffer), bytes));
        }
        Ok(leases.into_iter().flatten().collect())
    }
}
