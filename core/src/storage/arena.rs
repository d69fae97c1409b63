//! Large blocks of host memory that a GPU copies to and from by itself, shared out among shards.
//!
//! Making a block is slow, since the driver locks its pages, and a driver allows only a few thousand.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, Mutex},
};

use range_alloc::RangeAllocator;

use super::{ByteSource, HostMemory, Reservation, allocation_size, source::borrow_range};
use crate::{
    BoxFuture, Result,
    base::{MIB, lock},
};

/// What drivers import is a multiple of this, and starts at one.
pub(crate) const BLOCK_ALIGNMENT: usize = 1 << 16;
const MIN_BLOCK: u64 = 4 * MIB;
const MAX_BLOCK: u64 = 256 * MIB;

/// While it is held, a GPU can reach some memory.
pub(crate) type Reach = Arc<dyn Send + Sync>;

struct Block {
    memory: Arc<HostMemory>,
    free: Mutex<RangeAllocator<u64>>,
    _held: Option<(Reach, Reservation)>,
}

/// A part of a block. Its bytes are stale until its owner has had them written.
pub(crate) struct Extent {
    block: Arc<Block>,
    start: u64,
    len: u64,
}

/// A block, and the number of the last run that took a part of it.
type Entry = (Arc<Block>, u64);

#[derive(Clone, Default)]
pub(crate) struct Arena(Arc<Mutex<Vec<Entry>>>);

impl Block {
    fn new(memory: Arc<HostMemory>, held: Option<(Reach, Reservation)>) -> Arc<Self> {
        let free = RangeAllocator::new(0..memory.as_ptr().len() as u64).into();
        Arc::new(Self { memory, free, _held: held })
    }

    fn take(self: &Arc<Self>, len: u64) -> Option<Extent> {
        let start = lock(&self.free).allocate_range(allocation_size(len.max(1))).ok()?.start;
        Some(Extent { block: self.clone(), start, len })
    }
}

impl Arena {
    pub fn take(&self, bytes: u64, run: u64) -> Option<Extent> {
        lock(&self.0)
            .iter_mut()
            .find_map(|(block, last_run)| block.take(bytes).inspect(|_| *last_run = run))
    }

    /// The size of the next block, which is to hold so many bytes. Blocks grow with the arena, but stay small beside the budget.
    pub fn next_size(&self, bytes: u64, budget: Option<u64>) -> u64 {
        let total: u64 = lock(&self.0).iter().map(|it| it.0.memory.as_ptr().len() as u64).sum();
        let usual = (total / 4)
            .max(4 * bytes)
            .clamp(MIN_BLOCK, MAX_BLOCK)
            .min(budget.map_or(u64::MAX, |it| it / 16));
        usual.max(bytes).next_multiple_of(BLOCK_ALIGNMENT as u64)
    }

    pub fn add(&self, memory: Arc<HostMemory>, reach: Reach, reservation: Reservation) {
        lock(&self.0).push((Block::new(memory, Some((reach, reservation))), 0));
    }

    /// Frees the empty blocks of which no run since this one has taken a part.
    pub fn trim(&self, run: u64) {
        lock(&self.0).retain(|(block, last_run)| *last_run >= run || Arc::strong_count(block) > 1);
    }

    /// Hands out no more of its blocks. What lies in them stays.
    pub fn abandon(&self) {
        lock(&self.0).clear();
    }
}

impl Extent {
    /// One in plain memory of its own.
    pub fn apart(bytes: u64) -> Result<Self> {
        let block = Block::new(Arc::new(HostMemory::zeroed(allocation_size(bytes.max(1)))?), None);
        Ok(block.take(bytes).expect("the block is large enough"))
    }

    pub fn is_within_reach(&self) -> bool {
        self.block._held.is_some()
    }

    pub fn as_ptr(&self) -> *mut [u8] {
        let start = self.block.memory.as_ptr().cast::<u8>().wrapping_add(self.start as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.len as usize)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: it owns this part of the block, and is written only before it is shared as a source.
        unsafe { &*self.as_ptr() }
    }
}

impl ByteSource for Extent {
    fn name(&self) -> &str {
        "the host's memory"
    }

    fn size(&self) -> u64 {
        self.len
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        borrow_range(self.bytes(), range)
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(self.bytes())
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        lock(&self.block.free)
            .free_range(self.start..self.start + allocation_size(self.len.max(1)));
    }
}
