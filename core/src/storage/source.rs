//! Bytes that are read by range.

use std::{borrow::Cow, ops::Range};

use crate::{BoxFuture, Error, Result, Shareable};

/// Immutable bytes that can be read by range: a mapped file, a Blob, a remote object.
///
/// Tensors that were loaded from a source keep reading from it. One that others can change must
/// say so in [`check_unchanged`](Self::check_unchanged).
pub trait ByteSource: Shareable {
    /// A path or address, for error messages.
    fn name(&self) -> &str;

    /// The length in bytes.
    fn size(&self) -> u64;

    /// Reads a range that lies within [`size`](Self::size).
    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>>;

    /// Says that a range will soon be read, so that a slow source can start on it. It must not wait.
    fn will_read(&self, _range: Range<u64>) {}

    /// All the bytes, if they are in memory. The CPU device then computes on them in place.
    fn mapped(&self) -> Option<&[u8]> {
        None
    }

    /// Fails if the bytes may no longer be the ones that it had at first. It is called after bytes
    /// that it lent were used, and a failure discards what was made from them.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }
}

/// Checks the sources of a run. Neighbours mostly share a file, which is then asked once.
pub(crate) fn check_sources<'a>(sources: impl Iterator<Item = &'a dyn ByteSource>) -> Result<()> {
    let mut last = std::ptr::null::<()>();
    for source in sources {
        let address = std::ptr::from_ref(source).cast();
        if std::mem::replace(&mut last, address) != address {
            source.check_unchanged()?;
        }
    }
    Ok(())
}

impl dyn ByteSource + '_ {
    /// Reads a range, and trusts neither the caller's range nor the source's answer.
    pub async fn read_exact(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        if range.start <= range.end && range.end <= self.size() {
            let bytes = self.read(range.clone()).await?;
            if bytes.len() as u64 == range.end - range.start {
                return Ok(bytes);
            }
        }
        Err(Error::file(self.name(), format!("bytes {range:?} are missing; the file is truncated")))
    }
}

impl ByteSource for Vec<u8> {
    fn name(&self) -> &str {
        "bytes in memory"
    }

    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        borrow_range(self, range)
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(self)
    }
}

pub(super) fn borrow_range(
    bytes: &[u8],
    range: Range<u64>,
) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
    let bytes = bytes.get(range.start as usize..range.end as usize).unwrap_or_default();
    Box::pin(std::future::ready(Ok(Cow::Borrowed(bytes))))
}

/// Takes the bytes of a file, piece by piece.
pub type Sink<'a> = dyn FnMut(&[u8]) -> Result<()> + Send + 'a;
