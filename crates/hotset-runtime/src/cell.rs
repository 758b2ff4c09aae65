//! Memory that several workers write, each its own part.
#![allow(unsafe_code)]

use std::{ops::Range, slice};

use hotset_topology::os::Region;

#[derive(Debug)]
pub(crate) struct SharedRegion {
    start: *mut u8,
    len: usize,
    owner: Region,
}

// SAFETY: the pointer is into a mapping that this value owns, and that no thread is tied to.
unsafe impl Send for SharedRegion {}
// SAFETY: access through a shared reference is unsafe, and its callers rule out races.
unsafe impl Sync for SharedRegion {}

impl SharedRegion {
    pub fn new(mut region: Region) -> Self {
        Self { start: region.as_mut_ptr(), len: region.len(), owner: region }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    /// Nothing may write to `range` while the slice lives.
    #[inline]
    pub unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: within the mapping, and the caller's promise.
        unsafe { slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing else may read or write `range` while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn write(&self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: within the mapping, and the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Gives back the memory from `offset` on.
    ///
    /// # Safety
    /// Nothing may be using those bytes.
    pub unsafe fn discard_from(&self, offset: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.owner.discard_from(offset) }
    }

    /// Copies `range` from another region.
    ///
    /// # Safety
    /// Nothing may write to that range of `source` meanwhile.
    pub unsafe fn copy_from(&mut self, source: &Self, range: Range<usize>) {
        // SAFETY: `self` is borrowed exclusively, and the caller's promise covers `source`.
        unsafe { self.write(range.clone()).copy_from_slice(source.read(range)) }
    }
}
