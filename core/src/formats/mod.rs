//! File formats. They read from a [`ByteSource`], so they work in a browser too.

mod checkpoint;
#[cfg(feature = "quantised")]
mod gguf;
#[cfg(feature = "arrays")]
mod idx;
mod limits;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "arrays")]
mod npy;
mod numbers;
mod safetensors;

use std::{collections::BTreeMap, sync::Arc};

pub use checkpoint::Checkpoint;
#[cfg(feature = "quantised")]
pub use gguf::{Gguf, GgufEntry};
pub use limits::{MAX_RANK, MAX_TENSORS, past_limit, stays_inside};
pub use safetensors::{SafeTensors, SafeTensorsEntry};
#[cfg(feature = "arrays")]
pub use {
    idx::read_idx,
    npy::{Npz, npy_header, read_npy, write_npy},
};

pub use crate::storage::Sink;
use crate::{BoxFuture, ByteSource, Device, Error, Result, Shareable, Tensor};

/// Files that belong together, such as a model's folder.
pub trait Files: Shareable {
    /// A path or address, for error messages.
    fn name(&self) -> &str;

    /// Opens a file by its relative name, or gives `None` if there is no such file.
    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>>;

    /// Opens a file whose name comes from another of the files. Where there are links, they must not
    /// lead away from that one.
    fn open_named_in<'a>(
        &'a self,
        file: &'a str,
        _other: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        self.open(file)
    }

    /// A model's weights under the names that transformers gives them, if they do not lie in
    /// safetensors files.
    fn weights(&self, _device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        None
    }
}

pub(crate) fn append(file: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    let size = (file.len() + bytes.len()) as u64;
    file.try_reserve(bytes.len()).map_err(|_| crate::storage::no_room(size))?;
    file.extend_from_slice(bytes);
    Ok(())
}

/// The text of a whole file, if it exists, and the file itself, whose name an error can give. It drops
/// the byte order mark with which editors on Windows start text.
pub async fn read_text(
    files: &dyn Files,
    file: &str,
) -> Result<Option<(String, Arc<dyn ByteSource>)>> {
    let Some(source) = files.open(file).await? else { return Ok(None) };
    if source.size() > limits::MAX_TEXT_BYTES {
        return Err(past_limit(source.name(), limits::MAX_TEXT_BYTES as usize, "bytes"));
    }
    let bytes = source.read_exact(0..source.size()).await?;
    let text =
        str::from_utf8(&bytes).map_err(|_| damaged(source.name(), "it is not UTF-8 text"))?;
    Ok(Some((text.trim_start_matches('\u{feff}').into(), source.clone())))
}

/// Parses a whole JSON file, if it exists.
pub async fn read_json<T: serde::de::DeserializeOwned>(
    files: &dyn Files,
    file: &str,
) -> Result<Option<T>> {
    let Some((text, source)) = read_text(files, file).await? else { return Ok(None) };
    serde_json::from_str(&text).map(Some).map_err(|error| damaged(source.name(), error))
}

/// The error for a file that breaks its format. It advises getting the file again.
pub fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::file(
        name,
        format!("the file is damaged ({cause}); delete it, and download or export it again"),
    )
}

/// Fails if a file that starts with these bytes is what Git LFS leaves in place of the weights.
pub fn refuse_lfs_pointer(name: &str, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        let message = "this is a Git LFS pointer and not the weights; run `git lfs pull`";
        return Err(Error::file(name, message));
    }
    Ok(())
}
