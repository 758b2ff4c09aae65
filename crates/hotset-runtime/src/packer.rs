//! From a file's rows to tiles.

use hotset_format::{DType, Reader, Result, Tensor, Unpacked};
use hotset_kernels::{Codes, Layout, Row, TILE_ROWS};
use hotset_plan::layout_of;

#[derive(Debug, Default)]
pub(crate) struct Packer {
    pub unpacked: Unpacked,
    reader: Reader,
    /// Why a pass could not read the rows that it needed.
    pub failure: Option<hotset_format::Error>,
}

impl Packer {
    pub fn new(reader: Reader) -> Self {
        Self { reader, ..Self::default() }
    }

    /// With room for rows of `cols`, so that packing one allocates nothing.
    pub fn with_capacity(cols: usize) -> Self {
        Self { unpacked: Unpacked::with_capacity(cols), ..Self::default() }
    }

    /// Packs every row of `tensor` as `dtype` into zeroed `tiles`, and shows each to `inspect` if it
    /// has blocks.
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
            let rows =
                tensor.slice(first..tensor.rows().min(first + band)).fetch(&mut self.reader)?;
            self.pack_fetched(&rows, dtype, tiles, &mut inspect);
        }
        Ok(())
    }

    /// Packs `rows` with one read, into `tiles` that held something else.
    pub fn repack(&mut self, rows: &Tensor, dtype: DType, tiles: &mut [u8]) -> Result<()> {
        let rows = rows.fetch(&mut self.reader)?;
        if !rows.rows().is_multiple_of(TILE_ROWS) || !rows.cols().is_multiple_of(2) {
            tiles.fill(0);
        }
        self.pack_fetched(&rows, dtype, tiles, &mut |_| ());
        Ok(())
    }

    fn pack_fetched(
        &mut self,
        rows: &Tensor,
        dtype: DType,
        tiles: &mut [u8],
        inspect: &mut impl FnMut(&Unpacked),
    ) {
        let (format, cols) = ((dtype, layout_of(dtype)), rows.cols());
        for (first, tile) in
            (0..).step_by(TILE_ROWS).zip(tiles.chunks_mut(format.1.tile_bytes(cols)))
        {
            let rows = rows.slice(first..rows.rows().min(first + TILE_ROWS)).to_dtype(dtype);
            for lane in 0..rows.rows() {
                self.pack_row(format, cols, rows.row(lane), tile, lane);
                inspect(&self.unpacked);
            }
        }
    }

    #[inline]
    pub fn pack_row(
        &mut self,
        (dtype, layout): (DType, Layout),
        cols: usize,
        row: &[u8],
        tile: &mut [u8],
        lane: usize,
    ) {
        let row = if let Layout::Blocks(_) = layout {
            self.unpacked.fill(dtype, row);
            let Unpacked { codes, scales, mins, group_scales, group_mins } = &self.unpacked;
            Row::Codes(Codes { codes, scales, mins, group_scales, group_mins })
        } else {
            Row::Floats(row)
        };
        layout.pack_row(cols, row, tile, lane);
    }

    /// Every value of a small tensor.
    pub fn values(&mut self, tensor: &Tensor) -> Result<Vec<f32>> {
        Ok(tensor.fetch(&mut self.reader)?.to_values())
    }
}
