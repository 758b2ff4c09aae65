//! How a matrix lies in memory.
//!
//! A tile is 16 rows, interleaved so that each 32-bit lane of a 64-byte line belongs to one row.
//! A float tile lists its columns in order (bf16 in pairs). A block tile is a run of spans of up
//! to 256 columns: a header of scales, then for each block of 32 columns one line per bit of code.

use crate::CACHE_LINE;

/// Rows in a tile.
pub const TILE_ROWS: usize = 16;
/// Columns that share an activation scale.
pub const BLOCK: usize = 32;

/// Blocks under one header.
pub(crate) const SPAN: usize = 8;
/// Bytes of one 16-bit value for each row.
pub(crate) const HALVES: usize = 2 * TILE_ROWS;

/// How the weights of a tile are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of a single.
    BF16,
    /// Small integers with shared scales.
    Blocks(Blocks),
}

/// What a code stands for, before scaling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The code less this zero point.
    Offset(u8),
    /// This table's entry for a 4-bit code.
    Table(&'static [i8; 16]),
}

/// How scales, and minimums where there are any, are shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// An f16 for each block.
    Half,
    /// A bf16 for each block.
    Brain,
    /// An f16 for each 256 columns, times an `i8` for each group of this many.
    Nested(usize),
}

/// A block layout that has a kernel. A weight is `scale * level + minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub(crate) index: usize,
    pub(crate) levels: Levels,
}

/// What a kernel is specialized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    pub bits: u32,
    pub scaling: Scaling,
    pub mins: bool,
    pub table: bool,
}

const fn form(bits: u32, scaling: Scaling, mins: bool) -> Form {
    Form { bits, scaling, mins, table: false }
}

const fn table(scaling: Scaling) -> Form {
    Form { bits: 4, scaling, mins: false, table: true }
}

pub(crate) const FORMS: [Form; 13] = [
    form(4, Scaling::Half, false),
    form(5, Scaling::Half, false),
    form(8, Scaling::Half, false),
    form(4, Scaling::Half, true),
    form(5, Scaling::Half, true),
    form(2, Scaling::Nested(16), true),
    form(3, Scaling::Nested(16), false),
    form(4, Scaling::Nested(32), true),
    form(5, Scaling::Nested(32), true),
    form(6, Scaling::Nested(16), false),
    table(Scaling::Half),
    table(Scaling::Brain),
    table(Scaling::Nested(32)),
];

/// For each form, the bytes in a span of each number of blocks.
static SPAN_BYTES: [[usize; SPAN + 1]; FORMS.len()] = {
    let (mut table, mut at) = ([[0; SPAN + 1]; FORMS.len()], 0);
    while at < FORMS.len() * (SPAN + 1) {
        let (form, blocks) = (at / (SPAN + 1), at % (SPAN + 1));
        table[form][blocks] = FORMS[form].span_bytes(blocks);
        at += 1;
    }
    table
};

