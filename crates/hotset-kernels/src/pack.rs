//! Rows into tiles.

use crate::{
    BLOCK, CACHE_LINE, Kernels, Layout, Scaling, TILE_ROWS,
    layout::{FORMS, Form, HALVES, SPAN, with_form},
    simd::Simd,
};

/// The rows of one tile, ready to pack. Where there are fewer than [`TILE_ROWS`], the rest are zero.
#[derive(Clone, Copy, Debug)]
pub enum Rows<'a> {
    /// Little-endian values of the layout's float type.
    Floats(&'a [&'a [u8]]),
    /// The parts of block-quantized rows.
    Codes(&'a [Codes<'a>]),
    /// Whole blocks, each an f16 scale and then its codes: 32 signed bytes, or 16 bytes of which
    /// the `i`th holds columns `i` and `i + 16`. For layouts of 8 or 4 bits with no more to them.
    Plain(&'a [&'a [u8]]),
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

impl Kernels {
    /// Writes `rows` of `cols` columns into `tile`. Every instruction set gives the same tile.
    pub fn pack(self, layout: Layout, cols: usize, rows: Rows<'_>, tile: &mut [u8]) {
        assert!(tile.len() == layout.tile_bytes(cols));
        match (layout, rows) {
            (Layout::Blocks(blocks), Rows::Codes(rows)) => with_form!(blocks, |FORM| {
                let blocks = cols.div_ceil(BLOCK);
                pack_headers::<FORM>(blocks, rows, tile);
                let rows = padded(rows, |row| &row.codes[..blocks * BLOCK]);
                dispatch!(self, |s| pack_codes::<_, FORM>(s, blocks, &rows, tile))
            }),
            (Layout::Blocks(blocks), Rows::Plain(rows)) => {
                let (form, blocks) = (blocks.form(), cols.div_ceil(BLOCK));
                assert!(form.scaling == Scaling::Half && !form.mins);
                let rows = padded(rows, |row| &row[..blocks * plain_block_bytes(form.bits)]);
                match form.bits {
                    4 => dispatch!(self, |s| pack_plain::<_, 4>(s, blocks, &rows, tile)),
                    8 => dispatch!(self, |s| pack_plain::<_, 8>(s, blocks, &rows, tile)),
                    _ => panic!("plain blocks have 4 or 8 bits"),
                }
            }
            (Layout::F32 | Layout::F16 | Layout::BF16, Rows::Floats(rows)) => {
                let rows =
                    padded(rows, |row| &row[..cols * if layout == Layout::F32 { 4 } else { 2 }]);
                dispatch!(self, |s| pack_floats(s, layout == Layout::F16, &rows, tile))
            }
            _ => panic!("the rows are not of this layout"),
        }
    }
}

fn padded<'a, T>(rows: &'a [T], bytes: impl Fn(&'a T) -> &'a [u8]) -> [&'a [u8]; TILE_ROWS] {
    assert!(rows.len() <= TILE_ROWS);
    std::array::from_fn(|lane| rows.get(lane).map_or(&[][..], &bytes))
}

/// The 16 words from byte `at` of the rows, a vector for each word. Past a row's end they are zero.
#[inline(always)]
fn words_at<S: Simd>(s: S, rows: &[&[u8]; TILE_ROWS], at: usize) -> [S::I; TILE_ROWS] {
    let mut lines = [s.splat_int(0); TILE_ROWS];
    unrolled!(half < 2, {
        unrolled!(lane < TILE_ROWS / 2, {
            let lane = half % 2 * TILE_ROWS / 2 + lane;
            let rest = rows[lane].get(at..).unwrap_or_default();
            if let Some(whole) = rest.first_chunk() {
                lines[lane] = s.load_int(whole);
            } else if !rest.is_empty() {
                lines[lane] = s.load_int(&short_line(rest));
            }
        });
    });
    s.transpose(lines)
}

