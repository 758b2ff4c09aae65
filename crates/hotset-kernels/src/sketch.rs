//! Rows rounded to four bits, which is enough to rule most of a head out.
//!
//! Tiles come in pairs that take turns, so that one stream of memory feeds two sums. A tile starts
//! with columns of f16: first some side columns, which are multiplied as they are, and then a scale
//! for each group. Its lines of codes follow. A lane of a line holds four columns in its low
//! nibbles, and the next four in its high ones.
//!
//! Where any bytes can be multiplied, a high nibble is not masked out: the whole byte is its code,
//! in sixteenths of a step, and the rounding allows for that. So a sketch suits one instruction set.

use bytemuck::cast_slice_mut;

use crate::{
    BLOCK, CACHE_LINE, Kernels, TILE_ROWS,
    encode::SMALLEST_PEAK,
    layout::HALVES,
    simd::{LANES, Simd},
};

/// One value for each row of a tile.
pub type Column = [f32; TILE_ROWS];

/// Lines of codes in a block of one tile.
pub(crate) const BLOCK_LINES: usize = BLOCK / 8;

/// The shape of rounded rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sketch {
    /// The columns that are rounded.
    pub cols: usize,
    /// The side columns.
    pub sides: usize,
    /// Whether a row is one group. That loses about 11% of its length, where a group for each
    /// block loses 9%, but has fewer bytes and less arithmetic.
    pub one_group: bool,
}

impl Sketch {
    /// Rows in a pair of tiles.
    pub const ROWS: usize = 2 * TILE_ROWS;

    /// Bytes in the pairs of tiles that hold `rows` rows.
    #[inline]
    pub fn bytes(self, rows: usize) -> usize {
        let lines = self.header_lines() + 2 * BLOCK_LINES * self.cols.div_ceil(BLOCK);
        rows.div_ceil(Self::ROWS) * lines * CACHE_LINE
    }

    /// Words in an encoded input: a factor for each side column, and then the groups.
    #[inline]
    pub fn encoded_len(self) -> usize {
        self.sides + self.groups().0 * self.group_words()
    }

    /// How many groups there are, and how many blocks in each.
    #[inline(always)]
    pub(crate) fn groups(self) -> (usize, usize) {
        let blocks = self.cols.div_ceil(BLOCK);
        if self.one_group { (1, blocks) } else { (blocks, 1) }
    }

    #[inline(always)]
    pub(crate) fn header_lines(self) -> usize {
        self.sides + self.groups().0
    }

    /// A group of an input is its bytes, the offset that the zero points make, its scale, and a
    /// sixteenth of that.
    #[inline(always)]
    fn group_words(self) -> usize {
        self.groups().1 * BLOCK / 4 + 3
    }
}

/// The code of zero in a low nibble and in a high one, in steps.
const fn zero_points<S: Simd>() -> [f32; 2] {
    [8.0, if S::NATIVE_DOT { 8.25 } else { 8.0 }]
}

impl Kernels {
    /// The length of each row of a tile.
    pub fn row_lengths(self, columns: &[Column]) -> Column {
        dispatch!(self, |s| {
            let mut squares = s.zero();
            for column in columns {
                squares = s.fma(s.load(column), s.load(column), squares);
            }
            roots(s, squares)
        })
    }

    /// Rounds some rows into `tile` 0 or 1 of `pair`, and returns the length of what each lost.
    pub fn sketch_rows(
        self,
        shape: Sketch,
        columns: &[Column],
        (pair, tile): (&mut [u8], usize),
    ) -> Column {
        assert!(columns.len() == shape.cols && pair.len() == shape.bytes(Sketch::ROWS));
        with_byte_dots!(self, |s| vectorize!(s, round_rows(s, shape, columns, (pair, tile))))
    }

    /// Writes the side columns of that tile, and leaves in `sides` what their rounding lost.
    pub fn sketch_sides(self, sides: &mut [Column], (pair, tile): (&mut [u8], usize)) {
        let halves = pair.as_chunks_mut().0[tile..2 * sides.len()].iter_mut().step_by(2);
        dispatch!(self, |s| {
            for (side, halves) in sides.iter_mut().zip(halves) {
                s.store_f16(s.load(side), halves);
                s.store(s.sub(s.load(side), s.load_f16(halves)), side);
            }
        })
    }

