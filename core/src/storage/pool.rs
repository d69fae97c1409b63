//! Reuses a device's buffers, and counts their bytes.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, Weak},
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{HostMemory, Shard};
use crate::base::{MIB, lock, sort_by_number};

/// What a buffer of so many bytes costs. 256 is the coarsest alignment that drivers ask for.
pub(crate) fn allocation_size(bytes: u64) -> u64 {
    bytes.next_multiple_of(256)
}

pub(crate) enum Memory {
    Host(HostMemory),
    #[cfg(feature = "gpu")]
    Gpu(wgpu::Buffer),
    /// An app's own, which is neither counted, reused nor destroyed.
    #[cfg(feature = "gpu")]
    Borrowed(wgpu::Buffer),
}

#[cfg(feature = "gpu")]
impl Drop for Memory {
    fn drop(&mut self) {
        // Cached bind groups refer to the buffer, and a browser would wait for its collector.
        if let Self::Gpu(buffer) = self {
            buffer.destroy();
        }
    }
}

/// A buffer in use. Dropping it returns the buffer to its pool.
pub(crate) struct Lease {
    pub id: u64,
    pub bytes: u64,
    memory: Option<Memory>,
    pool: Pool,
}

impl Lease {
    pub fn on_host(&self) -> &HostMemory {
        match &self.memory {
            Some(Memory::Host(memory)) => memory,
            _ => unreachable!("the tensor API keeps devices apart"),
        }
    }

    #[cfg(feature = "gpu")]
    pub fn on_gpu(&self) -> &wgpu::Buffer {
        match &self.memory {
            Some(Memory::Gpu(buffer) | Memory::Borrowed(buffer)) => buffer,
            _ => unreachable!("the tensor API keeps devices apart"),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.0);
        #[cfg(feature = "gpu")]
        if let Some(Memory::Borrowed(_)) = self.memory {
            return state.returned.push(self.id);
        }
        state.leased -= self.bytes;
        state.clock += 1;
        let memory = self.memory.take().expect("dropped once");
        let idle = Idle { id: self.id, memory, since: state.clock };
        let same_size = state.idle.entry(self.bytes).or_default();
        same_size.insert(same_size.partition_point(|it| it.id > self.id), idle);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By size, and then with the lowest id last. Taking that gives a replayed program the buffers
    /// that it had before, and so its cached bind groups.
    idle: FxHashMap<u64, VecDeque<Idle>>,
    allocated: u64,
    peak_allocated: u64,
    leased: u64,
    peak_leased: u64,
    created: u64,
    clock: u64,
    /// The ids of the buffers that were freed since the executor last asked.
    freed: Vec<u64>,
    /// The same, for those that were borrowed.
    returned: Vec<u64>,
    /// The shards that lie in borrowed buffers.
    borrowers: Vec<Weak<Shard>>,
}

struct Idle {
    id: u64,
    memory: Memory,
    since: u64,
}

impl State {
    /// Frees idle buffers, in the order of `rank`, until at most `target` bytes are allocated.
    fn shrink_to(&mut self, target: u64, rank: fn(u64) -> u64) {
        if self.allocated <= target {
            return;
        }
        let mut ranked = Vec::new();
        for (&bytes, same_size) in &self.idle {
            ranked.extend(same_size.iter().map(|it| (it.since, bytes, it.id)));
        }
        sort_by_number(&mut ranked, |&(since, ..)| rank(since).into());
        let mut gone = FxHashSet::default();
        for (_, bytes, id) in ranked {
            if self.allocated > target {
                self.allocated -= bytes;
                self.freed.push(id);
                gone.insert(id);
            }
        }
        self.idle.retain(|_, same_size| {
            same_size.retain(|it| !gone.contains(&it.id));
            !same_size.is_empty()
        });
    }
}

impl Pool {
    /// The bytes of its buffers, leased or idle.
    pub fn allocated(&self) -> u64 {
        lock(&self.0).allocated
    }

    /// The most bytes that its buffers, leased or idle, have held at once.
    pub fn peak(&self) -> u64 {
        lock(&self.0).peak_allocated
    }

    pub fn reset_peak(&self) {
        let mut state = lock(&self.0);
        state.peak_allocated = state.allocated;
    }

    pub fn leased(&self) -> u64 {
        lock(&self.0).leased
    }

    /// How many buffers it has ever been given.
    pub fn created(&self) -> u64 {
        lock(&self.0).created
    }

    /// An idle buffer of exactly this size. Its contents are stale.
    ///
    /// One that outlasts its run comes from the other end than a slot, and so takes no program's slots away.
    pub fn reuse(&self, bytes: u64, is_slot: bool) -> Option<Arc<Lease>> {
        let mut state = lock(&self.0);
        let same_size = state.idle.get_mut(&bytes)?;
        let idle = if is_slot { same_size.pop_back() } else { same_size.pop_front() }?;
        Some(self.lease(&mut state, (bytes, idle.id), idle.memory))
    }

    /// Takes charge of a new buffer.
    pub fn adopt(&self, memory: Memory, bytes: u64) -> Arc<Lease> {
        let mut state = lock(&self.0);
        state.allocated += bytes;
        state.peak_allocated = state.peak_allocated.max(state.allocated);
        state.created += 1;
        let key = (bytes, state.created);
        self.lease(&mut state, key, memory)
    }

    #[cfg(feature = "gpu")]
    pub fn borrow(&self, buffer: wgpu::Buffer, borrower: &Arc<Shard>) -> Arc<Lease> {
        let mut state = lock(&self.0);
        state.clock += 1;
        state.borrowers.retain(|it| it.strong_count() > 0);
        state.borrowers.push(Arc::downgrade(borrower));
        // These ids count down, and so never meet the others.
        let (id, memory) = (!state.clock, Some(Memory::Borrowed(buffer)));
        Arc::new(Lease { id, bytes: 0, memory, pool: self.clone() })
    }

    pub fn take_borrowers(&self) -> Vec<Weak<Shard>> {
        std::mem::take(&mut lock(&self.0).borrowers)
    }

    fn lease(&self, state: &mut State, (bytes, id): (u64, u64), memory: Memory) -> Arc<Lease> {
        state.leased += bytes;
        state.peak_leased = state.peak_leased.max(state.leased);
        Arc::new(Lease { id, bytes, memory: Some(memory), pool: self.clone() })
    }

    /// Frees the longest-idle buffers until `incoming` more bytes stay within `limit`. Under any
    /// limit, ever-changing sizes grow the pool to at most about twice what was ever in use at once.
    pub fn make_room(&self, incoming: u64, limit: u64) {
        let mut state = lock(&self.0);
        let in_use = state.peak_leased.max(state.leased + incoming);
        state.shrink_to(limit.min(2 * in_use + 16 * MIB).saturating_sub(incoming), |since| since);
    }

    /// Frees idle buffers, the last used first, until so many bytes are gone.
    pub fn release(&self, bytes: u64) {
        let mut state = lock(&self.0);
        let target = state.allocated.saturating_sub(bytes);
        state.shrink_to(target, |since| !since);
    }

    pub fn take_returned(&self) -> Vec<u64> {
        std::mem::take(&mut lock(&self.0).returned)
    }

    pub fn take_freed(&self) -> Vec<u64> {
        std::mem::take(&mut lock(&self.0).freed)
    }
}