#[cold]
fn short_line(bytes: &[u8]) -> [u8; CACHE_LINE] {
    let mut line = [0; CACHE_LINE];
    line[..bytes.len()].copy_from_slice(bytes);
    line
}

/// With `apart`, each word is two columns that do not share a lane.
#[inline(always)]
fn pack_floats<S: Simd>(s: S, apart: bool, rows: &[&[u8]; TILE_ROWS], tile: &mut [u8]) {
    for (index, lines) in tile.as_chunks_mut::<CACHE_LINE>().0.chunks_mut(TILE_ROWS).enumerate() {
        let words = words_at(s, rows, index * CACHE_LINE);
        unrolled!(half < 2, {
            unrolled!(at < TILE_ROWS / 2, {
                let at = half % 2 * TILE_ROWS / 2 + at;
                match lines.get_mut(at) {
                    Some(line) if apart => {
                        let halves = line.as_chunks_mut::<HALVES>().0;
                        s.narrow_u16(s.and(words[at], s.splat_int(0xffff)), &mut halves[0]);
                        s.narrow_u16(s.shr(words[at], 16), &mut halves[1]);
                    }
                    Some(line) => s.store_int(words[at], line),
                    None => {}
                }
            });
        });
    }
}

const fn plain_block_bytes(bits: u32) -> usize {
    2 + BLOCK * bits as usize / 8
}

/// Takes the blocks apart only once each row is in its lane, so that it is done for 16 at a time.
#[inline(always)]
fn pack_plain<S: Simd, const BITS: u32>(
    s: S,
    blocks: usize,
    rows: &[&[u8]; TILE_ROWS],
    tile: &mut [u8],
) {
    let form = Form { bits: BITS, scaling: Scaling::Half, mins: false, table: false };
    // A window is one word and then a line.
    let (block_bytes, together) =
        (plain_block_bytes(BITS), (4 + CACHE_LINE) / plain_block_bytes(BITS));
    for first in (0..blocks).step_by(together) {
        // The last window overlaps the one before, since a short one is slow.
        let first = first.min(blocks.saturating_sub(together));
        let mut starts = [[0; 4]; TILE_ROWS];
        for (start, row) in starts.iter_mut().zip(rows) {
            *start = row
                .get(first * block_bytes..)
                .and_then(<[u8]>::first_chunk)
                .copied()
                .unwrap_or_default();
        }
        let mut window = [s.load_int(&bytemuck::cast(starts)); 1 + TILE_ROWS];
        window[1..].copy_from_slice(&words_at(s, rows, first * block_bytes + 4));
        unrolled!(within < (4 + CACHE_LINE) / plain_block_bytes(BITS), {
            let (block, at) = (first + within, within * block_bytes);
            if block < blocks {
                let count = SPAN.min(blocks - block / SPAN * SPAN);
                let span = &mut tile[block / SPAN * form.span_bytes(SPAN)..];
                let (header, codes) = span.split_at_mut(form.header_bytes(count));
                let halves = &mut header.as_chunks_mut::<HALVES>().0[block % SPAN..];
                s.narrow_u16(s.and(word_in(s, &window, at), s.splat_int(0xffff)), &mut halves[0]);
                if block + 1 == blocks {
                    halves[1..].fill([0; HALVES]);
                }
                let lines =
                    &mut codes.as_chunks_mut().0[block % SPAN * BITS as usize..][..BITS as usize];
                unrolled!(line < BITS as usize, {
                    s.store_int(plain_line::<S, BITS>(s, &window, at + 2, line), &mut lines[line]);
                });
            }
        });
    }
}

/// The word at byte `at` of `window`, which is even.
#[inline(always)]
fn word_in<S: Simd>(s: S, window: &[S::I], at: usize) -> S::I {
    match at % 4 {
        0 => window[at / 4],
        _ => s.or(s.shr(window[at / 4], 16), s.shl(window[at / 4 + 1], 16)),
    }
}

