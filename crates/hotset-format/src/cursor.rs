//! Reading little-endian values from the front of a slice.

use crate::{Error, Result};

pub(crate) struct Cursor<'a> {
    pub bytes: &'a [u8],
    pub position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let end = self.position.saturating_add(len);
        let taken = self.bytes.get(self.position..end);
        self.position = end;
        taken.ok_or_else(|| Error::cut_short(end, self.bytes.len()))
    }

    pub fn read<T: bytemuck::Pod>(&mut self) -> Result<T> {
        const { assert!(cfg!(target_endian = "little"), "model files are read in place") };
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}
