//! Work that outlasts a failed allocation, and the loss of a GPU.

use std::sync::{Arc, atomic::Ordering};

use super::engine::Engine;
use crate::{
    ByteSize, Error, ErrorKind, Result,
    base::{MIB, lock},
    device::Node,
    storage::Shard,
};

/// A device that cannot give this much is out of memory for good.
const MIN_BUDGET: u64 = 2 * MIB;

#[derive(Clone, Copy)]
pub(super) enum Work<'a> {
    Eval(&'a [&'a Arc<Node>]),
    #[cfg(feature = "compile")]
    Replay(&'a super::replay::Call),
    Read(&'a [Arc<Shard>]),
    Pin(&'a Arc<Node>),
    SetBudget(u64),
    EvictIdle,
    Synchronize,
}

impl Engine {
    /// Only a read returns bytes.
    pub async fn perform(&mut self, work: Work<'_>) -> Result<Vec<u8>> {
        if self.status.is_destroyed.load(Ordering::Relaxed) {
            return Err(ErrorKind::Device("it was destroyed".into()).into());
        }
        let controls = self.runner.controls.clone();
        let result = controls.in_turns(self.persist(work)).await;
        self.publish_stats();
        result
    }

    /// Tries again for as long as what went wrong can be mended.
    async fn persist(&mut self, work: Work<'_>) -> Result<Vec<u8>> {
        self.runner.refused = None;
        let (budget, mut refusal, mut was_lost) = (self.runner.budget, None::<Error>, false);
        let mut lowered = None;
        loop {
            let error = match self.attempt(lowered.map_or(work, Work::SetBudget)).await {
                Ok(_) if lowered.take().is_some() => continue,
                Ok(data) => {
                    if let Some(refusal) = refusal {
                        let budget = ByteSize(self.runner.budget);
                        tracing::warn!("{refusal}, so the memory budget is now {budget}");
                    }
                    return Ok(data);
                }
                Err(error) => error,
            };
            let lower =
                self.runner.refused.take().map(|wanted| wanted.min(self.runner.budget) / 4 * 3);
            match error.kind() {
                ErrorKind::OutOfMemory(_) if lower.is_some() && self.can_page() => {
                    lowered =
                        lower.map(|it| it.max(2 * MIN_BUDGET).min(self.runner.budget / 4 * 3));
                    refusal.get_or_insert(error.clone());
                    if lowered >= Some(MIN_BUDGET) {
                        continue;
                    }
                }
                ErrorKind::Device(_) if !was_lost && self.recover().await => {
                    tracing::warn!("{error}; going on with a new one");
                    was_lost = true;
                    continue;
                }
                _ => {}
            }
            let Some(refusal) = refusal else { return Err(error) };
            // Less did not help, and the next work may need less.
            let _ = self.set_budget(budget).await;
            return Err(if matches!(error.kind(), ErrorKind::Budget { .. }) {
                refusal
            } else {
                error
            });
        }
    }

    async fn attempt(&mut self, work: Work<'_>) -> Result<Vec<u8>> {
        match work {
            Work::Read(shards) => return self.runner.read(shards).await,
            Work::Eval(roots) => self.eval(roots).await,
            #[cfg(feature = "compile")]
            Work::Replay(call) => self.replay(call).await,
            Work::Pin(node) => self.pin(node).await,
            Work::SetBudget(budget) => self.set_budget(budget).await,
            Work::EvictIdle => self.runner.shrink_to(0).await,
            Work::Synchronize => {
                self.runner.begin()?;
                self.runner.executor.synchronize().await
            }
        }
        .map(|()| Vec::new())
    }

    /// Without a spill, the CPU device has nowhere to put what does not fit.
    fn can_page(&self) -> bool {
        self.runner.tiers.has_room()
    }

    async fn set_budget(&mut self, budget: u64) -> Result<()> {
        let pinned = self.runner.pinned_bytes();
        self.check_pinned(pinned, budget)?;
        let [old, new] = [self.runner.budget, budget].map(|it| self.runner.executor.overhead(it));
        // While the executor resizes its own buffers, it has both the old and the new.
        let meanwhile =
            self.runner.budget.max(budget).saturating_sub(if old == new { 0 } else { old + new });
        self.runner.shrink_to(budget.saturating_sub(new).min(meanwhile)).await?;
        self.runner.executor.fit(budget).await?;
        self.counts.peak = self.stats().peak;
        self.runner.pool.reset_peak();
        self.runner.budget = budget;
        *lock(&self.status.target) = self.target();
        Ok(())
    }

    /// Whether a new device took the place of one that was lost.
    async fn recover(&mut self) -> bool {
        let is_new = self.runner.executor.reopen(self.runner.budget).await.unwrap_or(false);
        if is_new {
            self.programs.clear();
            self.runner.forget_residents();
            self.counts.recoveries += 1;
        }
        is_new
    }
}
