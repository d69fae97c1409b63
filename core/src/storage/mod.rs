//! Where the data of an evaluated tensor lives: on the device, on the host, or in a file.

mod cuts;
mod host;
mod pool;
mod source;
mod tiers;
mod value;

pub(crate) use cuts::Cuts;
pub(crate) use host::{HostBytes, HostMemory, no_room, reserved};
pub(crate) use pool::{Lease, Memory, Pool, allocation_size};
pub(crate) use source::check_sources;
pub use source::{ByteSource, Sink};
pub(crate) use tiers::Tiers;
pub use tiers::{Spill, TierStats};
pub(crate) use value::{Home, Shard, Value};

/// A source is read in pieces of this size, so that one which is not mapped is never held twice.
pub(crate) const READ_BYTES: usize = 8 << 20;
