//! Keeps the device within its budget, by evicting the shards that the work at hand does not use.

use std::sync::{Arc, Weak};

use super::{Delivery, Runner, transfer::Transfer};
use crate::{
    ErrorKind, Result,
    base::sort_by_number,
    storage::{Lease, Shard, Tiers, Value, allocation_size, reserved},
};

impl Runner {
    /// What the pool may hold.
    pub fn limit(&self) -> u64 {
        self.budget.saturating_sub(self.executor.overhead(self.budget))
    }

    /// What is free of that, less an eighth for the work of a run.
    #[cfg(feature = "models")]
    pub fn room(&self) -> u64 {
        (self.limit() / 8 * 7).saturating_sub(self.pool.leased())
    }

    pub fn pinned_bytes(&mut self) -> u64 {
        self.pinned.retain(|it| it.upgrade().is_some_and(|it| it.copies().is_pinned));
        self.pinned.iter().filter_map(Weak::upgrade).map(|it| allocation_size(it.bytes)).sum()
    }

    pub(super) fn admit(&mut self, shard: &Arc<Shard>, lease: Arc<Lease>) {
        // Dead entries are cleared whenever the list would grow.
        if self.residents.len() == self.residents.capacity() {
            self.resident_shards();
            self.residents.reserve(self.residents.len());
        }
        let mut copies = shard.copies();
        (copies.resident, copies.last_run) = (Some(lease), self.runs);
        #[cfg(not(target_arch = "wasm32"))]
        drop(copies.kept.take());
        if !std::mem::replace(&mut copies.is_listed, true) {
            self.residents.push(Arc::downgrade(shard));
        }
    }

    /// The others leave the list.
    fn resident_shards(&mut self) -> Vec<Arc<Shard>> {
        let mut shards: Vec<_> = self.residents.drain(..).filter_map(|it| it.upgrade()).collect();
        shards.retain(|shard| {
            let mut copies = shard.copies();
            copies.is_listed = copies.resident.is_some();
            copies.is_listed
        });
        self.residents.extend(shards.iter().map(Arc::downgrade));
        shards
    }

    /// Takes shards off the device. Only those that have no other copy are written back.
    pub async fn evict(&mut self, shards: &[Arc<Shard>]) -> Result<()> {
        let is_dirty = |it: &&Arc<Shard>| it.home().is_none() && it.resident().is_some();
        #[cfg(not(target_arch = "wasm32"))]
        self.send_all_out(shards.iter().filter(is_dirty).collect()).await?;
        let dirty: Vec<_> = shards.iter().filter(is_dirty).collect();
        let (mut started, mut landed) = (0, 0);
        while landed < dirty.len() {
            if let Some(data) = self.executor.collect(started == dirty.len()).await? {
                let home = self.hold(data).await?;
                dirty[landed].copies().home = Some(home);
                self.paged_out += dirty[landed].bytes;
                landed += 1;
            } else if let Some(lease) = dirty[started].resident() {
                self.executor.download(&lease, dirty[started].bytes).await?;
                started += 1;
            }
        }
        for mut copies in shards.iter().map(|shard| shard.copies()) {
            let was_resident = copies.resident.take().is_some();
            copies.was_evicted |= was_resident;
            self.evictions += u64::from(was_resident);
        }
        Ok(())
    }

    /// Evicts what was used longest ago or is chosen least, until at most so many bytes are in use. Pinned shards stay,
    /// and so do those of the current run.
    async fn evict_down_to(&mut self, target: u64) -> Result<()> {
        let mut excess = self.pool.leased().saturating_sub(target);
        if excess == 0 {
            return Ok(());
        }
        let (mut idle, has_room) = (self.resident_shards(), self.tiers.has_room());
        idle.sort_by_cached_key(|shard| shard.copies().rank());
        idle.retain(|shard| {
            let copies = shard.copies();
            let can_leave = !copies.is_pinned && (copies.home.is_some() || has_room);
            let leaves = excess > 0 && can_leave && copies.last_run < self.runs;
            excess = excess.saturating_sub(if leaves { allocation_size(shard.bytes) } else { 0 });
            leaves
        });
        self.evict(&idle).await
    }

    /// Starts work, which no shard is a part of yet.
    pub fn begin(&mut self) -> Result<()> {
        self.runs += 1;
        #[cfg(not(target_arch = "wasm32"))]
        self.lenders.clear();
        self.executor.forget(self.pool.take_returned());
        self.executor.clear()
    }

    /// Evicts idle shards and frees buffers, until the pool holds at most so many bytes.
    pub async fn shrink_to(&mut self, target: u64) -> Result<()> {
        self.begin()?;
        self.evict_down_to(target).await?;
        #[cfg(not(target_arch = "wasm32"))]
        self.drop_kept();
        self.pool.make_room(0, target);
        self.executor.create(Vec::new(), self.pool.take_freed(), true).await.map(drop)
    }