/// Evaluates `$body` with the constant `$form` as the index in [`FORMS`] of `$blocks`.
macro_rules! with_form {
    ($blocks:expr, |$form:ident| $body:expr) => {
        with_form!($blocks, $form, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($blocks:expr, $form:ident, $body:expr, $($index:literal)*) => {
        match $blocks.index {
            $($index => {
                const $form: usize = $index;
                $body
            })*
            _ => unreachable!("`Blocks::new` takes its index from `FORMS`"),
        }
    };
}
pub(crate) use with_form;

/// Where one bit field of four columns' codes lies within a block.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub line: usize,
    /// Position within each stored byte.
    pub shift: u32,
    /// Position within the code.
    pub place: u32,
    /// The field's bits in each byte of a lane, at position zero.
    pub mask: u32,
}

impl Form {
    /// Columns under one scale.
    pub const fn group(self) -> usize {
        match self.scaling {
            Scaling::Nested(group) => group,
            _ => BLOCK,
        }
    }

    pub const fn nested(self) -> bool {
        matches!(self.scaling, Scaling::Nested(_))
    }

    /// Whether a block is one run of 4-bit numbers.
    pub const fn plain_nibbles(self) -> bool {
        self.bits == 4 && !self.table && self.group() == BLOCK
    }

    /// Codes split into at most two fields, each a power of two wide, so that none crosses a byte.
    pub const fn fields(self) -> usize {
        self.bits.count_ones() as usize
    }

    /// Field `index` of columns `4 * quad..4 * quad + 4`.
    #[inline(always)]
    pub const fn field(self, index: usize, quad: usize) -> Field {
        let low = 1 << self.bits.ilog2();
        let (place, width) = if index == 0 { (0, low) } else { (low, self.bits - low) };
        let bit = quad as u32 * width;
        let mask = ((1 << width) - 1) * 0x0101_0101;
        Field { line: (place + bit / 8) as usize, shift: bit % 8, place, mask }
    }

    /// Where the header holds the 16-bit scales for `block`. Their minimums follow.
    #[inline(always)]
    pub const fn scale_offset(self, block: usize) -> usize {
        if self.nested() { 0 } else { block * HALVES * (1 + self.mins as usize) }
    }

    /// Where a nested header holds the 8-bit scales for `group`. Their minimums follow.
    #[inline(always)]
    pub const fn group_offset(self, group: usize) -> usize {
        (HALVES + group * TILE_ROWS) * (1 + self.mins as usize)
    }

    #[inline(always)]
    pub const fn header_bytes(self, blocks: usize) -> usize {
        let end = if self.nested() {
            self.group_offset(blocks * BLOCK / self.group())
        } else {
            self.scale_offset(blocks)
        };
        end.next_multiple_of(CACHE_LINE)
    }

    pub const fn code_bytes(self) -> usize {
        self.bits as usize * CACHE_LINE
    }

    #[inline(always)]
    pub const fn span_bytes(self, blocks: usize) -> usize {
        if blocks == 0 { 0 } else { self.header_bytes(blocks) + blocks * self.code_bytes() }
    }
}

impl Blocks {
    /// The layout with these properties, if it has a kernel. Codes of 8 bits need a zero point of
    /// 128, and codes with minimums one of 0.
    pub fn new(bits: u32, levels: Levels, scaling: Scaling, mins: bool) -> Option<Self> {
        let wanted = Form { bits, scaling, mins, table: matches!(levels, Levels::Table(_)) };
        let index = FORMS.iter().position(|form| *form == wanted)?;
        let allowed =
            (bits < 8 || levels == Levels::Offset(128)) && (!mins || levels == Levels::Offset(0));
        allowed.then_some(Self { index, levels })
    }

    pub(crate) fn form(self) -> Form {
        FORMS[self.index]
    }

    /// Table entries are multiplied as unsigned bytes about 128.
    pub(crate) fn zero_point(self) -> i32 {
        match self.levels {
            Levels::Offset(zero) => zero.into(),
            Levels::Table(_) => 128,
        }
    }
}

impl Layout {
    /// Bytes in a tile of `cols` columns: a whole number of cache lines.
    #[inline]
    pub fn tile_bytes(self, cols: usize) -> usize {
        match self {
            Self::F32 => cols.next_multiple_of(2) * CACHE_LINE,
            Self::F16 | Self::BF16 => cols.div_ceil(2) * CACHE_LINE,
            Self::Blocks(blocks) => {
                let (spans, count) = (&SPAN_BYTES[blocks.index], cols.div_ceil(BLOCK));
                count / SPAN * spans[SPAN] + spans[count % SPAN]
            }
        }
    }

    /// Bytes in the tiles that hold `rows` rows.
    #[inline]
    pub fn matrix_bytes(self, rows: usize, cols: usize) -> usize {
        rows.div_ceil(TILE_ROWS) * self.tile_bytes(cols)
    }
}

/// Consecutive tiles of one matrix. They are read fastest when aligned to a cache line.
#[derive(Clone, Copy, Debug)]
pub struct Tiles<'a> {
    pub(crate) layout: Layout,
    pub(crate) cols: usize,
    pub(crate) bytes: &'a [u8],
    pub(crate) lookahead: usize,
}

impl<'a> Tiles<'a> {
    /// The lookahead that suits weights in the L3 cache, and the default.
    pub const CACHE_LOOKAHEAD: usize = 3 << 10;
    /// The lookahead that suits weights of which some come from DRAM.
    pub const RAM_LOOKAHEAD: usize = 16 << 10;

    /// Views `bytes`, which [`crate::Kernels::pack`] filled.
    #[inline]
    pub fn new(layout: Layout, cols: usize, bytes: &'a [u8]) -> Self {
        Self { layout, cols, bytes, lookahead: Self::CACHE_LOOKAHEAD }
    }

    /// Has a product prefetch this many bytes ahead. It does so past the last tile too, so lay
    /// matrices out in their order of use.
    #[inline]
    pub fn with_lookahead(self, lookahead: usize) -> Self {
        Self { lookahead, ..self }
    }
}
