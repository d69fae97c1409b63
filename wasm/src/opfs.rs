//! Folders in the origin private file system.

use js_sys::IteratorNext;
use wasm_bindgen::{JsCast, JsValue};
use web_sys::{
    Blob, FileSystemDirectoryHandle, FileSystemFileHandle, FileSystemGetDirectoryOptions,
    FileSystemGetFileOptions, FileSystemRemoveOptions, FileSystemWritableFileStream,
    StorageManager,
};

use crate::js::{Thrown, feature, property, settled};

pub(crate) struct Directory(FileSystemDirectoryHandle);

/// Turns the error for a missing entry into `None`.
fn if_found<T>(outcome: Thrown<T>) -> Thrown<Option<T>> {
    match outcome {
        Err(thrown) if property(&thrown, "name") == "NotFoundError" => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// When Chromium ends a write for lack of room, it may report that it stopped reading the data.
fn blaming_quota(thrown: JsValue) -> JsValue {
    match property(&thrown, "name") == "NotReadableError" {
        true => {
            "the browser broke off the write, as it does when the site's quota is used up".into()
        }
        false => thrown,
    }
}

impl Directory {
    /// It fails where there is none that can be written, as in Node and some private windows.
    pub async fn root() -> Thrown<Self> {
        let storage = feature("FileSystemFileHandle.prototype.createWritable")
            .and(feature("navigator.storage.getDirectory"))
            .and(feature("navigator.storage"))
            .ok_or("there is no origin private file system here")?;
        Ok(Self(settled(storage.unchecked_into::<StorageManager>().get_directory()).await?))
    }

    /// It is made if it is not there.
    pub async fn folder(&self, name: &str) -> Thrown<Self> {
        let options = FileSystemGetDirectoryOptions::new();
        options.set_create(true);
        Ok(Self(settled(self.0.get_directory_handle_with_options(name, &options)).await?))
    }

    pub async fn names(&self) -> Thrown<Vec<String>> {
        let (keys, mut names) = (self.0.keys(), Vec::new());
        while let Some(name) = settled::<IteratorNext>(keys.next()?).await?.value().as_string() {
            names.push(name);
        }
        Ok(names)
    }

    /// A file as it is now. Its data stays on disk.
    pub async fn read(&self, name: &str) -> Thrown<Option<Blob>> {
        let open = async {
            let handle: FileSystemFileHandle = settled(self.0.get_file_handle(name)).await?;
            settled(handle.get_file()).await
        };
        if_found(open.await)
    }

    /// The file gets all of the data or none, since a stream takes effect only as it closes.
    pub async fn write(&self, name: &str, data: &Blob) -> Thrown<Blob> {
        let options = FileSystemGetFileOptions::new();
        options.set_create(true);
        let handle: FileSystemFileHandle =
            settled(self.0.get_file_handle_with_options(name, &options)).await?;
        let stream: FileSystemWritableFileStream = settled(handle.create_writable()).await?;
        settled::<JsValue>(stream.write_with_blob(data)?).await.map_err(blaming_quota)?;
        settled::<JsValue>(stream.close()).await?;
        settled(handle.get_file()).await
    }

    /// Removes a file or a folder, if it is there.
    pub async fn remove(&self, name: &str) -> Thrown<()> {
        let options = FileSystemRemoveOptions::new();
        options.set_recursive(true);
        let removal = settled::<JsValue>(self.0.remove_entry_with_options(name, &options));
        if_found(removal.await).map(drop)
    }
}
