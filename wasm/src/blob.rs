//! Blobs and files as sources of tensors.

use std::{borrow::Cow, ops::Range, sync::Arc};

use coracle::{BoxFuture, ByteSource, Error, Result, formats::Files};
use js_sys::Uint8Array;
use wasm_bindgen::JsValue;
use web_sys::Blob;

use crate::js::{Thrown, describe, settled};

/// A `Blob` or `File` that is read by range. It may be larger than wasm memory.
#[derive(Clone, Debug)]
pub struct BlobSource {
    name: String,
    blob: Blob,
}

impl BlobSource {
    /// The name is for error messages.
    pub fn new(name: impl Into<String>, blob: Blob) -> Self {
        Self { name: name.into(), blob }
    }

    async fn slice(&self, range: Range<u64>) -> Thrown<Uint8Array> {
        let part = self.blob.slice_with_f64_and_f64(range.start as f64, range.end as f64)?;
        Ok(Uint8Array::new(&settled::<JsValue>(part.array_buffer()).await?))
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
