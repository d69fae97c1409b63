//! Memory on the host.

use std::{
    alloc::{self, Layout},
    borrow::Cow,
    ops::Range,
    ptr::NonNull,
};

use super::{ByteSource, source::borrow_range};
use crate::{BoxFuture, ByteSize, Element, Error, ErrorKind, Result};

pub(crate) fn no_room(bytes: u64) -> Error {
    ErrorKind::OutOfMemory(format!("cannot allocate {} of memory", ByteSize(bytes))).into()
}

/// An empty list with room for so many bytes. Running out of them is common in a browser.
#[doc(hidden)]
pub fn reserved(bytes: u64) -> Result<Vec<u8>> {
    let mut list = Vec::new();
    let size = usize::try_from(bytes).map_err(|_| no_room(bytes))?;
    list.try_reserve_exact(size).map_err(|_| no_room(bytes))?;
    Ok(list)
}

/// The elements that a user made a tensor from.
pub(crate) struct HostBytes<T>(pub Vec<T>);

impl<T: Element> ByteSource for HostBytes<T> {
    fn name(&self) -> &str {
        "a tensor in memory"
    }

    fn size(&self) -> u64 {
        T::DTYPE.bytes(self.0.len())
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        borrow_range(bytemuck::cast_slice(&self.0), range)
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(bytemuck::cast_slice(&self.0))
    }
}

/// A buffer in the host's memory. It hands out a raw pointer, since threads write to it together.
pub(crate) struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its allocation, and offers no safe access to the contents.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    const CACHE_LINE: usize = 64;

    pub fn zeroed(bytes: u64) -> Result<Self> {
        Self::aligned(bytes, Self::CACHE_LINE)
    }

    pub fn aligned(bytes: u64, alignment: usize) -> Result<Self> {
        let failure = || no_room(bytes);
        let size = usize::try_from(bytes.max(1)).map_err(|_| failure())?;
        let layout = Layout::from_size_align(size, alignment).map_err(|_| failure())?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(failure)?;
        Ok(Self { start, layout })
    }

    pub fn as_ptr(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.layout.size())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `aligned` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}
