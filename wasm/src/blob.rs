//! Blobs and files as sources of tensors.

use std::{borrow::Cow, cell::RefCell, ops::Range, sync::Arc};

use coracle::{BoxFuture, ByteSource, Error, Result, formats::Files};
use js_sys::{Array, Promise, Uint8Array};
use wasm_bindgen::JsValue;
use web_sys::Blob;

use crate::js::{Thrown, describe, settled};

/// A run that is cancelled leaves reads that nobody asks for.
const MAX_STARTED_BYTES: u64 = 32 << 20;

/// A `Blob` or `File` that is read by range. It may be larger than wasm memory.
#[derive(Clone, Debug)]
pub struct BlobSource {
    name: String,
    blob: Blob,
    /// The reads that were announced and not yet asked for, oldest first.
    started: RefCell<Vec<(Range<u64>, Promise)>>,
}

impl BlobSource {
    /// The name is for error messages.
    pub fn new(name: impl Into<String>, blob: Blob) -> Self {
        Self { name: name.into(), blob, started: RefCell::default() }
    }

    /// The read of a range, which may have been started before.
    fn reading(&self, range: &Range<u64>) -> Thrown<Promise> {
        let mut started = self.started.borrow_mut();
        if let Some(at) = started.iter().position(|it| it.0 == *range) {
            return Ok(started.remove(at).1);
        }
        Ok(self.blob.slice_with_f64_and_f64(range.start as f64, range.end as f64)?.array_buffer())
    }

    async fn slice(&self, range: Range<u64>) -> Thrown<Uint8Array> {
        Ok(Uint8Array::new(&settled::<JsValue>(self.reading(&range)?).await?))
    }
}

impl ByteSource for BlobSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.blob.size() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        Box::pin(async move {
            let bytes = self.slice(range).await.map_err(|thrown| {
                let advice = "if it was changed or removed meanwhile, load it again";
                Error::file(&self.name, format!("cannot read it ({}); {advice}", describe(&thrown)))
            })?;
            Ok(bytes.to_vec().into())
        })
    }

    fn will_read(&self, range: Range<u64>) {
        let Ok(reading) = self.reading(&range) else { return };
        // If it fails and nobody asks for it, that is no error of the page's.
        let _ = Promise::all_settled(&Array::of1(&reading));
        let mut started = self.started.borrow_mut();
        started.push((range, reading));
        while started.iter().map(|it| it.0.end - it.0.start).sum::<u64>() > MAX_STARTED_BYTES {
            drop(started.remove(0));
        }
    }
}

/// Files that belong together, such as those of a folder that a visitor picked.
#[derive(Clone, Debug)]
pub struct BlobFolder {
    name: String,
    files: Vec<BlobSource>,
}

impl BlobFolder {
    /// Each file's name is its path within the folder.
    pub fn new(name: impl Into<String>, files: impl IntoIterator<Item = BlobSource>) -> Self {
        Self { name: name.into(), files: files.into_iter().collect() }
    }
}

impl Files for BlobFolder {
    fn name(&self) -> &str {
        &self.name
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        let found = self.files.iter().find(|it| it.name == file);
        Box::pin(std::future::ready(Ok(found.map(|it| Arc::new(it.clone()) as _))))
    }
}
