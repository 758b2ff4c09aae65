//! Moving lines into and out of the caches.
#![allow(unsafe_code)]

#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
use std::arch::asm;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T0, _mm_clflush, _mm_mfence, _mm_prefetch};

use crate::{Kernels, simd::Simd};

/// Bytes in a cache line.
pub const CACHE_LINE: usize = 64;

/// Asks for the line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(address.cast())
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
    #[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
    let _ = address;
}

/// Starts bringing `bytes` into this core's cache.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    let before = bytes.as_ptr().addr() % CACHE_LINE;
    let first = bytes.as_ptr().wrapping_sub(before);
    for line in 0..(before + bytes.len()).div_ceil(CACHE_LINE) {
        prefetch_line(first.wrapping_add(line * CACHE_LINE));
    }
}

/// Evicts `bytes` from every cache. Returns false on a machine where that is not implemented.
pub fn flush(bytes: &[u8]) -> bool {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has these instructions, and each address is within `bytes`.
    unsafe {
        bytes.chunks(CACHE_LINE).for_each(|line| _mm_clflush(line.as_ptr()));
        _mm_mfence();
    };
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    // SAFETY: Linux lets a program evict what it can read, and each address is within `bytes`.
    unsafe {
        for line in bytes.chunks(CACHE_LINE) {
            asm!("dc civac, {}", in(reg) line.as_ptr(), options(nostack, preserves_flags));
        }
        asm!("dsb sy", options(nostack, preserves_flags));
    };
    let _ = bytes;
    cfg!(any(target_arch = "x86_64", all(target_arch = "aarch64", target_os = "linux")))
}

impl Kernels {
    /// Starts taking `bytes` from other cores' caches, so that writing them later need not wait.
    #[inline]
    pub fn prefetch_to_write(self, bytes: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        for line in bytes.chunks(CACHE_LINE).filter(|_| self.isa() != crate::Isa::Portable) {
            // SAFETY: a hint that never faults, which every CPU with AVX2 accepts.
            unsafe {
                asm!("prefetchw [{}]", in(reg) line.as_ptr(), options(nostack, preserves_flags, readonly))
            };
        }
        #[cfg(target_arch = "aarch64")]
        for line in bytes.chunks(CACHE_LINE) {
            // SAFETY: a hint that never faults.
            unsafe {
                asm!("prfm pstl1keep, [{}]", in(reg) line.as_ptr(), options(nostack, preserves_flags, readonly))
            };
        }
        #[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
        let _ = bytes;
    }

    /// Reads `bytes` as fast as this core can, to measure bandwidth. Returns a digest of them.
    pub fn read_through(self, bytes: &[u8]) -> i32 {
        dispatch!(self, |s| {
            let mut digests = [s.splat_int(0); 4];
            for lines in bytes.as_chunks::<CACHE_LINE>().0.as_chunks::<4>().0 {
                for (digest, line) in digests.iter_mut().zip(lines) {
                    prefetch_line(line.as_ptr().wrapping_add(crate::Tiles::RAM_LOOKAHEAD));
                    *digest = s.or(*digest, s.load_int(line));
                }
            }
            s.largest_int(s.or(s.or(digests[0], digests[1]), s.or(digests[2], digests[3])))
        })
    }
}
