//! Where the data of an evaluated tensor lives: on the device, on the host, or in a file.

#[cfg(not(target_arch = "wasm32"))]
mod arena;
mod cuts;
mod host;
#[cfg(feature = "models")]
mod joined;
mod pool;
mod source;
mod tiers;
mod value;

use std::ops::Range;

pub(crate) use cuts::Cuts;
pub use host::reserved;
pub(crate) use host::{HostBytes, HostMemory, no_room};
pub(crate) use pool::{Lease, Memory, Pool, allocation_size};
pub(crate) use source::check_sources;
pub use source::{ByteSource, Sink};
pub(crate) use tiers::Tiers;
pub use tiers::{Spill, TierStats};
pub(crate) use value::{Home, Shard, Value};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use {
    arena::{Arena, BLOCK_ALIGNMENT, Extent, Reach},
    tiers::Reservation,
    value::Kept,
};

/// A source is read in pieces of this size, so that one which is not mapped is never held twice.
pub(crate) const READ_BYTES: usize = 8 << 20;

/// Cuts a range of a source into the pieces in which it is read.
pub(crate) fn pieces(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = bytes.end;
    bytes.step_by(READ_BYTES).map(move |start| start..end.min(start + READ_BYTES as u64))
}
