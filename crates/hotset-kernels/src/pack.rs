//! Rows into tiles.

use crate::{
    BLOCK, CACHE_LINE, Layout, TILE_ROWS,
    layout::{FORMS, HALVES, SPAN, with_form},
};

/// One row of weights, ready to pack.
#[derive(Clone, Copy, Debug)]
pub enum Row<'a> {
    /// Little-endian values of the layout's float type.
    Floats(&'a [u8]),
    /// The parts of a block-quantized row.
    Codes(Codes<'a>),
}

/// A block-quantized row, padded to whole blocks. Parts that its layout lacks are ignored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Codes<'a> {
    /// One unsigned code for each column.
    pub codes: &'a [u8],
    /// The bits of each 16-bit scale.
    pub scales: &'a [u16],
    /// The bits of each 16-bit minimum.
    pub mins: &'a [u16],
    /// For nested scaling, each group's multiple of the scale.
    pub group_scales: &'a [i8],
    /// For nested scaling, each group's multiple of the minimum.
    pub group_mins: &'a [i8],
}

impl Layout {
    /// Writes `row` into `lane` of `tile`. Padding is left alone, so start from a zeroed tile.
    pub fn pack_row(self, cols: usize, row: Row<'_>, tile: &mut [u8], lane: usize) {
        assert!(lane < TILE_ROWS && tile.len() == self.tile_bytes(cols));
        match (self, row) {
            (Self::F32, Row::Floats(row)) => scatter::<4>(&row[..4 * cols], tile, lane),
            (Self::F16, Row::Floats(row)) => scatter::<2>(&row[..2 * cols], tile, lane),
            (Self::BF16, Row::Floats(row)) => scatter::<4>(&row[..2 * cols], tile, lane),
            (Self::Blocks(blocks), Row::Codes(row)) => {
                with_form!(blocks, |FORM| pack_codes::<FORM>(cols.div_ceil(BLOCK), row, tile, lane))
            }
            _ => panic!("the row is not of this layout"),
        }
    }
}

/// Deals `row` out in units of `UNIT` bytes, one to every sixteenth place.
fn scatter<const UNIT: usize>(row: &[u8], tile: &mut [u8], lane: usize) {
    let (units, tail) = row.as_chunks::<UNIT>();
    let lines = tile.as_chunks_mut::<UNIT>().0.as_chunks_mut::<TILE_ROWS>().0;
    for (line, unit) in lines.iter_mut().zip(units) {
        line[lane] = *unit;
    }
    if !tail.is_empty() {
        lines[units.len()][lane][..tail.len()].copy_from_slice(tail);
    }
}

fn pack_codes<const FORM: usize>(blocks: usize, row: Codes<'_>, tile: &mut [u8], lane: usize) {
    let form = const { FORMS[FORM] };
    let spans = row.codes.as_chunks::<BLOCK>().0[..blocks].chunks(SPAN);
    for (index, (span, out)) in spans.zip(tile.chunks_mut(form.span_bytes(SPAN))).enumerate() {
        let (header, lines) = out.split_at_mut(form.header_bytes(span.len()));

        let (first, count) = if form.nested() { (index, 1) } else { (index * SPAN, span.len()) };
        for (block, scale) in (first..first + count).enumerate() {
            let at = form.scale_offset(block) + 2 * lane;
            header[at..][..2].copy_from_slice(&row.scales[scale].to_ne_bytes());
            if form.mins {
                header[at + HALVES..][..2].copy_from_slice(&row.mins[scale].to_ne_bytes());
            }
        }
        if form.nested() {
            let first = index * SPAN * BLOCK / form.group();
            for group in 0..span.len() * BLOCK / form.group() {
                let at = form.group_offset(group) + lane;
                header[at] = row.group_scales[first + group] as u8;
                if form.mins {
                    header[at + TILE_ROWS] = row.group_mins[first + group] as u8;
                }
            }
        }

        for (codes, out) in span.iter().zip(lines.chunks_exact_mut(form.code_bytes())) {
            let mut words = [0; 8];
            for (quad, codes) in codes.as_chunks::<4>().0.iter().enumerate() {
                for index in 0..form.fields() {
                    let field = form.field(index, quad);
                    let bits = u32::from_le_bytes(*codes) >> field.place & field.mask;
                    words[field.line] |= bits << field.shift;
                }
            }
            for (line, word) in out.as_chunks_mut::<CACHE_LINE>().0.iter_mut().zip(words) {
                line.as_chunks_mut().0[lane] = word.to_le_bytes();
            }
        }
    }
}
