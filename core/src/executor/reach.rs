//! Keeps paged data within the GPU's *reach*: in host memory that it copies to and from by itself.
//!
//! What leaves the device goes straight to an [arena](crate::storage::Arena). What streams in run after run is *kept*: the GPU is
//! given the pages of its file, or else a copy. Both count towards the host's budget, and without room the processor stages the data.

use std::sync::{Arc, Weak};

use super::{Delivery, Runner, runner::Run};
use crate::{
    BoxFuture, ByteSource, Result,
    base::{KIB, MIB},
    ir::{plan::Part, program::BufferId},
    storage::{
        BLOCK_ALIGNMENT, Extent, Home, HostMemory, Kept, Lease, Reach, Shard, allocation_size,
        pieces,
    },
};

/// Smaller shards are copied, since a driver imports only so many ranges.
const MIN_IMPORT: u64 = 256 * KIB;
/// A larger table is not worth keeping for the few rows that are looked up in it.
const MAX_TABLE: u64 = MIB;
/// An empty block of the arena is freed after so many runs that had no use for it.
const IDLE_RUNS: u64 = 64;

/// A GPU's way to the host's memory.
pub(crate) trait Bus: Send {
    /// Finds the best way, the first time. It overwrites the buffer.
    fn choose_way<'a>(&'a mut self, scratch: &'a Lease) -> BoxFuture<'a, Result<()>>;

    /// The bytes a second of uploads in the way that it has chosen. It overwrites the buffer.
    fn measure<'a>(&'a mut self, scratch: &'a Lease) -> BoxFuture<'a, Result<f64>>;

    /// Whether [`reach_block`](Self::reach_block) may succeed.
    fn reaches_blocks(&self) -> bool;

    fn reach_block(&mut self, memory: &Arc<HostMemory>) -> Option<Reach>;

    /// Has later uploads of the first bytes of a mapped home do without the processor, if it can.
    fn reach_home<'a>(&'a mut self, home: &'a Home, bytes: u64) -> BoxFuture<'a, Option<Reach>>;

    fn reaches(&self, data: &[u8]) -> bool;

    /// The data has arrived once the run has finished, or a later [`fence`](Self::fence) has.
    fn download_to<'a>(&'a mut self, from: &'a Lease, to: &'a Extent) -> BoxFuture<'a, Result<()>>;

    /// Sends off the work so far. The delivery is empty, and comes once that is done.
    fn fence(&mut self) -> BoxFuture<'_, Result<Delivery>>;
}

impl Run<'_> {
    pub(super) fn is_kept(&self, buffer: BufferId) -> bool {
        self.input(buffer).is_some_and(|it| it.copies().kept.is_some())
    }
}

impl Runner {
    /// Memory within reach. What `is_optional` leaves room for all that must leave the device.
    pub(super) fn extent(&mut self, bytes: u64, is_optional: bool) -> Option<Extent> {
        self.executor.bus().filter(|it| it.reaches_blocks())?;
        self.arena.take(bytes, self.runs).or_else(|| self.grow_arena(bytes, is_optional)).or_else(
            || {
                (!is_optional && self.drop_kept()).then_some(())?;
                self.extent(bytes, false)
            },
        )
    }

    fn grow_arena(&mut self, bytes: u64, is_optional: bool) -> Option<Extent> {
        let size = self.arena.next_size(bytes, self.tiers.stats()[0].budget);
        let reservation = self.tiers.reserve(size, is_optional)?;
        let memory = Arc::new(HostMemory::aligned(size, BLOCK_ALIGNMENT).ok()?);
        let reach = self.executor.bus()?.reach_block(&memory)?;
        self.arena.add(memory, reach, reservation);
        self.arena.take(bytes, self.runs)
    }

    /// Says whether there was any.
    pub fn drop_kept(&mut self) -> bool {
        let shards = self.kept.drain(..).filter_map(|it| it.upgrade());
        let count = shards.filter_map(|it| it.copies().kept.take()).count();
        self.arena.trim(u64::MAX);
        count > 0
    }

    pub(super) fn trim_arena(&self) {
        self.arena.trim(self.runs.saturating_sub(IDLE_RUNS));
    }

