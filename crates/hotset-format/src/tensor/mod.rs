//! A typed view of stored rows.

pub(crate) mod fp8;
mod sectors;

use std::{ops::Range, sync::Arc};

pub use sectors::Sectors;

use crate::{DType, Error, Reader, Result, Unpacked, error::invalid, storage::Storage};

/// A matrix, or a vector as one row. Cloning or slicing one copies no weights.
#[derive(Clone, Debug)]
pub struct Tensor {
    storage: Arc<Storage>,
    /// Of stored row 0. It wraps where the storage starts after that row.
    offset: usize,
    dtype: DType,
    cols: usize,
    rows: Rows,
    /// Bytes from one stored row to the next.
    row_stride: usize,
    form: Form,
}

/// What lies between the stored bytes and rows of the tensor's type.
#[derive(Clone, Debug)]
enum Form {
    Plain,
    /// With the bytes from one column to the next.
    Transposed(usize),
    /// FP8, which is shown as bf16.
    Scaled(Arc<fp8::Scales>),
    /// The columns of a small matrix that must be decoded before it can be transposed.
    ColumnsOf(Arc<Tensor>),
}

/// The stored rows that a tensor shows.
#[derive(Clone, Debug)]
enum Rows {
    Run(Range<usize>),
    Listed(Arc<[usize]>),
}

impl Tensor {
    /// Views a stored array of `shape`, with every dimension but the last counted as rows.
    pub(crate) fn stored(
        storage: &Arc<Storage>,
        offset: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Self::in_blocks(storage, offset, dtype, shape, (dtype.block_len(), dtype.block_bytes()))
    }

    fn in_blocks(
        storage: &Arc<Storage>,
        offset: usize,
        dtype: DType,
        shape: &[usize],
        (block_len, block_bytes): (usize, usize),
    ) -> Result<Self> {
        let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
        let overflow = || invalid!("a tensor's size overflows: {shape:?}");
        let rows = outer.iter().try_fold(1usize, |rows, &n| rows.checked_mul(n));
        let rows = rows.ok_or_else(overflow)?;
        let row_stride = cols.div_ceil(block_len).checked_mul(block_bytes);
        let row_stride = row_stride.ok_or_else(overflow)?;
        let end = rows.checked_mul(row_stride).and_then(|bytes| bytes.checked_add(offset));
        let (end, len) = (end.ok_or_else(overflow)?, storage.bytes().len());
        if end > len {
            return Err(Error::cut_short(end, len));
        }
        let (storage, rows) = (storage.clone(), Rows::Run(0..rows));
        Ok(Self { storage, offset, dtype, cols, rows, row_stride, form: Form::Plain })
    }

    /// A tensor of the whole rows in `bytes`.
    pub fn from_bytes(dtype: DType, cols: usize, bytes: Vec<u8>) -> Self {
        let row_stride = dtype.row_bytes(cols);
        let rows = Rows::Run(0..bytes.len().checked_div(row_stride).unwrap_or(0));
        let storage = Arc::new(Storage::Owned(bytes));
        Self { storage, offset: 0, dtype, cols, rows, row_stride, form: Form::Plain }
    }

    /// An f32 tensor with rows of `cols` values.
    pub fn from_values(cols: usize, values: &[f32]) -> Self {
        Self::from_bytes(DType::F32, cols, bytemuck::cast_slice(values).to_vec())
    }

