//! A worker's products, whether the weights come as tiles or as rows.

use std::{io, ops::Range};

use hotset_format::{DType, Error, Tensor};
use hotset_kernels::{Kernels, Layout, Output, TILE_ROWS, Tiles, prefetch};
use hotset_plan::{HEAD_PANEL, Plan};

use super::runs;
use crate::{buffer::Buffer, model::Model, packer::Packer, shard::Part};

/// Tiles to make from one read of a file: enough to be worth the call, and few enough for L2.
const FILE_BYTES: usize = 128 << 10;

pub(crate) struct Multiplier {
    kernels: Kernels,
    pub packer: Packer,
    /// Rows that are packed for one use.
    tiles: Buffer<u8>,
    /// Why some rows could not be read from a file.
    pub failure: Option<Error>,
}

impl Multiplier {
    /// For rows of up to `cols`.
    pub fn new(model: &Model, cols: usize) -> io::Result<Self> {
        let packer = Packer::new(model.kernels, Default::default(), cols);
        let panel = model.head_layout().matrix_bytes(HEAD_PANEL, model.spec.width);
        let from_file = FILE_BYTES + Layout::F32.tile_bytes(cols);
        let tiles = Buffer::new(model.plan.passing_bytes().max(panel).max(from_file))?;
        Ok(Self { kernels: model.kernels, packer, tiles, failure: None })
    }

    /// Multiplies `rows` of `part`, which start at a tile, by each of `inputs`.
    #[inline]
    pub fn run(&mut self, part: Part<'_>, rows: Range<usize>, inputs: &[u32], out: Output<'_>) {
        // A pass with no output has no tokens left after its last mixer.
        if inputs.is_empty() {
            return;
        }
        let mut out = out.with_bias(part.bias(rows.start));
        if let Some(matrix) = part.in_file() {
            let step = FILE_BYTES.div_ceil(part.layout().tile_bytes(part.cols())) * TILE_ROWS;
            for own in runs(rows.clone(), step) {
                let out = out.after(own.start - rows.start);
                self.run_on_file((matrix.dtype(), part.layout()), &matrix.slice(own), inputs, out);
            }
            return;
        }
        let Some((dtype, row)) = part.stored_rows() else {
            return self.kernels.matmul(part.tiles(rows), inputs, out);
        };
        for own in runs(rows.clone(), Plan::PASSING_ROWS) {
            let out = out.after(own.start - rows.start);
            self.run_on_rows(
                (dtype, part.layout(), part.cols()),
                own.map(row).inspect(|row| prefetch(row)),
                inputs,
                out,
            );
        }
    }

    /// Reads up to a panel of `rows` from their file, and multiplies them as `dtype`.
    pub fn run_on_file(
        &mut self,
        (dtype, layout): (DType, Layout),
        rows: &Tensor,
        inputs: &[u32],
        out: Output<'_>,
    ) {
        let tiles = &mut self.tiles[..layout.matrix_bytes(rows.rows(), rows.cols())];
        let failure = self.packer.pack_band(rows, dtype, tiles, |_| ()).err();
        self.failure = self.failure.take().or(failure);
        self.kernels.matmul(Tiles::new(layout, rows.cols(), tiles).with_lookahead(0), inputs, out);
    }

    /// Packs `rows` and multiplies them, so their products have the bits that their own tiles give.
    #[inline]
    pub fn run_on_rows<'a>(
        &mut self,
        (dtype, layout, cols): (DType, Layout, usize),
        mut rows: impl ExactSizeIterator<Item = &'a [u8]>,
        inputs: &[u32],
        out: Output<'_>,
    ) {
        let tiles = &mut self.tiles[..layout.matrix_bytes(rows.len(), cols)];
        for tile in tiles.chunks_exact_mut(layout.tile_bytes(cols)) {
            self.packer.pack_tile((dtype, layout), cols, rows.by_ref().take(TILE_ROWS), tile);
        }
        self.kernels.matmul(Tiles::new(layout, cols, tiles).with_lookahead(0), inputs, out);
    }
}