    /// Starts to write a buffer back, with no help from the processor, if that can be done. Until the run has finished,
    /// only the GPU may read the home.
    pub(super) async fn send_out(&mut self, from: &Lease, bytes: u64) -> Result<Option<Home>> {
        let (Some(extent), Some(bus)) = (self.extent(bytes, false), self.executor.bus()) else {
            return Ok(None);
        };
        bus.download_to(from, &extent).await?;
        Ok(Some(self.tiers.hold_reserved(Arc::new(extent))))
    }

    /// Gives homes within reach to as many resident shards as there is room for.
    pub(super) async fn send_all_out(&mut self, shards: Vec<&Arc<Shard>>) -> Result<()> {
        let mut sent = Vec::new();
        for (shard, lease) in shards.into_iter().filter_map(|it| Some((it, it.resident()?))) {
            let Some(home) = self.send_out(&lease, shard.bytes).await? else { break };
            sent.push((shard, home));
        }
        if !sent.is_empty() {
            self.executor.synchronize().await?;
        }
        for (shard, home) in sent {
            self.paged_out += shard.bytes;
            shard.copies().home = Some(home);
        }
        Ok(())
    }

    /// The bytes a second at which streamed data reaches a GPU.
    pub async fn measure_uploads(&mut self) -> Result<Option<f64>> {
        if self.executor.bus().is_none() {
            return Ok(None);
        }
        self.begin()?;
        let room = self.limit().saturating_sub(self.pinned_bytes());
        let scratch =
            self.lease(&[allocation_size((room / 2).clamp(1, 32 * MIB))], 1).await?.remove(0);
        let bus = self.executor.bus().expect("it has one");
        bus.choose_way(&scratch).await?;
        bus.measure(&scratch).await.map(Some)
    }

    /// The copy within reach from which a streamed input is best uploaded, if that is not its home.
    pub(super) async fn kept_copy(
        &mut self,
        run: &Run<'_>,
        buffer: BufferId,
        part: &Part,
    ) -> Result<Option<Home>> {
        let Some(shard) = run.input(buffer).filter(|_| !run.compiled.overwrites[buffer]) else {
            return Ok(None);
        };
        let is_due = {
            let mut copies = shard.copies();
            if copies.first_streamed == 0 {
                copies.first_streamed = self.runs;
            }
            copies.kept.is_none() && copies.first_streamed != self.runs
        };
        if is_due && (matches!(part, Part::Bytes(_)) || shard.bytes <= MAX_TABLE) {
            self.keep(shard).await?;
        }
        Ok(match &shard.copies().kept {
            Some(Kept::Copy(home)) => Some(home.clone()),
            _ => None,
        })
    }

    async fn keep(&mut self, shard: &Arc<Shard>) -> Result<()> {
        let (Some(home), Some(bus)) = (shard.home(), self.executor.bus()) else { return Ok(()) };
        if home.mapped().is_some_and(|it| bus.reaches(&it[..shard.bytes as usize])) {
            return Ok(());
        }
        let mut kept = None;
        if (shard.bytes >= MIN_IMPORT || !bus.reaches_blocks())
            && let Some(reservation) = self.tiers.reserve(shard.bytes, true)
        {
            kept = bus
                .reach_home(&home, shard.bytes)
                .await
                .map(|it| Kept::AtHome { _held: (it, reservation) });
        }
        if kept.is_none() {
            kept = self.copy_within_reach(&home, shard.bytes).await?.map(Kept::Copy);
        }
        if kept.is_some() {
            // Dead entries are cleared whenever the list would grow.
            if self.kept.len() == self.kept.capacity() {
                self.kept.retain(|it: &Weak<Shard>| {
                    it.upgrade().is_some_and(|it| it.copies().kept.is_some())
                });
                self.kept.reserve(self.kept.len());
            }
            self.kept.push(Arc::downgrade(shard));
            shard.copies().kept = kept;
        }
        Ok(())
    }

    async fn copy_within_reach(&mut self, home: &Home, bytes: u64) -> Result<Option<Home>> {
        let Some(extent) = self.extent(bytes, true) else { return Ok(None) };
        // The GPU may not be done with what lay there before.
        self.executor.synchronize().await?;
        for piece in pieces(0..bytes) {
            let data = home.read(piece.clone()).await?;
            // SAFETY: the extent is ours alone, and the GPU is idle.
            let all = unsafe { &mut *extent.as_ptr() };
            all[piece.start as usize..piece.end as usize].copy_from_slice(&data);
        }
        home.source.check_unchanged()?;
        Ok(Some(Home { source: Arc::new(extent) as Arc<dyn ByteSource>, offset: 0 }))
    }
}