    /// Buffers of these sizes, for which idle shards make way. The first so many are only for this run.
    pub(super) async fn lease(&mut self, sizes: &[u64], slots: usize) -> Result<Vec<Arc<Lease>>> {
        let (limit, bytes) = (self.limit(), sizes.iter().sum());
        self.evict_down_to(limit.saturating_sub(bytes)).await?;
        if !self.tiers.has_room() && self.pool.leased() + bytes > limit {
            return Err(Tiers::no_room(self.pool.leased() + bytes - limit));
        }
        let mut leases: Vec<_> =
            (0..sizes.len()).map(|at| self.pool.reuse(sizes[at], at < slots)).collect();
        let mut lacking: Vec<_> = (0..sizes.len()).filter(|&at| leases[at].is_none()).collect();
        if !lacking.is_empty() {
            // Largest first, so that small buffers fill the gaps in wgpu's blocks.
            sort_by_number(&mut lacking, |&at| (!sizes[at]).into());
            let wanted: Vec<_> = lacking.iter().map(|&at| sizes[at]).collect();
            let incoming = wanted.iter().sum();
            let is_tight = self.pool.peak() + incoming > limit / 4;
            self.pool.make_room(incoming, limit);
            #[cfg(feature = "faults")]
            let refusal = self.faults.refusal(&self.pool, &wanted);
            let created = self.executor.create(wanted, self.pool.take_freed(), is_tight).await;
            #[cfg(feature = "faults")]
            let created = refusal.map_or(created, Err);
            if created.as_ref().is_err_and(|it| matches!(it.kind(), ErrorKind::OutOfMemory(_))) {
                self.refused = Some(self.pool.allocated() + incoming);
            }
            for (at, memory) in lacking.into_iter().zip(created?) {
                leases[at] = Some(self.pool.adopt(memory, sizes[at]));
            }
        }
        Ok(leases.into_iter().flatten().collect())
    }

    /// The bytes that pinning a value would add to those that are pinned.
    pub fn bytes_to_pin(value: &Value) -> u64 {
        let loose = value.shards.iter().filter(|it| !it.copies().is_pinned);
        loose.map(|it| allocation_size(it.bytes)).sum()
    }

    pub async fn pin(&mut self, value: &Value) -> Result<()> {
        self.begin()?;
        value.shards.iter().for_each(|shard| shard.copies().last_run = self.runs);
        for shard in value.shards.iter().filter(|it| it.resident().is_none()) {
            let home = shard.home().ok_or_else(Shard::lost)?;
            let lease = self.lease(&[allocation_size(shard.bytes)], 0).await?.remove(0);
            self.upload(&Transfer::of(home, 0..shard.bytes), &lease).await?;
            self.finish().await?;
            self.admit(shard, lease);
        }
        self.pinned_bytes();
        for shard in &value.shards {
            if !std::mem::replace(&mut shard.copies().is_pinned, true) {
                self.pinned.push(Arc::downgrade(shard));
            }
        }
        Ok(())
    }

    /// Starts to read some shards, if they are small and on a GPU alone.
    pub async fn post(&mut self, shards: &[Arc<Shard>]) -> Result<Option<Delivery>> {
        let part =
            |it: &Arc<Shard>| Some((it.resident().filter(|_| it.home().is_none())?, it.bytes));
        let Some(parts) = shards.iter().map(part).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        self.begin()?;
        self.executor.post(&parts).await
    }

    /// The bytes of some shards, wherever they are.
    pub async fn read(&mut self, shards: &[Arc<Shard>]) -> Result<Vec<u8>> {
        self.begin()?;
        let is_whole = matches!(shards, [shard] if shard.home().is_none());
        let mut data = reserved(if is_whole { 0 } else { shards.iter().map(|it| it.bytes).sum() })?;
        for shard in shards {
            if let Some(home) = shard.home() {
                home.append_to(&mut data, shard.bytes).await?;
                continue;
            }
            self.executor
                .download(&*shard.resident().ok_or_else(Shard::lost)?, shard.bytes)
                .await?;
            let part = self.executor.collect(true).await?.unwrap_or_default();
            if is_whole {
                return Ok(part);
            }
            data.extend_from_slice(&part);
        }
        Ok(data)
    }

    /// Nothing is on the device any more. What was pinned comes back when it is next used.
    pub fn forget_residents(&mut self) {
        self.evictions += 1;
        #[cfg(not(target_arch = "wasm32"))]
        {
            self.drop_kept();
            self.arena.abandon();
        }
        self.residents.append(&mut self.pool.take_borrowers());
        self.resident_shards().iter().for_each(|shard| shard.copies().resident = None);
        self.pool.release(u64::MAX);
    }
}
