//! Values, and the shards in which they are paged.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use super::{ByteSource, Cuts, Lease, pieces};
use crate::{DType, Error, ErrorKind, Result, base::lock};

/// A dense array of elements, held as a list of shards.
pub(crate) struct Value {
    pub dtype: DType,
    pub len: usize,
    /// Where all of it lies, if it came from the host or a file and was not computed.
    pub source: Option<Home>,
    pub cuts: Cuts,
    pub shards: Vec<Arc<Shard>>,
}

/// A copy on the host or in a file.
#[derive(Clone)]
pub(crate) struct Home {
    pub source: Arc<dyn ByteSource>,
    pub offset: u64,
}

/// The unit of paging.
pub(crate) struct Shard {
    pub bytes: u64,
    copies: Mutex<Copies>,
}

/// With a home a shard is clean, and the device may drop it. With neither copy it is lost.
#[derive(Default)]
pub(crate) struct Copies {
    pub resident: Option<Arc<Lease>>,
    pub home: Option<Home>,
    /// What keeps a streamed shard within a GPU's reach.
    #[cfg(not(target_arch = "wasm32"))]
    pub kept: Option<Kept>,
    /// The number of the first run that streamed it, or 0.
    #[cfg(not(target_arch = "wasm32"))]
    pub first_streamed: u64,
    pub is_pinned: bool,
    /// It stays pinned once the loans have ended.
    pub user_pins: bool,
    /// How many holders its buffer has outside. While there are any, it is pinned and never written to.
    pub loans: usize,
    /// The number of the last run that used it.
    pub last_run: u64,
    /// Only a shard that data chooses among many has one.
    pub demand: Option<Demand>,
    pub was_evicted: bool,
    /// The device has it on its list of what it could evict.
    pub is_listed: bool,
}

/// How often a shard is chosen, in runs of its device.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "models"), expect(dead_code, reason = "only experts are chosen"))]
pub(crate) struct Demand {
    pub last: u64,
    /// A running mean of the time between two choices. It is `u32::MAX` before the second.
    pub interval: u32,
}

impl Copies {
    /// The lowest leaves the device first. What is chosen seldom counts as older than it is, so that
    /// it makes way for what is chosen often, and that for what every step uses.
    pub fn rank(&self) -> u128 {
        let seldom = self.demand.map_or(0, |it| 2 * u64::from(it.interval));
        u128::from(self.last_run) + u128::from(!seldom)
    }

    #[cfg(feature = "models")]
    pub fn note_choice(&mut self, now: u64) {
        let interval = self.demand.map_or(u32::MAX, |Demand { last, interval }| {
            // Another thread may have noted a later time.
            let gap = now.saturating_sub(last).min(u64::from(u32::MAX / 8)) as u32;
            if interval == u32::MAX { gap } else { (3 * interval + gap).div_ceil(4) }
        });
        self.demand = Some(Demand { last: now, interval });
    }
}

#[cfg(not(target_arch = "wasm32"))]
pub(crate) enum Kept {
    /// The GPU copies from the home itself.
    AtHome {
        _held: (super::Reach, super::Reservation),
    },
    Copy(Home),
}

impl Home {
    pub fn skip(&self, bytes: u64) -> Self {
        Self { source: self.source.clone(), offset: self.offset + bytes }
    }

    /// The bytes from here on, if they are in the host's address space.
    pub fn mapped(&self) -> Option<&[u8]> {
        self.source.mapped()?.get(self.offset as usize..)
    }

    pub async fn read(&self, bytes: Range<u64>) -> Result<Cow<'_, [u8]>> {
        self.source.read_exact(self.offset + bytes.start..self.offset + bytes.end).await
    }

    pub fn will_read(&self, bytes: Range<u64>) {
        pieces(self.offset + bytes.start..self.offset + bytes.end)
            .for_each(|it| self.source.will_read(it));
    }

    pub async fn append_to(&self, data: &mut Vec<u8>, bytes: u64) -> Result<()> {
        for piece in pieces(0..bytes) {
            data.extend_from_slice(&self.read(piece).await?);
        }
        self.source.check_unchanged()
    }
}

impl Shard {
    pub fn new(bytes: u64, home: Option<Home>) -> Arc<Self> {
        Arc::new(Self { bytes, copies: Mutex::new(Copies { home, ..Copies::default() }) })
    }

    pub fn copies(&self) -> MutexGuard<'_, Copies> {
        lock(&self.copies)
    }

    pub fn resident(&self) -> Option<Arc<Lease>> {
        self.copies().resident.clone()
    }

    pub fn home(&self) -> Option<Home> {
        self.copies().home.clone()
    }

    /// For one that is about to be overwritten.
    pub fn forget_home(&self) {
        let mut copies = self.copies();
        copies.home = None;
        #[cfg(not(target_arch = "wasm32"))]
        drop(copies.kept.take());
    }

    pub fn is_lost(&self) -> bool {
        matches!(*self.copies(), Copies { resident: None, home: None, .. })
    }

    /// A loan keeps it pinned either way.
    pub fn set_user_pin(&self, user_pins: bool) {
        let mut copies = self.copies();
        let is_held = copies.is_pinned && copies.loans > 0;
        (copies.user_pins, copies.is_pinned) = (user_pins, user_pins || is_held);
    }

    /// The error for a shard that has no copy left.
    pub fn lost() -> Error {
        ErrorKind::Lost("its only copy was on a device that was lost".into()).into()
    }
}

impl Value {
    pub fn from_source(home: Home, dtype: DType, len: usize) -> Self {
        let shards = vec![Shard::new(dtype.bytes(len), Some(home.clone()))];
        Self { dtype, len, source: Some(home), cuts: Cuts::at(&[len]), shards }
    }

    /// The same data with more cuts. A shard that is cut must have a home.
    pub fn recut(&self, cuts: Cuts) -> Result<Self> {
        let mut shards = Vec::new();
        for range in (0..cuts.count()).map(|shard| cuts.range(shard)) {
            let old = self.cuts.shard_of(range.start);
            let (whole, shard) = (self.cuts.range(old), &self.shards[old]);
            shards.push(if whole == range {
                shard.clone()
            } else {
                let home = shard.home().ok_or_else(Shard::lost)?;
                let home = home.skip(self.dtype.bytes(range.start - whole.start));
                Shard::new(self.dtype.bytes(range.len()), Some(home))
            });
        }
        Ok(Self { source: self.source.clone(), cuts, shards, ..*self })
    }

    /// All of the data, if it came from the host's address space.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        self.source.as_ref()?.mapped()?.get(..self.dtype.bytes(self.len) as usize)
    }

    /// How many of its bytes are in the device's own memory.
    pub fn resident_bytes(&self) -> u64 {
        self.shards.iter().filter(|it| it.copies().resident.is_some()).map(|it| it.bytes).sum()
    }

    pub fn is_lent(&self) -> bool {
        self.shards[0].copies().loans > 0
    }

    pub fn is_pinned(&self) -> bool {
        self.shards[0].copies().is_pinned
    }
}
