//! One worker's weights, packed into tiles in the order in which it reads them.

use std::{io, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};
use hotset_format::{DType, Role, Tensor, Unpacked, Weight};
use hotset_kernels::{CACHE_LINE, Codes, Layout, Row, TILE_ROWS, Tiles};
use hotset_plan::{Sharded, layout_of};
use hotset_topology::os::Region;

use crate::model::Model;

/// A matrix or a vector of the model. Steps refer to them by their index in reading order.
#[derive(Debug)]
pub(crate) enum Item {
    Matrix(Sharded),
    /// Every worker keeps its own copy, so that it arrives with the stream of weights.
    Vector(Weight),
}

/// Where an item lies in an arena.
#[derive(Clone, Debug)]
struct Place {
    bias: Range<usize>,
    values: Range<usize>,
    rows: Range<usize>,
    layout: Layout,
    cols: usize,
    tile_bytes: usize,
    longest_row: f32,
}

#[derive(Debug)]
pub(crate) struct Shard {
    arena: Region,
    places: Vec<Place>,
    lookahead: usize,
}

/// A worker's rows of one matrix.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    place: &'a Place,
    arena: &'a [u8],
    lookahead: usize,
}

impl<'a> Part<'a> {
    /// Its rows, numbered within the whole matrix.
    pub fn rows(&self) -> Range<usize> {
        self.place.rows.clone()
    }

    pub fn layout(&self) -> Layout {
        self.place.layout
    }

    /// For the head, no less than the length of any of these rows.
    pub fn longest_row(&self) -> f32 {
        self.place.longest_row
    }

    /// The tiles and biases of `rows`, which start at a tile.
    #[inline]
    pub fn tiles(&self, rows: Range<usize>) -> (Tiles<'a>, Option<&'a [f32]>) {
        let Place { bias, values, layout, cols, tile_bytes, .. } = self.place;
        let rows = rows.start - self.place.rows.start..rows.end - self.place.rows.start;
        let bytes = rows.start / TILE_ROWS * tile_bytes..rows.end.div_ceil(TILE_ROWS) * tile_bytes;
        let bias = (!bias.is_empty()).then(|| &cast_slice(&self.arena[bias.clone()])[rows.start..]);
        (
            Tiles::new(*layout, *cols, &self.arena[values.clone()][bytes])
                .with_lookahead(self.lookahead),
            bias,
        )
    }

    /// What its worker reads next, and multiplying this has not prefetched.
    pub fn following(&self) -> &'a [u8] {
        self.arena.get(self.place.values.end + self.lookahead..).unwrap_or_default()
    }
}

impl Shard {
    /// Packs `worker`'s rows of `items`. Called on that worker, so that the memory is near it.
    pub fn load(model: &Model, items: &[Item], worker: usize) -> io::Result<Self> {
        let (checkpoint, mut end) = (&model.checkpoint, 0);
        let mut reserve = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(CACHE_LINE);
            start..start + bytes
        };
        let place = |item: &Item| match item {
            Item::Matrix(matrix) => {
                let (rows, layout) = (matrix.rows(worker..worker + 1), layout_of(matrix.dtype));
                let biases = checkpoint
                    .bias(&matrix.weight)
                    .map_or(0, |_| rows.len().next_multiple_of(TILE_ROWS));
                let (bias, values, cols) =
                    (reserve(4 * biases), reserve(matrix.bytes(worker)), matrix.weight.cols);
                Place {
                    bias,
                    values,
                    rows,
                    layout,
                    cols,
                    tile_bytes: layout.tile_bytes(cols),
                    longest_row: f32::INFINITY,
                }
            }
            Item::Vector(vector) => {
                let values = reserve(4 * vector.rows * vector.cols);
                let has_bias = checkpoint.spec().norm == hotset_format::NormKind::Layer;
                let bias = reserve(if has_bias { values.len() } else { 0 });
                Place {
                    bias,
                    values,
                    rows: 0..0,
                    layout: Layout::F32,
                    cols: 0,
                    tile_bytes: 0,
                    longest_row: 0.0,
                }
            }
        };
        let mut places: Vec<Place> = items.iter().map(place).collect();