    /// Encodes `x`, and the `factors` of the side columns, for [`Self::multiply_sketch`]. Leaves in
    /// `x` what its rounding lost.
    pub fn encode_for_sketch(self, shape: Sketch, factors: &[f32], x: &mut [f32], out: &mut [u32]) {
        assert!(x.len() == shape.cols && out.len() == shape.encoded_len());
        let (sides, groups) = out.split_at_mut(shape.sides);
        cast_slice_mut(sides).copy_from_slice(factors);
        let groups =
            x.chunks_mut(shape.groups().1 * BLOCK).zip(groups.chunks_mut(shape.group_words()));
        with_byte_dots!(self, |s| vectorize!(s, {
            for (x, out) in groups {
                encode_group(s, x, out);
            }
        }))
    }
}

#[inline(always)]
fn roots<S: Simd>(s: S, squares: S::F) -> Column {
    let mut lanes = [0.0; TILE_ROWS];
    s.store(squares, &mut lanes);
    lanes.map(f32::sqrt)
}

/// Clipping the largest value a little makes the steps finer for the rest, the more so if they are many.
#[inline(always)]
fn step_for<S: Simd>(s: S, columns: &[Column]) -> S::F {
    let (mut highest, mut lowest) = (s.zero(), s.zero());
    for column in columns {
        highest = s.max(s.load(column), highest);
        lowest = s.max(s.sub(s.zero(), s.load(column)), lowest);
    }
    let peak = s.where_less(highest, lowest, s.sub(s.zero(), lowest), highest);
    s.mul(peak, s.splat(if columns.len() > BLOCK { -1.0 / 8.8 } else { -1.0 / 8.3 }))
}

#[inline(always)]
fn round_rows<S: Simd>(
    s: S,
    shape: Sketch,
    columns: &[Column],
    (pair, tile): (&mut [u8], usize),
) -> Column {
    let (header, lines) = pair.split_at_mut(shape.header_lines() * CACHE_LINE);
    let scales = header.as_chunks_mut::<HALVES>().0[2 * shape.sides + tile..].iter_mut().step_by(2);
    let (blocks, mut squares) = (shape.groups().1, s.zero());
    let groups = lines
        .as_chunks_mut::<CACHE_LINE>()
        .0
        .as_chunks_mut::<2>()
        .0
        .chunks_mut(blocks * BLOCK_LINES);
    for ((columns, lines), halves) in columns.chunks(blocks * BLOCK).zip(groups).zip(scales) {
        s.store_f16(step_for(s, columns), halves);
        let step = s.load_f16(halves);
        let inverse = s.div(s.splat(1.0), step);
        for (first, line) in (0..).step_by(8).zip(lines) {
            let (mut codes, mut own) = (s.splat_int(0), s.zero());
            unrolled!(byte < 4, {
                let mut given = s.zero();
                for nibble in 0..2 {
                    if let Some(column) = columns.get(first + 4 * nibble + byte) {
                        let zero = s.sub(s.splat(zero_points::<S>()[nibble]), given);
                        // A step of zero may give NaN here, which becomes a code of zero.
                        let level = s.max(s.fma(s.load(column), inverse, zero), s.zero());
                        let code =
                            s.round(s.where_less(level, s.splat(15.0), level, s.splat(15.0)));
                        codes = s.or(codes, s.shl(code, (8 * byte + 4 * nibble) as u32));
                        let lost = s.fma(s.sub(zero, s.float(code)), step, s.load(column));
                        own = s.fma(lost, lost, own);
                        if S::NATIVE_DOT {
                            given = s.mul(s.float(code), s.splat(1.0 / 16.0));
                        }
                    }
                }
            });
            squares = s.add(squares, own);
            s.store_int(codes, &mut line[tile]);
        }
    }
    roots(s, squares)
}

#[inline(always)]
fn encode_group<S: Simd>(s: S, x: &mut [f32], out: &mut [u32]) {
    let (quads, floats) = out.split_last_chunk_mut::<3>().expect("a group ends with these");
    let mut peaks = s.splat_int(SMALLEST_PEAK);
    for values in x.chunks(LANES) {
        peaks = s.max_int(peaks, s.magnitude(s.load(values)));
    }
    let peak = f32::from_bits(s.largest_int(peaks) as u32);
    let (scale, inverse) = (peak * (1.0 / 127.0), s.splat(127.0 / peak));
    let zeros =
        s.load(&std::array::from_fn::<_, LANES, _>(|lane| zero_points::<S>()[lane / 4 % 2]));
    let mut offsets = s.zero();
    quads.fill(0);
    for (values, bytes) in x.chunks_mut(LANES).zip(cast_slice_mut(quads)) {
        let integers = s.round(s.mul(s.load(values), inverse));
        s.narrow_i8(integers, bytes);
        s.store(s.fma(s.float(integers), s.splat(-scale), s.load(values)), values);
        offsets = s.fma(s.float(integers), zeros, offsets);
    }
    *floats = [-scale * s.sum(offsets), scale, scale / 16.0].map(f32::to_bits);
}
