//! Where a GPU keeps what it learnt, between runs.

use crate::Shareable;

/// Keeps small blobs between runs. Losing or damaging one costs only time.
pub trait KernelCache: Shareable {
    /// What was last stored under this name.
    fn load(&self, name: &str) -> Option<Vec<u8>>;

    /// A name has only letters, digits, dots and dashes.
    fn store(&self, name: &str, bytes: &[u8]);
}

impl std::fmt::Debug for dyn KernelCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("KernelCache")
    }
}
