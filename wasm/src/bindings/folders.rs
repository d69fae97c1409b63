//! The files of a model, on a server or at hand, and the cache of downloads.

use coracle::formats::Files;
use js_sys::{Function, Promise};
use wasm_bindgen::prelude::*;
use web_sys::{AbortSignal, Blob};

use super::{
    handles::insert,
    results::{array, promise},
};
use crate::{BlobFolder, BlobSource, RemoteFolder, cache};

/// `headers` has each name and then its value.
fn remote(
    url: &str,
    headers: &[String],
    is_cached: bool,
    signal: Option<AbortSignal>,
) -> RemoteFolder {
    let folder = RemoteFolder::new(url);
    let folder = headers.chunks(2).fold(folder, |folder, pair| folder.header(&pair[0], &pair[1]));
    let folder = signal.into_iter().fold(folder, RemoteFolder::signal);
    if is_cached { folder } else { folder.without_cache() }
}

#[wasm_bindgen(js_name = remoteFolder)]
pub fn remote_folder(
    url: &str,
    headers: Vec<String>,
    is_cached: bool,
    signal: Option<AbortSignal>,
    on_progress: Function,
) -> u32 {
    let folder = remote(url, &headers, is_cached, signal).on_progress(move |it| {
        let total = it.total.map(|total| total as f64);
        let report = [it.file.into(), (it.done as f64).into(), total.into(), it.cache_error.into()];
        let _ = on_progress.call1(&JsValue::NULL, &array(&report));
    });
    insert::<Box<dyn Files>>(Box::new(folder))
}

#[cfg(feature = "model-bindings")]
#[wasm_bindgen(js_name = filesOnHub, unchecked_return_type = "Promise<string[]>")]
pub fn files_on_hub(
    url: &str,
    headers: Vec<String>,
    is_cached: bool,
    signal: Option<AbortSignal>,
) -> Promise {
    let folder = remote(url, &headers, is_cached, signal);
    promise(async move { folder.file_names().await })
}

#[wasm_bindgen(js_name = blobFolder)]
pub fn blob_folder(names: Vec<String>, blobs: Vec<Blob>) -> u32 {
    let files = names.into_iter().zip(blobs).map(|(name, blob)| BlobSource::new(name, blob));
    insert::<Box<dyn Files>>(Box::new(BlobFolder::new("the given files", files)))
}

#[wasm_bindgen(js_name = listCache, unchecked_return_type = "Promise<[string, number][]>")]
pub fn list_cache() -> Promise {
    promise(async {
        let pairs =
            cache::list().await?.into_iter().map(|it| (it.url, JsValue::from(it.bytes as f64)));
        Ok(pairs.collect::<Vec<_>>())
    })
}

#[wasm_bindgen(js_name = clearCache, unchecked_return_type = "Promise<void>")]
pub fn clear_cache(url: Option<String>) -> Promise {
    promise(async {
        match url {
            Some(url) => cache::remove(&url).await,
            None => cache::clear().await,
        }
    })
}