/// A line of the block whose codes start at byte `at` of `window`.
#[inline(always)]
fn plain_line<S: Simd, const BITS: u32>(s: S, window: &[S::I], at: usize, line: usize) -> S::I {
    if BITS == 8 {
        return s
            .xor(word_in(s, window, at + 4 * line), s.splat_int(i32::from_ne_bytes([0x80; 4])));
    }
    let (at, shift, nibbles) = (at + line % 2 * 8, line as u32 / 2 * 4, s.splat_int(0x0f0f_0f0f));
    let low = s.and(s.shr(word_in(s, window, at), shift), nibbles);
    let high = s.and(s.shr(word_in(s, window, at + 4), shift), nibbles);
    s.or(low, s.shl(high, 4))
}

const LONGEST_HEADER: usize = 9 * CACHE_LINE;

fn pack_headers<const FORM: usize>(blocks: usize, rows: &[Codes<'_>], tile: &mut [u8]) {
    let form = const { FORMS[FORM] };
    for (index, span) in tile.chunks_mut(form.span_bytes(SPAN)).enumerate() {
        let count = SPAN.min(blocks - index * SPAN);
        let mut header = [0; LONGEST_HEADER];
        let scales =
            if form.nested() { index..index + 1 } else { index * SPAN..index * SPAN + count };
        let groups =
            index * SPAN * BLOCK / form.group()..(index * SPAN + count) * BLOCK / form.group();
        for (lane, row) in rows.iter().enumerate().take(TILE_ROWS) {
            for (which, halves) in
                [row.scales, row.mins].into_iter().enumerate().take(1 + form.mins as usize)
            {
                for (block, half) in halves[scales.clone()].iter().enumerate().take(SPAN) {
                    let at = form.scale_offset(block) + which * HALVES + 2 * lane;
                    header[at..][..2].copy_from_slice(&half.to_ne_bytes());
                }
            }
            let nested = [row.group_scales, row.group_mins].into_iter().enumerate();
            for (which, multiples) in nested.take(form.nested() as usize * (1 + form.mins as usize))
            {
                for (group, multiple) in multiples[groups.clone()].iter().enumerate() {
                    header[form.group_offset(group) + which * TILE_ROWS + lane] = *multiple as u8;
                }
            }
        }
        span[..form.header_bytes(count)].copy_from_slice(&header[..form.header_bytes(count)]);
    }
}

#[inline(always)]
fn pack_codes<S: Simd, const FORM: usize>(
    s: S,
    blocks: usize,
    rows: &[&[u8]; TILE_ROWS],
    tile: &mut [u8],
) {
    let form = const { FORMS[FORM] };
    for (index, span) in tile.chunks_mut(form.span_bytes(SPAN)).enumerate() {
        let codes = &mut span[form.header_bytes(SPAN.min(blocks - index * SPAN))..];
        for (pair, out) in codes.chunks_mut(2 * form.code_bytes()).enumerate() {
            let quads = words_at(s, rows, (index * SPAN + 2 * pair) * BLOCK);
            unrolled!(block < 2, {
                let mut lines = [s.splat_int(0); 8];
                unrolled!(quad < BLOCK / 4, {
                    unrolled!(index < FORMS[FORM].fields(), {
                        let field = form.field(index, quad);
                        let bits = s.shr(quads[block % 2 * BLOCK / 4 + quad], field.place);
                        let bits = s.shl(s.and(bits, s.splat_int(field.mask as i32)), field.shift);
                        lines[field.line] = s.or(lines[field.line], bits);
                    });
                });
                if let Some(out) = out.chunks_exact_mut(form.code_bytes()).nth(block) {
                    unrolled!(line < FORMS[FORM].bits, {
                        s.store_int(lines[line], &mut out.as_chunks_mut().0[line]);
                    });
                }
            });
        }
    }
}
