//! The limits and habits of a device, as plain data.

use super::{graph::Layout, program::MAX_MATVEC_ROWS};

/// What the compiler knows of a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub fusion: bool,
    pub has_f64: bool,
    pub max_bindings: usize,
    /// Those of a dispatch that joins many small ones.
    #[cfg(not(target_arch = "wasm32"))]
    pub max_joined_bindings: usize,
    pub max_buffer_bytes: u64,
    /// Larger values are split, whatever the budget.
    pub max_tile_bytes: u64,
    /// The most that an operand which cannot be split should take.
    pub max_whole_bytes: u64,
    /// How much arithmetic takes as long as moving a byte to the device.
    pub work_per_byte: u64,
    /// Whether what it pages out lies with another processor, which can compute on that.
    pub has_host: bool,
    /// The most steps of a sum that one launch may take. Longer sums are split.
    pub max_serial_steps: usize,
    /// The most loop iterations of one thread, in a kernel that counts them all.
    #[cfg(feature = "geometric")]
    pub max_thread_steps: usize,
    /// How many independent pieces of work keep the device busy.
    pub parallelism: usize,
    /// Whether a piece of work may be as long as a row. If not, sorts and scans go in short steps.
    pub has_strong_threads: bool,
    /// Whether it runs the kernels for hardware GPUs, whose workgroups share the work on one result.
    pub has_fast_workgroups: bool,
    /// Whether it multiplies f16 much faster than f32.
    pub has_matrix_units: bool,
    /// Whether it rounds activations to bytes beside quantised weights, where the precision allows that.
    pub multiplies_bytes: bool,
    /// How many rows of a large matrix it reads well side by side, as a processor's prefetcher limits.
    pub max_streams: usize,
}

impl Target {
    /// The same as the field, but a browser's build can see that it needs no code for them.
    pub fn uses_matrix_units(&self) -> bool {
        !cfg!(target_arch = "wasm32") && self.has_matrix_units
    }

    /// Whether a product is a *matvec*, whose cost is reading the right operand. On a hardware GPU that holds for a
    /// batch of tokens too, if the right operand lies as weights do.
    pub fn is_matvec(&self, left: &Layout, right: &Layout, is_gathered: bool) -> bool {
        const MAX_BATCH: usize = 32;
        let (rows, depth_stride) =
            (left.shape[left.shape.len() - 2], right.strides[right.shape.len() - 2]);
        let is_batch = rows <= MAX_BATCH
            && depth_stride == 1
            && (is_gathered || right.len() == right.shape.iter().rev().take(2).product::<usize>());
        rows <= MAX_MATVEC_ROWS || (self.has_fast_workgroups && is_batch)
    }
}
