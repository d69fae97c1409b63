//! Files that JS finds: those on the disk, under Node.

use std::sync::Arc;

use coracle::{BoxFuture, ByteSource, Error, Result, formats::Files};
use js_sys::Function;
use wasm_bindgen::prelude::*;
use web_sys::Blob;

use super::handles::insert;
use crate::{
    BlobSource,
    js::{describe, settled},
};

struct FoundByJs {
    name: String,
    open: Function,
}

impl Files for FoundByJs {
    fn name(&self) -> &str {
        &self.name
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(async move {
            let name = format!("{}/{file}", self.name);
            let opening = self.open.call1(&JsValue::NULL, &file.into()).unwrap_throw();
            let blob: Blob =
                settled(opening).await.map_err(|thrown| Error::file(&name, describe(&thrown)))?;
            Ok(blob.is_truthy().then(|| Arc::new(BlobSource::new(name, blob)) as _))
        })
    }
}

/// `open` is an async function from a file's name to what acts as a `Blob`, or to `undefined`.
#[wasm_bindgen(js_name = folderInJs)]
pub fn folder_in_js(name: String, open: Function) -> u32 {
    insert::<Box<dyn Files>>(Box::new(FoundByJs { name, open }))
}
