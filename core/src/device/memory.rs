//! The controls of a device's memory.

use std::sync::{Arc, atomic::Ordering};

use super::{Device, recovery::Work};
use crate::{ByteSize, ByteSource, DeviceKind, Result, Stats, base::lock, device::Node};

impl Device {
    /// Its counts, up to the last finished eval or read, and its memory as it is now.
    pub fn stats(&self) -> Stats {
        let (stats, pool) = (*lock(&self.0.status.stats), &self.0.pool);
        let [host, spill] = self.0.tiers.stats();
        let allocated = stats.allocated + pool.allocated();
        let ops_built = self.0.status.ops_built.load(Ordering::Relaxed);
        Stats { in_use: pool.leased(), allocated, host, spill, ops_built, ..stats }
    }

    /// Starts the peaks of all tiers afresh, from what they hold now.
    pub async fn reset_peaks(&self) {
        self.in_turn(|engine| {
            engine.counts.peak = 0;
            engine.runner.pool.reset_peak();
            engine.runner.tiers.reset_peaks();
            engine.publish_stats();
        })
        .await;
    }

    /// Changes the budget for the device's own memory, and evicts what no longer fits. On the CPU
    /// device that is the host's budget.
    pub async fn set_budget(&self, budget: ByteSize) -> Result<()> {
        self.perform(Work::SetBudget(budget.0)).await
    }

    /// Takes every tensor that is not pinned off the device, and gives its memory back. They return
    /// when they are next used.
    pub async fn evict_idle(&self) -> Result<()> {
        self.perform(Work::EvictIdle).await
    }

    /// Gives back about so much of the memory that is kept for reuse, the last used first, or with
    /// `None` all of it.
    pub fn release_memory(&self, amount: impl Into<Option<ByteSize>>) {
        #[cfg(not(target_arch = "wasm32"))]
        self.0.arena.trim(u64::MAX);
        self.0.pool.release(amount.into().map_or(u64::MAX, |it| it.0));
    }

    /// Keeps bytes for [`Tensor::from_source`](crate::Tensor::from_source) within the host's budget,
    /// and beyond that in the spill. The CPU device keeps a quarter of its budget so, beside its own.
    pub async fn store(&self, bytes: Vec<u8>) -> Result<Arc<dyn ByteSource>> {
        let (stats, tiers) = (self.stats(), &self.0.tiers);
        let budget = match self.info().kind {
            DeviceKind::Cpu => stats.budget.filter(|_| tiers.has_room()).map(|it| it / 4),
            _ => stats.host.budget,
        };
        #[cfg(not(target_arch = "wasm32"))]
        if tiers.is_crowded_out(bytes.len() as u64) {
            self.in_turn(|engine| engine.runner.drop_kept()).await;
        }
        Ok(tiers.hold_within(bytes, budget).await?.source)
    }

    pub(crate) async fn pin(&self, node: &Arc<Node>) -> Result<()> {
        let node = node.clone();
        self.submit(|engine| {
            Box::pin(async move { engine.perform(Work::Pin(&node)).await.map(drop) })
        })
        .await
    }
}
