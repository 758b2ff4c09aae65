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
    pub longest: Longest,
    /// The true rows in the head's type, in huge pages since they are read at random.
    pub exact: Region,
}

/// Bounds over all rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Longest {
    /// On `|s|`.
    pub copy: f32,
    /// On `|s|`, `|w|` and `|w - m|`.
    pub any: f32,
    /// On what a `p[j]` lost as it was stored.
    pub side_loss: f32,
}

/// The largest magnitude. It keeps a NaN, which then rules nothing out.
fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())))
}

impl Longest {
    pub fn max(self, other: Self) -> Self {
        Self {
            copy: peak(&[self.copy, other.copy]),
            any: peak(&[self.any, other.any]),
            side_loss: peak(&[self.side_loss, other.side_loss]),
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
        let (mut tiles, mut longest) =
            (Region::dense(basis.sketch.bytes(rows))?, Longest::default());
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
                let any = peak(&centred) + mean_length + 2.0 * underflow;
                let out = (&mut tiles[tile / 2 * pair_bytes..][..pair_bytes], tile % 2);
                let own = store(kernels, basis.sketch, (&columns[..cols], products), out);
                longest = longest.max(own).max(Longest { any, ..own });
                tile += 1;
            }
        }
        Ok(Self { tiles, longest, exact })
    }
}

/// Stores each `v * d` and each `p[j]` of some rows as one `tile` of a `pair`.
fn store(
    kernels: Kernels,
    sketch: Sketch,
    (columns, products): (&[Column], &[Column]),
    (pair, tile): (&mut [u8], usize),
) -> Longest {
    let (Sketch { cols, sides, .. }, lengths) = (sketch, kernels.row_lengths(columns));
    let errors =
        kernels.sketch_rows(sketch, columns, (pair, tile)).map(|error| error + underflow(cols));
    let sizes: Column = std::array::from_fn(|lane| lengths[lane] + errors[lane] + underflow(cols));

    let side = &mut [[0.0; TILE_ROWS]; TILE_ROWS][..sides];
    side[..sides - 1].copy_from_slice(products);
    // Raised, so that neither the sums above nor the rounding to f16 leave it short.
    side[sides - 1] =
        std::array::from_fn(|lane| 1.004 * (errors[lane] + USUAL_LOSS * sizes[lane]) + 6e-8);
    // An infinite `p[j]` could give a bound of minus infinity.
    if peak(products.as_flattened()) > LARGEST_HALF {
        side[sides - 1].fill(f32::NAN);
    }
    kernels.sketch_sides(side, (pair, tile));
    let (copy, side_loss) = (peak(&sizes), peak(side[..sides - 1].as_flattened()));
    Longest { copy, any: copy, side_loss }
}
