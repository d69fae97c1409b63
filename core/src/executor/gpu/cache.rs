//! What a GPU keeps from one run of a program to the next.

use std::{hash::Hasher, sync::Arc};

use fnv::FnvHasher;

use crate::KernelCache;

/// A blob is this, which has the format's version, then a checksum, and then its contents.
const MAGIC: &[u8] = b"coracle kernels 1\n";

/// FNV-1a, which unlike the usual hashers is the same in every build.
fn checksum(bytes: &[u8]) -> u64 {
    let mut hasher = FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}

/// The blobs of one adapter and driver.
#[derive(Clone)]
pub(super) struct Shelf {
    cache: Arc<dyn KernelCache>,
    stem: String,
}

impl Shelf {
    pub fn new(cache: Arc<dyn KernelCache>, adapter: &wgpu::AdapterInfo) -> Self {
        let wgpu::AdapterInfo { name, vendor, device, driver, driver_info, .. } = adapter;
        let (backend, version) = (adapter.backend.to_str(), env!("CARGO_PKG_VERSION"));
        let identity =
            format!("{version} {backend} {vendor} {device} {name} {driver} {driver_info}");
        Self { cache, stem: format!("{backend}-{:016x}", checksum(identity.as_bytes())) }
    }

    pub fn load(&self, kind: &str) -> Option<Vec<u8>> {
        let blob = self.cache.load(&format!("{}.{kind}", self.stem))?;
        let (sum, contents) = blob.strip_prefix(MAGIC)?.split_first_chunk()?;
        (u64::from_le_bytes(*sum) == checksum(contents)).then(|| contents.into())
    }

    pub fn store(&self, kind: &str, contents: &[u8]) {
        let blob = [MAGIC, &checksum(contents).to_le_bytes(), contents].concat();
        self.cache.store(&format!("{}.{kind}", self.stem), &blob);
    }
}