        let (mut arena, mut packer) = (Region::dense(end)?, Packer::default());
        for (item, place) in items.iter().zip(&mut places) {
            let bias = match item {
                Item::Matrix(matrix) => {
                    let rows = checkpoint.tensor(&matrix.weight).slice(place.rows.clone());
                    let measure = matches!(matrix.weight.role, Role::Head | Role::Embedding);
                    place.longest_row =
                        packer.pack(&rows, matrix.dtype, &mut arena[place.values.clone()], measure);
                    checkpoint.bias(&matrix.weight).map(|bias| bias.slice(place.rows.clone()))
                }
                Item::Vector(vector) => {
                    let out: &mut [f32] = cast_slice_mut(&mut arena[place.values.clone()]);
                    let values = checkpoint.tensor(vector).to_values();
                    // A convolution wants each tap's channels side by side.
                    let by_tap = |at: usize| at % vector.rows * vector.cols + at / vector.rows;
                    let is_taps = vector.role == Role::ConvolutionTaps;
                    (0..out.len())
                        .for_each(|at| out[at] = values[if is_taps { by_tap(at) } else { at }]);
                    checkpoint.bias(vector).cloned()
                }
            };
            let values = bias.map(|bias| bias.to_values()).unwrap_or_default();
            cast_slice_mut(&mut arena[place.bias.clone()])[..values.len()].copy_from_slice(&values);
        }
        Ok(Self { arena, places, lookahead: model.lookahead() })
    }

    #[inline]
    pub fn part(&self, item: usize) -> Part<'_> {
        Part { place: &self.places[item], arena: &self.arena, lookahead: self.lookahead }
    }

    /// A vector's values, and its bias if its kind has one.
    #[inline]
    pub fn vector(&self, item: usize) -> (&[f32], &[f32]) {
        let Place { values, bias, .. } = &self.places[item];
        (cast_slice(&self.arena[values.clone()]), cast_slice(&self.arena[bias.clone()]))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.arena
    }
}

/// Moves stored rows into tiles.
#[derive(Debug, Default)]
pub(crate) struct Packer(pub Unpacked);

impl Packer {
    /// Packs every row of `tensor` as `dtype`, and lets go of the file's pages as it goes. With
    /// `measure`, returns a bound on the rows' lengths.
    fn pack(&mut self, tensor: &Tensor, dtype: DType, tiles: &mut [u8], measure: bool) -> f32 {
        /// Rows that are converted at a time, few enough to stay in cache.
        const BAND: usize = 4 * TILE_ROWS;
        /// Bounds how much of a large tensor is in memory twice.
        const RELEASE_EVERY: usize = 128 * BAND;
        let (tile_bytes, mut longest) = (layout_of(dtype).tile_bytes(tensor.cols()), 0.0);
        for (index, tiles) in tiles.chunks_mut(BAND / TILE_ROWS * tile_bytes).enumerate() {
            let end = tensor.rows().min((index + 1) * BAND);
            self.pack_rows(&tensor.slice(index * BAND..end).to_dtype(dtype), tiles, |row| {
                if measure {
                    // A NaN must not be lost.
                    longest =
                        std::cmp::max_by(longest, dtype.length_bound(row).abs(), f32::total_cmp);
                }
            });
            if end.is_multiple_of(RELEASE_EVERY) || end == tensor.rows() {
                tensor.slice((end - 1) / RELEASE_EVERY * RELEASE_EVERY..end).release();
            }
        }
        longest
    }

    /// Packs `rows` in their own type, and shows each to `inspect` if it has blocks.
    pub fn pack_rows(
        &mut self,
        rows: &Tensor,
        tiles: &mut [u8],
        mut inspect: impl FnMut(&Unpacked),
    ) {
        let (format, cols) = ((rows.dtype(), layout_of(rows.dtype())), rows.cols());
        let tile_bytes = format.1.tile_bytes(cols);
        for row in 0..rows.rows() {
            let tile = &mut tiles[row / TILE_ROWS * tile_bytes..][..tile_bytes];
            self.pack_row(format, cols, rows.row(row), tile, row % TILE_ROWS);
            inspect(&self.0);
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
            self.0.fill(dtype, row);
            let Unpacked { codes, scales, mins, group_scales, group_mins } = &self.0;
            Row::Codes(Codes { codes, scales, mins, group_scales, group_mins })
        } else {
            Row::Floats(row)
        };
        layout.pack_row(cols, row, tile, lane);
    }
}
