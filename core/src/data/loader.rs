//! Cuts a dataset into batches.

use std::sync::Arc;

use super::Dataset;
use crate::{Result, RngState, base::require};

/// Gives a dataset's batches. The order follows from the seed and the epoch alone, so a resumed run
/// needs no saved state.
#[must_use]
pub struct DataLoader<D> {
    dataset: Arc<D>,
    batch_size: usize,
    seed: Option<u64>,
    drop_last: bool,
    prefetch: usize,
    rank: usize,
    ranks: usize,
}

impl<D: Dataset> DataLoader<D> {
    /// In order, with a shorter last batch, and two batches read ahead.
    pub fn new(dataset: D, batch_size: usize) -> Result<Self> {
        require!(batch_size > 0, "DataLoader", "the batch size must be positive");
        Ok(Self {
            dataset: Arc::new(dataset),
            batch_size,
            seed: None,
            drop_last: false,
            prefetch: 2,
            rank: 0,
            ranks: 1,
        })
    }

    /// Gives each epoch an order of its own.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Leaves out a last batch that is short.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Gives one of several ranks its share of each batch: every `ranks`-th example, from number
    /// `rank` on. All ranks get the same number of batches, so a share of a short one may be empty.
    pub fn shard(self, rank: usize, ranks: usize) -> Result<Self> {
        require!(rank < ranks, "DataLoader", "there is no rank {rank} among {ranks}");
        Ok(Self { rank, ranks, ..self })
    }

    /// How many batches a thread reads ahead. With 0, and in a browser, there is no thread.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches, ..self }
    }

    /// The examples.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// How many batches an epoch has.
    pub fn batches(&self) -> usize {
        let len = self.dataset.len();
        if self.drop_last { len / self.batch_size } else { len.div_ceil(self.batch_size) }
    }

    /// The batches of one epoch.
    pub fn epoch(&self, epoch: u64) -> impl Iterator<Item = Result<D::Batch>> + use<D> {
        self.epoch_from(epoch, 0)
    }

    /// The batches of one epoch, from number `first` on. Those before it are not read.
    pub fn epoch_from(
        &self,
        epoch: u64,
        first: usize,
    ) -> impl Iterator<Item = Result<D::Batch>> + use<D> {
        let mut order: Vec<usize> = (0..self.dataset.len()).collect();
        if let Some(seed) = self.seed {
            let mut random =
                RngState { seed: RngState { seed, draws: epoch }.next_u64(), draws: 0 };
            for last in (1..order.len()).rev() {
                order.swap(last, (random.next_u64() % (last as u64 + 1)) as usize);
            }
        }
        let (dataset, &Self { batch_size, rank, ranks, .. }) = (self.dataset.clone(), self);
        let batches = (first..self.batches()).map(move |batch| {
            let whole = order[batch * batch_size..].iter().take(batch_size);
            dataset.batch(&whole.skip(rank).step_by(ranks).copied().collect::<Vec<_>>())
        });
        read_ahead(batches, self.prefetch)
    }
}

#[cfg(not(target_arch = "wasm32"))]
fn read_ahead<T: Send + 'static>(
    mut items: impl Iterator<Item = T> + Send + 'static,
    count: usize,
) -> Box<dyn Iterator<Item = T> + Send> {
    let Some(waiting) = count.min(1024).checked_sub(1) else { return Box::new(items) };
    let (sender, receiver) = std::sync::mpsc::sync_channel(waiting);
    // It ends when the receiver is dropped.
    let mut reader =
        Some(std::thread::spawn(move || items.try_for_each(|item| sender.send(item).ok())));
    Box::new(std::iter::from_fn(move || {
        receiver.recv().ok().or_else(|| {
            // A dataset's panic must not look like the end of the epoch.
            std::panic::resume_unwind(reader.take()?.join().err()?)
        })
    }))
}

#[cfg(target_arch = "wasm32")]
fn read_ahead<I>(items: I, _count: usize) -> I {
    items
}
