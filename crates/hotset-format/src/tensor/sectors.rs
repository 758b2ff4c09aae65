//! A tensor's rows as they lie in its file, for reading into memory that the caller owns.

use std::ops::Range;

use hotset_topology::os::SECTOR;

use super::{Form, Tensor};
use crate::{Result, storage::Storage};

/// The whole sectors of a file that hold a tensor.
#[derive(Clone, Debug)]
pub struct Sectors {
    tensor: Tensor,
    span: Range<usize>,
}

impl Tensor {
    /// `None` unless it is in a file, as rows of its type.
    pub fn sectors(&self) -> Option<Sectors> {
        let is_plain = matches!((&self.form, &*self.storage), (Form::Plain, Storage::Mapped(..)));
        let span = self.span().start / SECTOR * SECTOR..self.span().end.next_multiple_of(SECTOR);
        is_plain.then(|| Sectors { tensor: self.clone(), span })
    }
}

impl Sectors {
    /// Their size.
    pub fn bytes(&self) -> usize {
        self.span.len()
    }

    /// Fills `out` from byte `at` of them, past the page cache. Both must be aligned to sectors.
    pub fn read(&self, at: usize, out: &mut [u8]) -> Result<()> {
        assert!(at + out.len() <= self.bytes());
        let Storage::Mapped(_, file) = &*self.tensor.storage else {
            unreachable!("they are of a file")
        };
        file.read(self.span.start + at, out, true)
    }

    /// A row of the tensor within `all`, which they were read into.
    #[inline]
    pub fn row<'a>(&self, all: &'a [u8], row: usize) -> &'a [u8] {
        &all[self.tensor.start_of(row) - self.span.start..][..self.tensor.row_stride]
    }
}