    /// The stored type. For FP8 it is bf16, and for a block format that is stored transposed, f16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        match &self.rows {
            Rows::Run(run) => run.len(),
            Rows::Listed(list) => list.len(),
        }
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline]
    fn start_of(&self, row: usize) -> usize {
        self.offset.wrapping_add(self.stored_row(row) * self.row_stride)
    }

    #[inline]
    fn stored_row(&self, row: usize) -> usize {
        match &self.rows {
            Rows::Run(run) => run.clone().nth(row).expect("the row is within the tensor"),
            Rows::Listed(list) => list[row],
        }
    }

    /// The bytes of one row of a tensor that [`Self::to_dtype`] returned.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        assert!(matches!(self.form, Form::Plain), "the tensor has not been converted");
        self.stored_bytes_of(row)
    }

    #[inline]
    fn stored_bytes_of(&self, row: usize) -> &[u8] {
        &self.storage.bytes()[self.start_of(row)..][..self.row_stride]
    }

    /// A run of rows.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows());
        match &self.rows {
            Rows::Run(run) => Self {
                rows: Rows::Run(run.start + rows.start..run.start + rows.end),
                ..self.clone()
            },
            Rows::Listed(_) => self.select(rows),
        }
    }

    /// The given rows, in the given order.
    pub(crate) fn select(&self, rows: impl Iterator<Item = usize>) -> Self {
        Self { rows: Rows::Listed(rows.map(|row| self.stored_row(row)).collect()), ..self.clone() }
    }

    /// Takes row `source(at)` as row `at`, or for a single row does the same with its values.
    pub(crate) fn reordered(&self, source: impl Fn(usize) -> usize) -> Self {
        if self.rows() > 1 {
            return self.select((0..self.rows()).map(source));
        }
        let values = self.to_values();
        Self::from_values(
            self.cols,
            &(0..self.cols).map(|at| values[source(at)]).collect::<Vec<_>>(),
        )
    }

    /// Swaps the rows and columns of a matrix.
    pub(crate) fn transposed(&self) -> Self {
        let swapped = Self { cols: self.rows(), rows: Rows::Run(0..self.cols), ..self.clone() };
        match (&self.form, &self.rows) {
            (Form::Plain, Rows::Run(run)) if self.dtype.block_len() == 1 => Self {
                offset: self.offset.wrapping_add(run.start * self.row_stride),
                row_stride: self.dtype.block_bytes(),
                form: Form::Transposed(self.row_stride),
                ..swapped
            },
            _ => Self {
                dtype: if self.dtype.block_len() == 1 { self.dtype } else { DType::F16 },
                form: Form::ColumnsOf(Arc::new(self.clone())),
                ..swapped
            },
        }
    }

    /// Views a stored float vector as a column, so that it splits as its matrix does.
    pub(crate) fn as_column(&self) -> Self {
        let rows = Rows::Run(0..self.rows() * self.cols);
        Self { cols: 1, rows, row_stride: self.dtype.block_bytes(), ..self.clone() }
    }

    /// The same rows, contiguous and in `dtype`, which is the tensor's own or a writable one.
    /// They are copied only if they must be.
    pub fn to_dtype(&self, dtype: DType) -> Self {
        match &self.form {
            Form::Plain if dtype == self.dtype => self.clone(),
            Form::Plain => self.recode(dtype),
            Form::Transposed(col_stride) => match self.dtype.block_bytes() {
                2 => self.gather::<2>(*col_stride).to_dtype(dtype),
                _ => self.gather::<4>(*col_stride).to_dtype(dtype),
            },
            Form::Scaled(scales) => scales.convert(self, dtype),
            Form::ColumnsOf(matrix) => {
                let floats =
                    matrix.to_dtype(if dtype.block_len() == 1 { dtype } else { DType::F32 });
                Self { rows: self.rows.clone(), ..floats.transposed() }.to_dtype(dtype)
            }
        }
    }

    fn recode(&self, dtype: DType) -> Self {
        let mut bytes = vec![0; self.rows() * dtype.row_bytes(self.cols)];
        let (mut values, mut scratch) = (vec![0.0; self.cols], Unpacked::default());
        for (row, out) in bytes.chunks_exact_mut(dtype.row_bytes(self.cols)).enumerate() {
            self.dtype.decode(self.row(row), &mut values, &mut scratch);
            dtype.encode(&values, out);
        }
        Self::from_bytes(dtype, self.cols, bytes)
    }

    /// Copies a transposed matrix into rows, a few at a time so that each line is fetched once.
    fn gather<const SIZE: usize>(&self, col_stride: usize) -> Self {
        const BAND: usize = 16;
        let mut out = vec![[0; SIZE]; self.rows() * self.cols];
        let stored = self.storage.bytes();
        for (band, out) in out.chunks_mut(BAND * self.cols).enumerate() {
            let rows = band * BAND..band * BAND + out.len() / self.cols;
            let starts: Vec<usize> = rows.map(|row| self.start_of(row)).collect();
            for col in 0..self.cols {
                for (row, start) in starts.iter().enumerate() {
                    let value = &stored[start + col * col_stride..][..SIZE];
                    out[row * self.cols + col].copy_from_slice(value);
                }
            }
        }
        Self::from_bytes(self.dtype, self.cols, out.into_flattened())
    }

    /// Every value, row after row.
    pub fn to_values(&self) -> Vec<f32> {
        let (rows, mut scratch) = (self.to_dtype(self.dtype), Unpacked::default());
        let mut values = vec![0.0; self.rows() * self.cols];
        for (row, out) in values.chunks_exact_mut(self.cols.max(1)).enumerate() {
            self.dtype.decode(rows.row(row), out, &mut scratch);
        }
        values
    }

    /// The same tensor, read from its file into `reader`'s buffer. One that is already in memory
    /// is not copied. Fetch a large one in bands of [`Self::band_rows`].
    pub fn fetch(&self, reader: &mut Reader) -> Result<Self> {
        let form = match &self.form {
            Form::ColumnsOf(matrix) => {
                let form = Form::ColumnsOf(Arc::new(matrix.fetch(reader)?));
                return Ok(Self { form, ..self.clone() });
            }
            Form::Scaled(scales) => Form::Scaled(Arc::new(scales.fetch(self.stored_rows())?)),
            other => other.clone(),
        };
        let (storage, start) = reader.read(&self.storage, self.span())?;
        Ok(Self { storage, offset: self.offset.wrapping_sub(start), form, ..self.clone() })
    }

    /// How many rows to fetch at a time, in multiples of `unit`, for reads of about `bytes`.
    pub fn band_rows(&self, bytes: usize, unit: usize) -> usize {
        let rows = match self.form {
            Form::Plain | Form::Scaled(_) => bytes / self.row_stride.max(1),
            // Any row of a transposed matrix spans all of it.
            Form::Transposed(_) | Form::ColumnsOf(_) => self.rows() + unit,
        };
        (rows / unit).max(1) * unit
    }

    /// The stored bytes from its first value to its last, which is what a fetch reads.
    pub fn stored_bytes(&self) -> usize {
        self.span().len()
    }

    /// From the first that it shows to the last.
    fn stored_rows(&self) -> Range<usize> {
        match &self.rows {
            Rows::Run(run) => run.clone(),
            Rows::Listed(list) => {
                let ends = list.iter().min().zip(list.iter().max());
                ends.map_or(0..0, |(first, last)| *first..last + 1)
            }
        }
    }

    fn span(&self) -> Range<usize> {
        let rows = self.stored_rows();
        let columns = match &self.form {
            _ if rows.is_empty() => return 0..0,
            Form::ColumnsOf(matrix) => return matrix.span(),
            Form::Transposed(stride) => (self.cols - 1) * stride,
            Form::Plain | Form::Scaled(_) => 0,
        };
        let start = self.offset.wrapping_add(rows.start * self.row_stride);
        start..start + rows.len() * self.row_stride + columns
    }
}
