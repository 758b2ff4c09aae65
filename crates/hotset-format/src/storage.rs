//! The bytes behind tensors: a mapped file, or memory.
#![allow(unsafe_code)]

use std::{fs::File, ops::Range, path::Path, sync::Arc};

use memmap2::Mmap;

use crate::{Error, Result, error::invalid};

#[derive(Debug)]
pub(crate) enum Storage {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

impl Storage {
    /// Maps a model file, refusing what commonly turns up in its place.
    pub fn map(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io("open", path))?;
        // SAFETY: the mapping is read-only and every value in it is validated or harmless. Like
        // any program that maps its input, this one relies on the file not shrinking meanwhile.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
        refuse_stand_ins(&map).map_err(|error| error.in_file(path))?;
        Ok(Arc::new(Self::Mapped(map)))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Owned(bytes) => bytes,
        }
    }

    /// Takes `range` out of this process's resident memory. It is read again if it is needed.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Self::Mapped(map) = self {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the pages of a read-only file mapping come back with the same contents.
            let _ = unsafe { map.unchecked_advise_range(advice, range.start, range.len()) };
        }
        #[cfg(not(unix))]
        let _ = range;
    }
}

pub(crate) fn refuse_stand_ins(bytes: &[u8]) -> Result<()> {
    let start = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    if bytes.is_empty() {
        Err(invalid!("the file is empty; download it again"))
    } else if start.starts_with(b"version https://git-lfs") {
        Err(invalid!("this is a Git LFS pointer, not the file itself; run `git lfs pull`"))
    } else if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") {
        Err(invalid!("this is an HTML page, not a model file; download it from its raw link"))
    } else {
        Ok(())
    }
}
