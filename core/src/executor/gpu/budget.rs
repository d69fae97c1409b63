//! What the executor's own buffers take of a memory budget.

use crate::base::{KIB, MIB};

/// Uploads rotate through this many staging buffers, so the host fills one while the GPU reads
/// the others.
pub(super) const STAGING_BUFFERS: usize = 3;
/// The GPU fills one of these while the host empties the other.
pub(super) const READBACK_BUFFERS: usize = 2;
/// So many small reads can be on their way at once, each of up to so many bytes.
pub(super) const MAILBOXES: usize = 8;
pub(super) const MAILBOX_BYTES: u64 = KIB;
/// The kernel parameters of one submit.
pub(super) const PARAMS_BYTES: u64 = 64 * KIB;
/// What one kernel may read of them.
pub(super) const PARAMS_BINDING_BYTES: u64 = 4 * KIB;
pub(super) const FLAG_BYTES: u64 = 256;
/// wgpu keeps a buffer of 512 KiB of zeros, and a few tiny ones.
const WGPU_BYTES: u64 = 528 * KIB;
const RING_BUFFERS: u64 = (STAGING_BUFFERS + READBACK_BUFFERS) as u64;

#[derive(Clone, Copy)]
pub(super) struct Budget(pub u64);

impl Budget {
    /// The room for data in each buffer for staging or for reading back. Together they take a
    /// sixteenth of a small budget, and less and less of a larger one.
    pub fn staging_bytes(self) -> u64 {
        let share = (self.0 / 16).clamp(256 * KIB, 4 * MIB).max(self.0 / 64);
        (share / RING_BUFFERS).min(8 * MIB) / KIB * KIB
    }

    /// Everything besides tensors.
    pub fn overhead(self) -> u64 {
        let params = (STAGING_BUFFERS as u64 + 1) * PARAMS_BYTES + PARAMS_BINDING_BYTES;
        let small = MAILBOXES as u64 * MAILBOX_BYTES + FLAG_BYTES;
        WGPU_BYTES + RING_BUFFERS * self.staging_bytes() + params + small
    }

    /// wgpu takes memory from the driver in blocks, and the default ones are up to 256 MiB.
    pub fn memory_hints(self) -> wgpu::MemoryHints {
        let block = (self.0 / 128).clamp(8 * MIB, 256 * MIB);
        wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: block..block }
    }
}
