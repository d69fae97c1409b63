//! Reuses a device's buffers, and counts their bytes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::HostMemory;
use crate::{size::MIB, sync::lock};

/// What a buffer of so many bytes costs. 256 is the coarsest alignment that drivers ask for.
pub(crate) fn allocation_size(bytes: u64) -> u64 {
    bytes.next_multiple_of(256)
}

pub(crate) enum Memory {
    Host(HostMemory),
    Gpu(wgpu::Buffer),
}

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

    pub fn on_gpu(&self) -> &wgpu::Buffer {
        match &self.memory {
            Some(Memory::Gpu(buffer)) => buffer,
            _ => unreachable!("the tensor API keeps devices apart"),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.0);
        state.leased -= self.bytes;
        state.clock += 1;
        let idle = Idle { memory: self.memory.take().expect("dropped once"), since: state.clock };
        state.idle.insert((self.bytes, self.id), idle);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By size and then id. Taking the lowest id gives a replayed program the buffers that it had
    /// before, and so its cached bind groups.
    idle: BTreeMap<(u64, u64), Idle>,
    allocated: u64,
    peak_allocated: u64,
    leased: u64,
    peak_leased: u64,
    created: u64,
    clock: u64,
}

struct Idle {
    memory: Memory,
    since: u64,
}

impl Pool {
    /// The most bytes that its buffers, leased or idle, have held at once.
    pub fn peak(&self) -> u64 {
        lock(&self.0).peak_allocated
    }

    pub fn leased(&self) -> u64 {
        lock(&self.0).leased
    }

    /// How many buffers it has ever been given.
    pub fn created(&self) -> u64 {
        lock(&self.0).created
    }

    /// An idle buffer of exactly this size. Its contents are stale.
    pub fn reuse(&self, bytes: u64) -> Option<Arc<Lease>> {
        let mut state = lock(&self.0);
        let (&key, _) = state.idle.range((bytes, 0)..(bytes + 1, 0)).next()?;
        let idle = state.idle.remove(&key)?;
        Some(self.lease(&mut state, key, idle.memory))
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

    fn lease(&self, state: &mut State, (bytes, id): (u64, u64), memory: Memory) -> Arc<Lease> {
        state.leased += bytes;
        state.peak_leased = state.peak_leased.max(state.leased);
        Arc::new(Lease { id, bytes, memory: Some(memory), pool: self.clone() })
    }

    /// Frees the longest-idle buffers until `incoming` more bytes stay within `limit`, and returns
    /// their ids. Under any limit, ever-changing sizes grow the pool to at most about twice what
    /// was ever in use at once.
    pub fn make_room(&self, incoming: u64, limit: u64) -> Vec<u64> {
        let mut state = lock(&self.0);
        let in_use = state.peak_leased.max(state.leased + incoming);
        let target = limit.min(2 * in_use + 16 * MIB).saturating_sub(incoming);
        let mut freed = Vec::new();
        if state.allocated > target {
            let mut oldest: Vec<_> =
                state.idle.iter().map(|(&key, idle)| (idle.since, key)).collect();
            oldest.sort_unstable();
            for (_, (bytes, id)) in oldest {
                if state.allocated <= target {
                    break;
                }
                state.idle.remove(&(bytes, id));
                state.allocated -= bytes;
                freed.push(id);
            }
        }
        freed
    }
}
