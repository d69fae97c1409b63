//! Where the data of an evaluated tensor lives.

mod host;
mod pool;
mod source;

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, Mutex},
};

pub(crate) use host::{HostBytes, HostMemory, reserved};
pub(crate) use pool::{Lease, Memory, Pool, allocation_size};
pub use source::ByteSource;

use crate::{
    DType, ErrorKind, Result,
    size::{KIB, MIB},
    sync::lock,
};

/// A source is read in pieces of this size, so that one which is not mapped is never held twice.
pub(crate) const READ_BYTES: usize = 8 << 20;

/// A dense array of elements, held as a list of shards.
pub(crate) struct Value {
    pub dtype: DType,
    pub len: usize,
    /// A copy on the host or in a file. With one, the shards are clean: the device may drop them.
    pub home: Option<Home>,
    pub sharding: Sharding,
    pub shards: Vec<Arc<Shard>>,
}

pub(crate) struct Home {
    pub source: Arc<dyn ByteSource>,
    pub offset: u64,
}

/// How a value is cut: into runs of whole rows, all of one length but the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sharding {
    pub row_len: usize,
    pub shard_len: usize,
}

/// The unit of paging.
#[derive(Default)]
pub(crate) struct Shard {
    resident: Mutex<Option<Arc<Lease>>>,
}

impl Sharding {
    pub fn whole(len: usize) -> Self {
        Self { row_len: len, shard_len: len }
    }

    /// The size of shards under a budget: a sixteenth of a small one, and less of a larger one. A
    /// stream slot holds one shard, so smaller shards leave more room for resident ones.
    pub fn limit_within(budget: u64) -> u64 {
        (budget / 16).clamp(256 * KIB, 4 * MIB).max(budget / 64)
    }

    /// Cuts a tensor along its first dimension into shards of at most `limit` bytes.
    pub fn by_rows(shape: &[usize], dtype: DType, limit: u64) -> Self {
        let len = shape.iter().product();
        if dtype.bytes(len) <= limit {
            return Self::whole(len);
        }
        let capacity = (limit / dtype.bytes(1)) as usize;
        // A row that is larger than a shard gives way to the next dimension's.
        let row_len = (1..=shape.len())
            .map(|dim| shape[dim..].iter().product())
            .find(|&row_len| row_len <= capacity)
            .unwrap_or(1);
        let rows = capacity / row_len;
        // Whole kernel tiles where possible, and at least whole vectors.
        let multiple = [128, 4, 1].into_iter().find(|&multiple| rows >= multiple).unwrap_or(1);
        Self { row_len, shard_len: rows / multiple * multiple * row_len }
    }

    pub fn count(self, len: usize) -> usize {
        len.div_ceil(self.shard_len)
    }

    /// The elements of one shard.
    pub fn range(self, shard: usize, len: usize) -> Range<usize> {
        shard * self.shard_len..len.min((shard + 1) * self.shard_len)
    }
}

impl Value {
    pub fn at_home(home: Home, dtype: DType, len: usize, sharding: Sharding) -> Self {
        let shards = (0..sharding.count(len)).map(|_| Arc::default()).collect();
        Self { dtype, len, home: Some(home), sharding, shards }
    }

    pub fn computed(lease: Arc<Lease>, dtype: DType, len: usize) -> Self {
        let shards = vec![Arc::new(Shard { resident: Mutex::new(Some(lease)) })];
        Self { dtype, len, home: None, sharding: Sharding::whole(len), shards }
    }

    /// All of the data, if it is in the host's address space.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        let home = self.home.as_ref()?;
        let start = home.offset as usize;
        home.source.mapped()?.get(start..start + self.len * self.dtype.size())
    }

    /// The bytes that one shard covers, counted from the start of the value.
    pub fn shard_bytes(&self, shard: usize) -> Range<u64> {
        let range = self.sharding.range(shard, self.len);
        self.dtype.bytes(range.start)..self.dtype.bytes(range.end)
    }

    /// Reads bytes of a clean value.
    pub async fn read_home(&self, bytes: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let home = self.home.as_ref().expect("only clean values are read from home");
        home.source.read_exact(home.offset + bytes.start..home.offset + bytes.end).await
    }

    /// How many of its bytes are in the device's own memory.
    pub fn resident_bytes(&self) -> u64 {
        let resident = (0..self.shards.len()).filter(|&it| self.shards[it].resident().is_some());
        resident.map(|shard| self.shard_bytes(shard)).map(|it| it.end - it.start).sum()
    }

    /// The device memory of a value that was computed.
    pub fn lease(&self) -> Result<Arc<Lease>> {
        self.shards[0]
            .resident()
            .ok_or_else(|| ErrorKind::Device("a result was lost".into()).into())
    }
}

impl Shard {
    pub fn resident(&self) -> Option<Arc<Lease>> {
        lock(&self.resident).clone()
    }

    pub fn set_resident(&self, lease: Option<Arc<Lease>>) {
        *lock(&self.resident) = lease;
    }
}
