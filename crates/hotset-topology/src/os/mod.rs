//! What differs between operating systems. Where one lacks a facility, the call does nothing.

#![allow(unsafe_code)]

use std::{fs::File, io};

use memmap2::{MmapMut, MmapOptions};

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod system;

pub(crate) use system::cache_of;
pub use system::{
    DramCounter, allowed_cpus, confine_to, current_cpu, move_to, open_uncached, resident_bytes,
    spare_memory,
};

/// Confines the calling thread to `cpu`, and says whether that worked.
pub fn pin_to(cpu: usize) -> bool {
    confine_to(&[cpu])
}

/// Bytes in the pages that [`Region::dense`] asks for.
pub const HUGE_PAGE: usize = 2 << 20;

/// What an uncached read's offset, length and buffer are multiples of.
pub const SECTOR: usize = 4096;

/// Reads from `offset`, whatever other threads do with `file`. Returns the bytes read.
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}

/// Zeroed memory that costs nothing until it is touched, and then lies near the toucher.
#[derive(Debug)]
pub struct Region {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Region {
    /// Reserves `len` bytes in small pages, for memory of which little may be touched.
    pub fn sparse(len: usize) -> io::Result<Self> {
        Self::reserve(len, false)
    }

    /// Reserves `len` bytes that are aligned to a huge page and ask for those, unless they are few.
    pub fn dense(len: usize) -> io::Result<Self> {
        Self::reserve(len, len >= HUGE_PAGE / 16)
    }

    fn reserve(len: usize, huge: bool) -> io::Result<Self> {
        let reserved = if huge { len.saturating_add(2 * HUGE_PAGE) } else { len.max(1) };
        let map = MmapOptions::new().len(reserved).no_reserve_swap().map_anon()?;
        let start = if huge { map.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        if huge {
            system::advise_huge_pages(&map);
        }
        Ok(Self { map, start, len })
    }

    /// Gives back the memory from `offset` on, whose contents are then unspecified.
    ///
    /// # Safety
    /// Nothing may be using those bytes.
    pub unsafe fn discard_from(&self, offset: usize) {
        let first = self.start + offset.next_multiple_of(HUGE_PAGE);
        #[cfg(unix)]
        if first < self.map.len() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the caller's promise.
            let _ =
                unsafe { self.map.unchecked_advise_range(advice, first, self.map.len() - first) };
        }
        #[cfg(not(unix))]
        let _ = first;
    }
}

impl std::ops::Deref for Region {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[self.start..][..self.len]
    }
}

impl std::ops::DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.len]
    }
}
