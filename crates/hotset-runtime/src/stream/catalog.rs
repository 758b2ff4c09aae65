//! What the streamer moves: which matrices make up each unit, and where they lie within it.

use std::ops::Range;

use hotset_format::{Checkpoint, DType, Step, Tensor};
use hotset_kernels::TILE_ROWS;
use hotset_plan::layout_of;

use crate::{packer::band_at, shard::Item};

/// Bytes in one read: enough for a disk's full rate, and few enough to be packed from the cache.
const BAND_BYTES: usize = 1 << 20;

/// Units are numbered: first one for each step, then one for each expert.
pub(crate) struct Catalog {
    units: Vec<Unit>,
    /// For each item that moves, its unit and its offset there.
    places: Vec<Option<(usize, usize)>>,
    /// For each step, the unit of its first expert.
    first_experts: Vec<usize>,
}

#[derive(Default)]
struct Unit {
    pieces: Vec<Piece>,
    bytes: usize,
}

/// Rows that fill consecutive tiles.
struct Piece {
    rows: Tensor,
    dtype: DType,
    offset: usize,
}

/// How far the reading of a unit has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    piece: usize,
    row: usize,
}

/// The rows of one read, and where their tiles go within the unit.
pub(super) struct Band {
    pub rows: Tensor,
    pub dtype: DType,
    pub tiles: Range<usize>,
}

impl Catalog {
    pub fn new(checkpoint: &Checkpoint, steps: &[Step<usize, usize>], items: &[Item]) -> Self {
        let mut catalog = Self {
            units: steps.iter().map(|_| Unit::default()).collect(),
            places: vec![None; items.len()],
            first_experts: Vec::new(),
        };
        for (index, step) in steps.iter().enumerate() {
            catalog.first_experts.push(catalog.units.len());
            let Step::Experts(step) = step else {
                step.matrices()
                    .into_iter()
                    .for_each(|&item| catalog.add(checkpoint, index, item, items));
                continue;
            };
            for expert in &step.experts {
                let unit = catalog.units.len();
                catalog.units.push(Unit::default());
                expert.iter().for_each(|&item| catalog.add(checkpoint, unit, item, items));
            }
        }
        catalog
    }

    /// A matrix is its workers' parts, one after another.
    fn add(&mut self, checkpoint: &Checkpoint, index: usize, item: usize, items: &[Item]) {
        let (matrix, unit) = (items[item].matrix(), &mut self.units[index]);
        self.places[item] = Some((index, unit.bytes));
        // Only a part that ends within a tile keeps the next from being read with it.
        let mut first = 0;
        for &end in &matrix.bounds[1..] {
            if end > first
                && (end == matrix.weight.rows || !(end - first).is_multiple_of(TILE_ROWS))
            {
                let rows = checkpoint.tensor(&matrix.weight).slice(first..end);
                unit.pieces.push(Piece { rows, dtype: matrix.dtype, offset: unit.bytes });
                unit.bytes += layout_of(matrix.dtype).matrix_bytes(end - first, matrix.weight.cols);
                first = end;
            }
        }
    }

    /// The unit of `item`, if it moves, and its offset there.
    pub fn place(&self, item: usize) -> Option<(usize, usize)> {
        *self.places.get(item)?
    }

    pub fn expert(&self, step: usize, expert: usize) -> usize {
        self.first_experts[step] + expert
    }

    pub fn steps(&self) -> usize {
        self.first_experts.len()
    }

    pub fn units(&self) -> usize {
        self.units.len()
    }

    pub fn bytes(&self, unit: usize) -> usize {
        self.units[unit].bytes
    }

    /// The stored bytes in the largest band.
    pub(super) fn longest_read(&self) -> usize {
        let first_band =
            |piece: &Piece| band_at(&piece.rows, piece.dtype, 0, BAND_BYTES).0.stored_bytes();
        self.units.iter().flat_map(|unit| &unit.pieces).map(first_band).max().unwrap_or(0)
    }

    /// The band of `unit` at `cursor`, and the cursor of the next if there is one.
    pub(super) fn band(&self, unit: usize, cursor: Cursor) -> (Band, Option<Cursor>) {
        let pieces = &self.units[unit].pieces;
        let Piece { rows, dtype, offset } = &pieces[cursor.piece];
        let (band, tiles) = band_at(rows, *dtype, cursor.row, BAND_BYTES);
        let end = cursor.row + band.rows();
        let next = match end < rows.rows() {
            true => Cursor { row: end, ..cursor },
            false => Cursor { piece: cursor.piece + 1, row: 0 },
        };
        let band =
            Band { rows: band, dtype: *dtype, tiles: offset + tiles.start..offset + tiles.end };
        (band, (next.piece < pieces.len()).then_some(next))
    }
}
