//! The bytes behind tensors: a mapped file, or memory.
#![allow(unsafe_code)]

use std::{
    fs::{File, Metadata},
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use hotset_topology::os::{self, Region};
use memmap2::{Mmap, MmapOptions};

use crate::{Error, Result, error::invalid};

#[derive(Debug)]
pub(crate) enum Storage {
    Mapped(Mmap, Box<OpenFile>),
    Owned(Vec<u8>),
    /// A [`crate::Reader`]'s buffer.
    Read(Region),
}

#[derive(Debug)]
pub(crate) struct OpenFile {
    path: PathBuf,
    file: File,
    when_opened: Metadata,
    /// `None` where the file system has no such reads, or another file has taken the path.
    uncached: OnceLock<Option<File>>,
}

impl OpenFile {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fills `buffer` from `offset`, as far as the file reaches. An `uncached` read must be aligned
    /// to [`os::SECTOR`].
    pub fn read(&self, offset: usize, buffer: &mut [u8], uncached: bool) -> Result<()> {
        let is_same = |other: &File| -> io::Result<bool> {
            let handle = |file: &File| same_file::Handle::from_file(file.try_clone()?);
            Ok(handle(other)? == handle(&self.file)?)
        };
        let reopen =
            || os::open_uncached(&self.path).ok().filter(|file| is_same(file).unwrap_or(false));
        let direct = uncached.then(|| self.uncached.get_or_init(reopen).as_ref()).flatten();
        let (file, mut done) = (direct.unwrap_or(&self.file), 0);
        while done < buffer.len().min(self.when_opened.len() as usize - offset) {
            match os::read_at(file, &mut buffer[done..], (offset + done) as u64) {
                Ok(0) => return Err(self.changed()),
                Ok(count) => done += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                // Some file systems open a file for such reads, and then refuse them.
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput && direct.is_some() => {
                    return self.read(offset, buffer, false);
                }
                Err(cause) => return self.check().and(Err(Error::io("read", &self.path)(cause))),
            }
        }
        self.check()
    }

    /// Rows of a rewritten file would not belong with those that were read before.
    fn check(&self) -> Result<()> {
        let version = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        let now = self.file.metadata().map_err(Error::io("read", &self.path))?;
        if version(&now) == version(&self.when_opened) { Ok(()) } else { Err(self.changed()) }
    }

    fn changed(&self) -> Error {
        invalid!("the file shrank or changed while in use; open the model again")
            .in_file(&self.path)
    }
}

impl Storage {
    /// Maps a model file, refusing what commonly turns up in its place.
    pub fn map(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(Error::io("open", path))?;
        let when_opened = file.metadata().map_err(Error::io("open", path))?;
        // SAFETY: the mapping is read-only and every value in it is validated or harmless. Reading
        // it relies on the file not shrinking, so what runs for long goes through a `Reader`.
        let map = unsafe { MmapOptions::new().len(when_opened.len() as usize).map(&file) };
        let map = map.map_err(Error::io("map", path))?;
        refuse_stand_ins(&map).map_err(|error| error.in_file(path))?;
        let file = OpenFile { path: path.into(), file, when_opened, uncached: OnceLock::new() };
        Ok(Arc::new(Self::Mapped(map, Box::new(file))))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped(map, _) => map,
            Self::Owned(bytes) => bytes,
            Self::Read(buffer) => buffer,
        }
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
