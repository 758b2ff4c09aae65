//! Building one worker's part of a screen.

use bytemuck::{cast_slice, cast_slice_mut};
use hotset_format::{Reader, Unpacked};
use hotset_kernels::{Column, Kernels, Layout, Rows, Sketch, TILE_ROWS};
use hotset_topology::os::Region;

use super::{
    USUAL_LOSS, band_rows, bands,
    basis::{Basis, length, underflow},
};
use crate::{Result, buffer::Buffer, model::Model};

const LARGEST_HALF: f32 = 65504.0;

pub(super) struct ScreenShard {
    pub tiles: Region,
    pub extremes: Extremes,
    /// The true rows in the head's type, in huge pages since they are read at random.
    pub exact: Region,
}

/// Bounds over all rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Extremes {
    /// On `|s|`.
    pub copy: f32,
    /// On `|s|`, `|w|` and `|w - m|`.
    pub any: f32,
    /// On what a `p[j]` lost as it was stored.
    pub side_loss: f32,
}

/// Keeps a NaN, which then rules nothing out.
fn largest_size(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())))
}

impl Extremes {
    pub fn max(self, other: Self) -> Self {
        Self {
            copy: largest_size(&[self.copy, other.copy]),
            any: largest_size(&[self.any, other.any]),
            side_loss: largest_size(&[self.side_loss, other.side_loss]),
        }
    }
}

impl ScreenShard {
    /// Builds `worker`'s bands, on that worker.
    pub fn build(model: &Model, basis: &Basis, worker: usize) -> Result<Self> {
        let (kernels, head, cols, workers) =
            (model.kernels, &model.plan.head, model.spec.width, model.shards.len());
        let (band, row_bytes) = (band_rows(model.spec.vocab, workers), head.dtype.row_bytes(cols));
        let bands = bands(model.spec.vocab, band, worker, workers);
        let rows = bands.clone().map(|band| band.len()).sum();
        let (mut tiles, mut extremes) =
            (Region::dense(basis.sketch.bytes(rows))?, Extremes::default());
        let pair_bytes = basis.sketch.bytes(Sketch::ROWS);
        let mut exact = Region::dense(rows * row_bytes)?;

        let (mut values, mut scratch) =
            (Buffer::<f32>::new(TILE_ROWS * cols)?, Unpacked::default());
        let mut columns = Buffer::<Column>::new(cols.next_multiple_of(2))?;
        let (mut splitter, mut reader, mut tile) = (basis.splitter(kernels), Reader::default(), 0);
        let (mean_length, underflow) = (length(kernels, &basis.mean), underflow(cols));
        for (tokens, exact) in bands.zip(exact.chunks_mut(band * row_bytes)) {
            let stored = model.checkpoint.tensor(&head.weight).slice(tokens);
            let converted = stored.fetch(&mut reader)?.to_dtype(head.dtype);
            for (first, exact) in
                (0..).step_by(TILE_ROWS).zip(exact.chunks_mut(TILE_ROWS * row_bytes))
            {
                let mut rows: [&[u8]; TILE_ROWS] = [cast_slice(&basis.mean); TILE_ROWS];
                let each = exact.chunks_exact_mut(row_bytes).zip(values.chunks_exact_mut(cols));
                for (lane, (exact, values)) in each.enumerate() {
                    exact.copy_from_slice(converted.row(first + lane));
                    head.dtype.decode(exact, values, &mut scratch);
                    rows[lane] = cast_slice(values);
                }
                kernels.pack(Layout::F32, cols, Rows::Floats(&rows), cast_slice_mut(&mut columns));
                let (centred, products) = splitter.split(&mut columns);
                let any = largest_size(&centred) + mean_length + 2.0 * underflow;
                let out = (&mut tiles[tile / 2 * pair_bytes..][..pair_bytes], tile % 2);
                let own = store(kernels, basis.sketch, (&columns[..cols], products), out);
                extremes = extremes.max(own).max(Extremes { any, ..own });
                tile += 1;
            }
        }
        Ok(Self { tiles, extremes, exact })
    }
}

/// Stores each `v * d` and each `p[j]` of some rows as one `tile` of a `pair`.
fn store(
    kernels: Kernels,
    sketch: Sketch,
    (columns, products): (&[Column], &[Column]),
    (pair, tile): (&mut [u8], usize),
) -> Extremes {
    let (Sketch { cols, sides, .. }, lengths) = (sketch, kernels.row_lengths(columns));
    let errors =
        kernels.sketch_rows(sketch, columns, (pair, tile)).map(|error| error + underflow(cols));
    let sizes: Column = std::array::from_fn(|lane| lengths[lane] + errors[lane] + underflow(cols));

    let side = &mut [[0.0; TILE_ROWS]; TILE_ROWS][..sides];
    side[..sides - 1].copy_from_slice(products);
    // Raised, so that neither the sums above nor the rounding to f16 leave it short.
    side[sides - 1] =
        std::array::from_fn(|lane| 1.004 * (errors[lane] + USUAL_LOSS * sizes[lane]) + 6e-8);
    // An infinite `p[j]` could give a bound of minus infinity. With a loss of NaN, all rows are computed.
    let overflows = largest_size(products.as_flattened()) > LARGEST_HALF;
    if overflows {
        side[sides - 1].fill(f32::NAN);
    }
    kernels.sketch_sides(side, (pair, tile));
    let side_loss =
        if overflows { f32::NAN } else { largest_size(side[..sides - 1].as_flattened()) };
    let copy = largest_size(&sizes);
    Extremes { copy, any: copy, side_loss }
}
