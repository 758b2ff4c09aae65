//! From a file's rows to tiles.

use std::array::from_fn;

use hotset_format::{DType, Reader, Result, Tensor, Unpacked};
use hotset_kernels::{Codes, Kernels, Layout, Rows, TILE_ROWS, prefetch};
use hotset_plan::layout_of;

#[derive(Debug)]
pub(crate) struct Packer {
    kernels: Kernels,
    /// The last tile's rows, if they have blocks.
    pub unpacked: [Unpacked; TILE_ROWS],
    reader: Reader,
    /// Why a pass could not read the rows that it needed.
    pub failure: Option<hotset_format::Error>,
}

impl Packer {
    /// Packing rows of up to `cols` allocates nothing.
    pub fn new(kernels: Kernels, reader: Reader, cols: usize) -> Self {
        Self {
            kernels,
            reader,
            unpacked: from_fn(|_| Unpacked::with_capacity(cols)),
            failure: None,
        }
    }

    /// Packs every row of `tensor` as `dtype`, and shows each to `inspect` if it has blocks.
    pub fn pack(
        &mut self,
        tensor: &Tensor,
        dtype: DType,
        tiles: &mut [u8],
        mut inspect: impl FnMut(&Unpacked),
    ) -> Result<()> {
        /// Few enough to stay in the L2 cache.
        const BAND_BYTES: usize = 256 << 10;
        let band = tensor.band_rows(BAND_BYTES, TILE_ROWS);
        let band_bytes = layout_of(dtype).matrix_bytes(band, tensor.cols());
        for (first, tiles) in (0..).step_by(band).zip(tiles.chunks_mut(band_bytes)) {
            let rows = tensor.slice(first..tensor.rows().min(first + band));
            self.pack_band(&rows, dtype, tiles, &mut inspect)?;
        }
        Ok(())
    }

    /// The same with a single read.
    pub fn pack_band(
        &mut self,
        rows: &Tensor,
        dtype: DType,
        tiles: &mut [u8],
        mut inspect: impl FnMut(&Unpacked),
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
            self.unpacked[..rows.rows()].iter().for_each(&mut inspect);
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
        if let Layout::Blocks(_) = layout {
            self.unpacked.iter_mut().zip(rows).for_each(|(parts, row)| parts.fill(dtype, row));
            let rows = self.unpacked.each_ref().map(|parts| {
                let Unpacked { codes, scales, mins, group_scales, group_mins } = parts;
                Codes { codes, scales, mins, group_scales, group_mins }
            });
            kernels.pack(layout, cols, Rows::Codes(&rows[..count]), tile);
        } else {
            let rows: [_; TILE_ROWS] = from_fn(|_| rows.next().unwrap_or_default());
            kernels.pack(layout, cols, Rows::Floats(&rows[..count]), tile);
        }
    }
}
