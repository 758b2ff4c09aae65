//! One worker's weights, packed into tiles in the order in which it reads them.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hotset_format::{DType, Reader, Role, Tensor, Unpacked, Weight};
use hotset_kernels::{CACHE_LINE, Layout, TILE_ROWS, Tiles};
use hotset_plan::{Sharded, layout_of};
use hotset_topology::os::Region;

use crate::{
    Result,
    model::Model,
    packer::Packer,
    stream::{Catalog, Stored},
};

/// A matrix or a vector of the model. Steps refer to them by their index in reading order.
#[derive(Debug)]
pub(crate) enum Item {
    Matrix(Sharded),
    /// Every worker keeps its own copy, so that it arrives with the stream of weights.
    Vector(Weight),
}

impl Item {
    /// Its weight, and whether it is a vector.
    #[cfg(feature = "gpu")]
    pub fn weight(&self) -> (&Weight, bool) {
        match self {
            Self::Matrix(matrix) => (&matrix.weight, false),
            Self::Vector(vector) => (vector, true),
        }
    }

    #[inline]
    pub fn matrix(&self) -> &Sharded {
        match self {
            Self::Matrix(matrix) => matrix,
            Self::Vector(_) => unreachable!("steps name matrices and vectors apart"),
        }
    }
}

/// Where a shard's matrices are.
#[derive(Clone, Copy)]
pub(crate) enum Matrices<'a> {
    Packed,
    /// Those in the catalog come from a streamer.
    Streamed(&'a Catalog),
    /// They are read from their files for each use.
    InFile,
}

/// Where an item lies in an arena.
#[derive(Clone, Debug)]
struct Place {
    bias: Range<usize>,
    /// Of a streamed matrix, within the tiles of its unit.
    values: Range<usize>,
    is_streamed: bool,
    /// The whole matrix, where it has not been packed yet.
    in_file: Option<Tensor>,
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
    /// What the tiles lie in.
    memory: &'a [u8],
    /// Present where it has rows there, and no tiles.
    stored: Option<&'a Stored>,
    lookahead: usize,
}

impl<'a> Part<'a> {
    /// The same part, which is in `unit` if it is streamed, and there perhaps as it is `stored`.
    #[inline]
    pub fn within(self, unit: &'a [u8], stored: Option<&'a Stored>) -> Self {
        if self.place.is_streamed { Self { memory: unit, stored, ..self } } else { self }
    }

    pub fn cols(&self) -> usize {
        self.place.cols
    }

    /// If it is not packed, its type and a way to each row.
    #[inline]
    pub fn stored_rows(&self) -> Option<(DType, impl Fn(usize) -> &'a [u8] + Copy + use<'a>)> {
        let stored = self.stored?;
        let all = &self.memory[stored.bytes.clone()];
        Some((stored.dtype, move |row| stored.sectors.row(all, row)))
    }

    /// The whole matrix, if it is still only in its file.
    #[inline]
    pub fn in_file(&self) -> Option<&'a Tensor> {
        self.place.in_file.as_ref()
    }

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

    /// The tiles of `rows`, which start at a tile.
    #[inline]
    pub fn tiles(&self, rows: Range<usize>) -> Tiles<'a> {
        let Place { values, layout, cols, tile_bytes, .. } = self.place;
        let rows = rows.start - self.place.rows.start..rows.end - self.place.rows.start;
        let bytes = rows.start / TILE_ROWS * tile_bytes..rows.end.div_ceil(TILE_ROWS) * tile_bytes;
        Tiles::new(*layout, *cols, &self.memory[values.clone()][bytes])
            .with_lookahead(self.lookahead)
    }

    /// The biases from `row` on.
    #[inline]
    pub fn bias(&self, row: usize) -> Option<&'a [f32]> {
        let Place { bias, rows, .. } = self.place;
        (!bias.is_empty()).then(|| &cast_slice(&self.arena[bias.clone()])[row - rows.start..])
    }

    /// What its worker reads next, and multiplying this has not prefetched.
    pub fn following(&self) -> &'a [u8] {
        let next = self.memory.get(self.place.values.end + self.lookahead..);
        next.filter(|_| self.stored.is_none()).unwrap_or_default()
    }
}

