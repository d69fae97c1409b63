//! A buffer as the threads of a dispatch see it.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::storage::HostMemory;

/// Bounds-checked access to a buffer that several threads use at once.
///
/// Reading is safe because of how programs are built: within a dispatch, an element that one task
/// writes is touched by no other, and that task has done reading it by then.
#[derive(Clone, Copy)]
pub(super) struct Region<'a> {
    bytes: *mut [u8],
    is_writable: bool,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: see the type's description. Writers are `unsafe`, and take on keeping to it.
unsafe impl Send for Region<'_> {}
// SAFETY: as above.
unsafe impl Sync for Region<'_> {}

impl<'a> Region<'a> {
    pub fn writable(memory: &'a HostMemory) -> Self {
        Self { bytes: memory.as_ptr(), is_writable: true, memory: PhantomData }
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub fn fresh(extent: &'a crate::storage::Extent) -> Self {
        Self { bytes: extent.as_ptr(), is_writable: true, memory: PhantomData }
    }

    pub fn read_only(bytes: &'a [u8]) -> Self {
        Self {
            bytes: std::ptr::from_ref(bytes).cast_mut(),
            is_writable: false,
            memory: PhantomData,
        }
    }

    #[inline(always)]
    fn locate<T>(self, start: usize, len: usize) -> *mut T {
        let (first, capacity) = (self.bytes.cast::<T>(), self.bytes.len() / size_of::<T>());
        assert!(first.is_aligned() && start <= capacity && len <= capacity - start);
        first.wrapping_add(start)
    }

    /// That of a byte, which need not lie in it.
    #[inline(always)]
    pub fn address_of(self, byte: usize) -> *const u8 {
        self.bytes.cast::<u8>().wrapping_add(byte)
    }

    #[inline(always)]
    pub fn slice<T: Pod>(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: `locate` checks bounds and alignment, and no other task writes these elements.
        unsafe { std::slice::from_raw_parts(self.locate(start, len), len) }
    }

    /// # Safety
    ///
    /// Nothing else may read or write these elements while the slice is in use.
    #[inline(always)]
    pub unsafe fn slice_mut<T: Pod>(self, start: usize, len: usize) -> &'a mut [T] {
        assert!(self.is_writable);
        // SAFETY: `locate` checks bounds and alignment, and the caller has the only access.
        unsafe { std::slice::from_raw_parts_mut(self.locate(start, len), len) }
    }
}
