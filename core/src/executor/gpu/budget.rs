//! Divides a memory budget between tensors and the executor's own buffers.

use crate::{
    ByteSize, Error, ErrorKind,
    size::{KIB, MIB},
    storage::Sharding,
};

/// Uploads rotate through this many staging buffers, so the host fills one while the GPU reads
/// the others.
pub(super) const STAGING_BUFFERS: usize = 3;
/// The kernel parameters of one submit.
pub(super) const PARAMS_BYTES: u64 = 64 * KIB;
/// What one kernel may read of them.
pub(super) const PARAMS_BINDING_BYTES: u64 = 4 * KIB;
pub(super) const FLAG_BYTES: u64 = 256;
/// wgpu keeps a buffer of 512 KiB of zeros, and a few tiny ones.
const WGPU_BYTES: u64 = 528 * KIB;

#[derive(Clone, Copy)]
pub(super) struct Budget(pub Option<u64>);

impl Budget {
    pub fn shard_bytes(self) -> u64 {
        Sharding::limit_within(self.0.unwrap_or(u64::MAX))
    }

    /// The room for data in each staging buffer, and in the one for reading back. Together they
    /// take a sixteenth of a small budget, and less and less of a larger one.
    pub fn staging_bytes(self) -> u64 {
        let budget = self.0.unwrap_or(u64::MAX);
        let share = (budget / 16).clamp(256 * KIB, 4 * MIB).max(budget / 128);
        (share / (STAGING_BUFFERS as u64 + 1)).min(8 * MIB) / KIB * KIB
    }

    /// Everything besides tensors.
    pub fn overhead(self) -> u64 {
        let staging = STAGING_BUFFERS as u64 * (self.staging_bytes() + PARAMS_BYTES);
        let uniforms = PARAMS_BYTES + PARAMS_BINDING_BYTES;
        WGPU_BYTES + staging + self.staging_bytes() + uniforms + FLAG_BYTES
    }

    pub fn for_tensors(self) -> u64 {
        self.0.map_or(u64::MAX, |budget| budget.saturating_sub(self.overhead()))
    }

    /// wgpu takes memory from the driver in blocks, and the default ones are up to 256 MiB.
    pub fn memory_hints(self) -> wgpu::MemoryHints {
        match self.0 {
            None => wgpu::MemoryHints::Performance,
            Some(budget) => {
                let block = (budget / 128).clamp(8 * MIB, 256 * MIB);
                wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: block..block }
            }
        }
    }

    /// The error for work whose tensors take `needed` bytes at the least.
    pub fn exceeded(self, needed: u64) -> Error {
        ErrorKind::Budget {
            budget: ByteSize(self.0.unwrap_or(u64::MAX)),
            sufficient: ByteSize(needed + self.overhead()).with_room_to_page(),
        }
        .into()
    }
}
