//! Reading tensors with system calls. Unlike a mapping, those fail with an error and not a signal,
//! and take no more memory than one buffer.

use std::{io, ops::Range, sync::Arc};

use hotset_topology::os::{HUGE_PAGE, Region, SECTOR};

use crate::{Error, Result, storage::Storage};

/// A buffer that tensors are [fetched](crate::Tensor::fetch) into. It is reused, with no
/// allocation, once the last tensor in it has been dropped.
#[derive(Debug, Default)]
pub struct Reader {
    buffer: Option<Arc<Storage>>,
    uncached: bool,
}

impl Reader {
    /// Reads past the page cache, where the file system allows it. It takes the memory for fetches
    /// of `bytes` now.
    pub fn uncached(bytes: usize) -> io::Result<Self> {
        // A device reads fastest into huge pages.
        let mut buffer = Region::dense((bytes + 2 * SECTOR).next_multiple_of(HUGE_PAGE))?;
        buffer.fill(0);
        Ok(Self { buffer: Some(Arc::new(Storage::Read(buffer))), uncached: true })
    }

    /// Storage that holds `span` of `storage`, and the offset in `storage` of its first byte.
    pub(crate) fn read(
        &mut self,
        storage: &Arc<Storage>,
        span: Range<usize>,
    ) -> Result<(Arc<Storage>, usize)> {
        let Storage::Mapped(_, file) = &**storage else { return Ok((storage.clone(), 0)) };
        let unit = if self.uncached { SECTOR } else { 1 };
        let start = span.start / unit * unit;
        let len = span.end.next_multiple_of(unit) - start;
        self.buffer.take_if(|own| Arc::strong_count(own) > 1 || own.bytes().len() < len);
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            none => {
                let region = Region::sparse(len.next_power_of_two());
                none.insert(Arc::new(Storage::Read(
                    region.map_err(Error::io("read", file.path()))?,
                )))
            }
        };
        if let Some(Storage::Read(region)) = Arc::get_mut(buffer) {
            file.read(start, &mut region[..len], self.uncached)?;
        }
        Ok((buffer.clone(), start))
    }
}
