//! The tiers below the device: host memory up to a budget, and then a place to spill to.
//!
//! What is in memory stays there, and what does not fit goes straight to the spill. In a loop that
//! keeps a fixed set in memory, which no policy beats.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{ByteSource, Home};
use crate::{BoxFuture, ByteSize, Error, ErrorKind, Result, Shareable, base::lock};

/// Takes data for which there is no room on the host: a file, or a browser's storage.
pub trait Spill: Shareable {
    /// Stores bytes until the source that it returns is dropped.
    fn store(&self, bytes: Vec<u8>) -> BoxFuture<'_, Result<Arc<dyn ByteSource>>>;
}

impl std::fmt::Debug for dyn Spill {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Spill")
    }
}

/// What the pager keeps in one tier below the device, in bytes. Tensors that still lie in the list
/// or file that they came from do not count.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TierStats {
    /// The most that it may hold, if there is a limit.
    pub budget: Option<u64>,
    /// What it holds now.
    pub in_use: u64,
    /// What it holds besides, and within the same budget, so that a GPU can copy without the processor's help: pages
    /// of files or copies of them, and memory that is kept for reuse. That makes way for what is in use.
    pub reserved: u64,
    /// The most that was in use at once.
    pub peak: u64,
    /// All that was put there.
    pub written: u64,
    /// All that was read back.
    pub read: u64,
}

impl TierStats {
    fn count_in(&mut self, bytes: u64) {
        self.in_use += bytes;
        self.written += bytes;
        self.peak = self.peak.max(self.in_use);
    }
}

type Account = Arc<Mutex<TierStats>>;

#[derive(Clone)]
pub(crate) struct Tiers {
    host: Account,
    spilled: Account,
    spill: Option<Arc<dyn Spill>>,
}

/// Bytes that count towards a tier until they are dropped.
struct Held {
    bytes: Arc<dyn ByteSource>,
    account: Account,
    /// They lie in reserved memory, which outlasts them.
    was_reserved: bool,
}

/// Bytes that count as reserved until this is dropped.
#[cfg(not(target_arch = "wasm32"))]
pub(crate) struct Reservation(Account, u64);

#[cfg(not(target_arch = "wasm32"))]
impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.0).reserved -= self.1;
    }
}

impl ByteSource for Held {
    fn name(&self) -> &str {
        self.bytes.name()
    }

    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        lock(&self.account).read += range.end - range.start;
        self.bytes.read(range)
    }

    fn will_read(&self, range: Range<u64>) {
        self.bytes.will_read(range);
    }

    fn mapped(&self) -> Option<&[u8]> {
        self.bytes.mapped()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let (mut stats, bytes) = (lock(&self.account), self.bytes.size());
        stats.in_use -= bytes;
        stats.reserved += if self.was_reserved { bytes } else { 0 };
    }
}

/// Counts so many bytes in if they fit, in one step, so that two threads cannot take the same room.
fn take_room(account: &Account, bytes: u64, budget: Option<u64>) -> bool {
    let mut stats = lock(account);
    let fits = budget.is_none_or(|it| stats.in_use + stats.reserved + bytes <= it);
    if fits {
        stats.count_in(bytes);
    }
    fits
}

impl Tiers {
    pub fn new(host_budget: Option<u64>, spill: Option<Arc<dyn Spill>>) -> Self {
        let host = Arc::new(Mutex::new(TierStats { budget: host_budget, ..TierStats::default() }));
        Self { host, spilled: Account::default(), spill }
    }

    /// Whether anything can leave the device.
    pub fn has_room(&self) -> bool {
        self.spill.is_some() || lock(&self.host).budget != Some(0)
    }

    pub fn no_room(bytes: u64) -> Error {
        let message = format!(
            "the host's memory budget is used up, with nowhere to spill {} more; raise the budget, \
             or give the device a place to spill to",
            ByteSize(bytes)
        );
        ErrorKind::OutOfMemory(message).into()
    }

    /// Gives a home to bytes that left the device.
    pub async fn hold(&self, bytes: Vec<u8>) -> Result<Home> {
        let budget = lock(&self.host).budget;
        self.hold_within(bytes, budget).await
    }

    /// The same, as if the host had another budget.
    pub async fn hold_within(&self, bytes: Vec<u8>, budget: Option<u64>) -> Result<Home> {
        let size = bytes.len() as u64;
        let (bytes, account): (Arc<dyn ByteSource>, _) = match &self.spill {
            _ if take_room(&self.host, size, budget) => (Arc::new(bytes), &self.host),
            Some(spill) => {
                let stored = spill.store(bytes).await?;
                take_room(&self.spilled, stored.size(), None);
                (stored, &self.spilled)
            }
            None => return Err(Self::no_room(size)),
        };
        Ok(Home {
            source: Arc::new(Held { bytes, account: account.clone(), was_reserved: false }),
            offset: 0,
        })
    }

    /// Those of the host, and of the spill.
    pub fn stats(&self) -> [TierStats; 2] {
        [&self.host, &self.spilled].map(|account| *lock(account))
    }

    pub fn reset_peaks(&self) {
        for mut stats in [&self.host, &self.spilled].map(|account| lock(account)) {
            stats.peak = stats.in_use;
        }
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Tiers {
    /// Sets so much of the host's budget aside. An eighth stays free, and if it `is_optional` so does the most that was ever in use.
    pub fn reserve(&self, bytes: u64, is_optional: bool) -> Option<Reservation> {
        let mut stats = lock(&self.host);
        let taken = stats.reserved + if is_optional { stats.peak } else { stats.in_use };
        // With no budget, nothing says that the host has room for a whole model.
        let most = stats
            .budget
            .map_or(if is_optional { 1024 * crate::base::MIB } else { u64::MAX }, |it| it / 8 * 7);
        (taken + bytes <= most).then(|| {
            stats.reserved += bytes;
            Reservation(self.host.clone(), bytes)
        })
    }

    /// Gives a home to bytes that left the device for reserved memory.
    pub fn hold_reserved(&self, bytes: Arc<dyn ByteSource>) -> Home {
        let mut stats = lock(&self.host);
        stats.reserved -= bytes.size();
        stats.count_in(bytes.size());
        Home {
            source: Arc::new(Held { bytes, account: self.host.clone(), was_reserved: true }),
            offset: 0,
        }
    }

    /// Whether the host would have room for so many more bytes, if less were reserved.
    pub fn is_crowded_out(&self, bytes: u64) -> bool {
        let TierStats { budget, in_use, reserved, .. } = *lock(&self.host);
        budget.is_some_and(|it| in_use + bytes <= it && in_use + reserved + bytes > it)
    }
}
