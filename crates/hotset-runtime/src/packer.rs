//! From a file's rows to tiles.

use std::{array::from_fn, ops::Range};

use hotset_format::{DType, Reader, Result, Tensor, Unpacked};
use hotset_kernels::{Codes, Kernels, Layout, Rows, TILE_ROWS, prefetch};
use hotset_plan::layout_of;

/// The rows of `tensor` from `first` on that a read of about `bytes` takes, and where their tiles lie.
pub(crate) fn band_at(
    tensor: &Tensor,
    dtype: DType,
    first: usize,
    bytes: usize,
) -> (Tensor, Range<usize>) {
    let end = tensor.rows().min(first + tensor.band_rows(bytes, TILE_ROWS));
    let before = |row| layout_of(dtype).matrix_bytes(row, tensor.cols());
    (tensor.slice(first..end), before(first)..before(end))
}

/// All of `tensor`, in bands that stay in the L2 cache.
pub(crate) fn bands(tensor: &Tensor, dtype: DType) -> impl Iterator<Item = (Tensor, Range<usize>)> {
    const BYTES: usize = 256 << 10;
    let firsts = (0..tensor.rows()).step_by(tensor.band_rows(BYTES, TILE_ROWS));
    firsts.map(move |first| band_at(tensor, dtype, first, BYTES))
}

#[derive(Debug)]
pub(crate) struct Packer {
    kernels: Kernels,
    /// Room to take a tile's rows apart.
    pub unpacked: [Unpacked; TILE_ROWS],
    reader: Reader,
}

impl Packer {
    /// Packing rows of up to `cols` allocates nothing.
    pub fn new(kernels: Kernels, reader: Reader, cols: usize) -> Self {
        Self { kernels, reader, unpacked: from_fn(|_| Unpacked::with_capacity(cols)) }
    }

    /// Packs every row of `tensor` as `dtype`, and shows each to `inspect` in that type.
    pub fn pack(
        &mut self,
        tensor: &Tensor,
        dtype: DType,
        tiles: &mut [u8],
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<()> {
        bands(tensor, dtype)
            .try_for_each(|(rows, own)| self.pack_band(&rows, dtype, &mut tiles[own], &mut inspect))
    }

    /// The same with a single read.
    pub fn pack_band(
        &mut self,
        rows: &Tensor,
        dtype: DType,
        tiles: &mut [u8],
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<()> {
        let (rows, format, cols) =
            (rows.fetch(&mut self.reader)?, (dtype, layout_of(dtype)), rows.cols());
        for (first, tile) in
            (0..).step_by(TILE_ROWS).zip(tiles.chunks_mut(format.1.tile_bytes(cols)))
        {
            let rows = rows.slice(first..rows.rows().min(first + TILE_ROWS)).to_dtype(dtype);
            // In order, since sixteen short streams at once defeat the hardware's prefetcher.
            (0..rows.rows()).for_each(|row| prefetch(rows.row(row)));
            self.pack_tile(format, cols, (0..rows.rows()).map(|row| rows.row(row)), tile);
            (0..rows.rows()).for_each(|row| inspect(rows.row(row)));
        }
        Ok(())
    }

    #[inline]
    pub fn pack_tile<'a>(
        &mut self,
        (dtype, layout): (DType, Layout),
        cols: usize,
        mut rows: impl ExactSizeIterator<Item = &'a [u8]>,
        tile: &mut [u8],
    ) {
        let (count, kernels) = (rows.len(), self.kernels);
        let whole: Option<fn(_) -> _> = match dtype {
            DType::F32 | DType::F16 | DType::BF16 => Some(Rows::Floats),
            DType::Q8_0 | DType::Q4_0 | DType::IQ4_NL => Some(Rows::Plain),
            _ => None,
        };
        if let Some(whole) = whole {
            let rows: [_; TILE_ROWS] = from_fn(|_| rows.next().unwrap_or_default());
            return kernels.pack(layout, cols, whole(&rows[..count]), tile);
        }
        self.unpacked.iter_mut().zip(rows).for_each(|(parts, row)| parts.fill(dtype, row));
        let rows = self.unpacked.each_ref().map(|parts| {
            let Unpacked { codes, scales, mins, group_scales, group_mins } = parts;
            Codes { codes, scales, mins, group_scales, group_mins }
        });
        kernels.pack(layout, cols, Rows::Codes(&rows[..count]), tile);
    }
}
