//! What the streamer moves: which matrices make up each unit, and where they lie within it.

use std::ops::Range;

use hotset_format::{Checkpoint, DType, Sectors, Step, Tensor};
use hotset_kernels::TILE_ROWS;
use hotset_plan::layout_of;

use super::state::Area;
use crate::{packer::band_at, shard::Item};

/// Bytes in one read: enough for a disk's full rate, and few enough to be packed from the cache.
const BAND_BYTES: usize = 1 << 20;
/// The same where nothing is packed, and so the cache does not matter.
const SECTORS_BYTES: usize = 4 << 20;

/// Units are numbered: first one for each step, then one for each expert.
pub(crate) struct Catalog {
    units: Vec<Unit>,
    /// For each item that moves, its unit and the offset of its tiles there.
    places: Vec<Option<(usize, usize)>>,
    /// For each step, the unit of its first expert.
    first_experts: Vec<usize>,
}

#[derive(Default)]
struct Unit {
    pieces: Vec<Piece>,
    bytes: usize,
    /// Its matrices, if it goes through the ring as they are stored.
    stored: Vec<Stored>,
}

/// A matrix that is left for its workers to pack.
pub(crate) struct Stored {
    pub item: usize,
    pub sectors: Sectors,
    pub dtype: DType,
    /// Where it lies within its unit.
    pub bytes: Range<usize>,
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
    /// A row, or a byte of what is stored.
    within: usize,
}

/// One read, and where it goes within the unit.
pub(super) struct Band<'a> {
    pub source: Source<'a>,
    pub bytes: Range<usize>,
}

pub(super) enum Source<'a> {
    /// Rows to pack in this type.
    Rows(Tensor, DType),
    /// Sectors to take as they are, from this byte on.
    Sectors(&'a Sectors, usize),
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

    /// Has steps go through a ring of `capacity` bytes as they are stored, where their rows
    /// need no converting and lie together. Tiles that are read once are not worth writing out.
    pub fn leave_as_stored(&mut self, checkpoint: &Checkpoint, items: &[Item], capacity: usize) {
        let mut steps: Vec<_> = (0..self.steps()).map(|_| Some(Vec::<Stored>::new())).collect();
        for (item, place) in self.places.iter().enumerate() {
            let Some(step) = place.and_then(|(unit, _)| steps.get_mut(unit)) else { continue };
            let (matrix, dtype) = (items[item].matrix(), items[item].matrix().dtype);
            let rows = checkpoint.tensor(&matrix.weight);
            let is_compact = rows.stored_bytes() <= rows.rows() * dtype.row_bytes(rows.cols());
            let sectors = rows.sectors().filter(|_| rows.dtype() == dtype && is_compact);
            *step = step.take().zip(sectors).and_then(|(mut stored, sectors)| {
                let start = stored.last().map_or(0, |last| last.bytes.end);
                let end = start + sectors.bytes();
                stored.push(Stored { item, sectors, dtype, bytes: start..end });
                (end <= capacity).then_some(stored)
            });
        }
        for (unit, stored) in self.units.iter_mut().zip(steps) {
            unit.stored = stored.unwrap_or_default();
        }
    }

    /// The matrices of `unit` if it lies as it is stored in `area`, and otherwise none.
    pub(super) fn stored(&self, unit: usize, area: Area) -> &[Stored] {
        if area == Area::Ring { &self.units[unit].stored } else { &[] }
    }

    /// What `unit` takes of `area`.
    pub(super) fn bytes_in(&self, unit: usize, area: Area) -> usize {
        self.stored(unit, area).last().map_or(self.bytes(unit), |last| last.bytes.end)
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
    pub(super) fn band(
        &self,
        unit: usize,
        area: Area,
        cursor: Cursor,
    ) -> (Band<'_>, Option<Cursor>) {
        let (stored, pieces) = (self.stored(unit, area), &self.units[unit].pieces);
        let (band, end, len, count) = match stored.get(cursor.piece) {
            Some(Stored { sectors, bytes, .. }) => {
                let end = bytes.len().min(cursor.within + SECTORS_BYTES);
                let (source, len) = (Source::Sectors(sectors, cursor.within), bytes.len());
                (
                    Band { source, bytes: bytes.start + cursor.within..bytes.start + end },
                    end,
                    len,
                    stored.len(),
                )
            }
            None => {
                let Piece { rows, dtype, offset } = &pieces[cursor.piece];
                let (own, tiles) = band_at(rows, *dtype, cursor.within, BAND_BYTES);
                let (end, bytes) =
                    (cursor.within + own.rows(), offset + tiles.start..offset + tiles.end);
                (Band { source: Source::Rows(own, *dtype), bytes }, end, rows.rows(), pieces.len())
            }
        };
        let next = match end < len {
            true => Cursor { within: end, ..cursor },
            false => Cursor { piece: cursor.piece + 1, within: 0 },
        };
        (band, (next.piece < count).then_some(next))
    }
}