impl Shard {
    /// Packs `worker`'s rows of `items`. Called on that worker, so that the memory is near it.
    /// Of `matrices` that are elsewhere, it keeps only the biases.
    pub fn load(
        model: &Model,
        items: &[Item],
        matrices: Matrices<'_>,
        worker: usize,
    ) -> Result<Self> {
        let (checkpoint, mut end) = (&model.checkpoint, 0);
        let mut reserve = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(CACHE_LINE);
            start..start + bytes
        };
        let place = |(index, item): (usize, &Item)| match item {
            Item::Matrix(matrix) => {
                let (rows, layout) = (matrix.rows(worker..worker + 1), layout_of(matrix.dtype));
                let biases = checkpoint
                    .bias(&matrix.weight)
                    .map_or(0, |_| rows.len().next_multiple_of(TILE_ROWS));
                let (bias, cols) = (reserve(4 * biases), matrix.weight.cols);
                let (in_unit, in_file) = match matrices {
                    Matrices::Packed => (None, None),
                    Matrices::Streamed(catalog) => (catalog.place(index), None),
                    Matrices::InFile => (None, Some(checkpoint.tensor(&matrix.weight).clone())),
                };
                let in_unit = in_unit.map(|(_, offset)| {
                    let start =
                        offset + (0..worker).map(|other| matrix.bytes(other)).sum::<usize>();
                    start..start + matrix.bytes(worker)
                });
                Place {
                    bias,
                    is_streamed: in_unit.is_some(),
                    values: in_unit.unwrap_or_else(|| {
                        reserve(if in_file.is_some() { 0 } else { matrix.bytes(worker) })
                    }),
                    in_file,
                    rows,
                    layout,
                    cols,
                    tile_bytes: layout.tile_bytes(cols),
                    longest_row: 0.0,
                }
            }
            Item::Vector(vector) => {
                let values = reserve(4 * vector.rows * vector.cols);
                let has_bias = checkpoint.spec().norm == hotset_format::NormKind::Layer;
                let bias = reserve(if has_bias { values.len() } else { 0 });
                Place {
                    bias,
                    values,
                    is_streamed: false,
                    in_file: None,
                    rows: 0..0,
                    layout: Layout::F32,
                    cols: 0,
                    tile_bytes: 0,
                    longest_row: 0.0,
                }
            }
        };
        let mut places: Vec<Place> = items.iter().enumerate().map(place).collect();

        let (mut arena, mut packer) =
            (Region::dense(end)?, Packer::new(model.kernels, Reader::default(), 0));
        let mut reader = Reader::default();
        let mut values_of = |tensor: &Tensor| tensor.fetch(&mut reader).map(|own| own.to_values());
        for (item, place) in items.iter().zip(&mut places) {
            let bias = match item {
                Item::Matrix(matrix) => {
                    if !place.is_streamed && place.in_file.is_none() {
                        let rows = checkpoint.tensor(&matrix.weight).slice(place.rows.clone());
                        let is_head = matches!(matrix.weight.role, Role::Head | Role::Embedding);
                        let (longest, mut parts) = (&mut place.longest_row, Unpacked::default());
                        packer.pack(
                            &rows,
                            matrix.dtype,
                            &mut arena[place.values.clone()],
                            |row| {
                                if is_head && matrix.dtype.block_len() > 1 {
                                    parts.fill(matrix.dtype, row);
                                    // A NaN must not be lost.
                                    let length = matrix.dtype.length_bound(&parts).abs();
                                    *longest = std::cmp::max_by(*longest, length, f32::total_cmp);
                                }
                            },
                        )?;
                    }
                    checkpoint.bias(&matrix.weight).map(|bias| bias.slice(place.rows.clone()))
                }
                Item::Vector(vector) => {
                    let out: &mut [f32] = cast_slice_mut(&mut arena[place.values.clone()]);
                    let values = values_of(checkpoint.tensor(vector))?;
                    // A convolution wants each tap's channels side by side.
                    let by_tap = |at: usize| at % vector.rows * vector.cols + at / vector.rows;
                    let is_taps = vector.role == Role::ConvolutionTaps;
                    (0..out.len())
                        .for_each(|at| out[at] = values[if is_taps { by_tap(at) } else { at }]);
                    checkpoint.bias(vector).cloned()
                }
            };
            let values = bias.map(|bias| values_of(&bias)).transpose()?.unwrap_or_default();
            cast_slice_mut(&mut arena[place.bias.clone()])[..values.len()].copy_from_slice(&values);
        }
        Ok(Self { arena, places, lookahead: model.lookahead() })
    }

    #[inline]
    pub fn part(&self, item: usize) -> Part<'_> {
        let (place, arena) = (&self.places[item], &*self.arena);
        let memory = if place.is_streamed { &[] } else { arena };
        Part { place, arena, memory, stored: None, lookahead: self.lookahead }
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
