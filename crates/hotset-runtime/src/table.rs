//! The rows of an embedding that passes have asked for. The rest stay in the file.

use hotset_format::{DType, Reader, Tensor};
use hotset_plan::{MAX_ROWS, ROW_CACHE};

use crate::{Result, buffer::Buffer};

pub(crate) struct Table {
    tensor: Tensor,
    reader: Reader,
    /// For each row, one more than its place in `rows`, or zero.
    places: Buffer<u32>,
    /// As they are stored.
    rows: Buffer<u8>,
    row_bytes: usize,
    len: usize,
}

impl Table {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let row_bytes = tensor.dtype().row_bytes(tensor.cols());
        Ok(Self {
            places: Buffer::new(tensor.rows())?,
            rows: Buffer::new((ROW_CACHE / row_bytes).max(MAX_ROWS) * row_bytes)?,
            tensor: tensor.clone(),
            reader: Reader::default(),
            len: 0,
            row_bytes,
        })
    }

    /// Reads those of a pass's rows that it does not have.
    pub fn load(&mut self, rows: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let missing = rows.clone().filter(|&row| self.places[row] == 0).count();
        if (self.len + missing) * self.row_bytes > self.rows.len() {
            self.places.fill(0);
            self.len = 0;
        }
        for row in rows {
            if self.places[row] == 0 {
                let stored = self.tensor.slice(row..row + 1).fetch(&mut self.reader)?;
                self.rows[self.len * self.row_bytes..][..self.row_bytes]
                    .copy_from_slice(stored.to_dtype(self.tensor.dtype()).row(0));
                self.len += 1;
                self.places[row] = self.len as u32;
            }
        }
        Ok(())
    }

    /// The type and the bytes of a row of the last [`Self::load`].
    #[inline]
    pub fn row(&self, row: usize) -> (DType, &[u8]) {
        let start = (self.places[row] as usize - 1) * self.row_bytes;
        (self.tensor.dtype(), &self.rows[start..][..self.row_bytes])
    }
}
