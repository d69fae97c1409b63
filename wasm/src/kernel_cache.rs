//! Keeps tuned kernels from one visit to the next.

use coracle::KernelCache;
use js_sys::Reflect;

use crate::js::{feature, property};

/// A [`KernelCache`] in `localStorage`. A worker has none, and so tunes afresh at each visit.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalKernelCache;

impl KernelCache for LocalKernelCache {
    fn load(&self, name: &str) -> Option<Vec<u8>> {
        let text = property(&feature("localStorage")?, &format!("coracle.{name}")).as_string()?;
        text.chars().map(|it| u8::try_from(it).ok()).collect()
    }

    fn store(&self, name: &str, bytes: &[u8]) {
        let text: String = bytes.iter().copied().map(char::from).collect();
        if let Some(storage) = feature("localStorage") {
            // It fails if the storage is full.
            let _ = Reflect::set(&storage, &format!("coracle.{name}").into(), &text.into());
        }
    }
}
