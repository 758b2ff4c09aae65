//! The types that weights are stored in. The block formats are ggml's.

use std::{fmt, str::FromStr};

use crate::{Error, Result, error::unsupported};

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs, non_camel_case_types)]
pub enum DType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

/// What a code stands for, before scaling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The code less this zero point.
    Offset(u8),
    /// This table's entry.
    Table(&'static [i8; 16]),
}

/// What all block formats have in common: a weight is `scale * level(code) + minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockForm {
    /// Bits in a code.
    pub bits: u32,
    /// What codes stand for.
    pub levels: Levels,
    /// For blocks of 256, the columns that share an integer multiple of the block's scale.
    pub group: Option<usize>,
    /// Whether there are minimums.
    pub mins: bool,
    /// Whether scales are bf16, not f16.
    pub bf16_scales: bool,
}

const NONLINEAR: Levels =
    Levels::Table(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice each 4-bit float.
const FP4: Levels = Levels::Table(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

/// Each type with its name, its number in GGUF, and the values and bytes in a block.
const TYPES: [(DType, &str, u32, usize, usize); 16] = [
    (DType::F32, "f32", 0, 1, 4),
    (DType::F16, "f16", 1, 1, 2),
    (DType::BF16, "bf16", 30, 1, 2),
    (DType::Q8_0, "q8_0", 8, 32, 34),
    (DType::Q4_0, "q4_0", 2, 32, 18),
    (DType::Q4_1, "q4_1", 3, 32, 20),
    (DType::Q5_0, "q5_0", 6, 32, 22),
    (DType::Q5_1, "q5_1", 7, 32, 24),
    (DType::Q2_K, "q2_k", 10, 256, 84),
    (DType::Q3_K, "q3_k", 11, 256, 110),
    (DType::Q4_K, "q4_k", 12, 256, 144),
    (DType::Q5_K, "q5_k", 13, 256, 176),
    (DType::Q6_K, "q6_k", 14, 256, 210),
    (DType::IQ4_NL, "iq4_nl", 20, 32, 18),
    (DType::IQ4_XS, "iq4_xs", 23, 256, 136),
    (DType::MXFP4, "mxfp4", 39, 32, 17),
];

/// The other types of GGUF, so that a refusal can name them.
const UNREAD: [(u32, &str); 16] = [
    (9, "q8_1"),
    (15, "q8_k"),
    (16, "iq2_xxs"),
    (17, "iq2_xs"),
    (18, "iq3_xxs"),
    (19, "iq1_s"),
    (21, "iq3_s"),
    (22, "iq2_s"),
    (24, "i8"),
    (25, "i16"),
    (26, "i32"),
    (27, "i64"),
    (28, "f64"),
    (29, "iq1_m"),
    (34, "tq1_0"),
    (35, "tq2_0"),
];

impl DType {
    /// The types that weights can be converted to, largest first.
    pub const WRITABLE: [Self; 5] = [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0];

    /// Every type that can be read.
    pub fn all() -> impl Iterator<Item = Self> {
        TYPES.into_iter().map(|(dtype, ..)| dtype)
    }

    /// Values in a block; 1 for a float.
    #[inline]
    pub fn block_len(self) -> usize {
        TYPES[self as usize].3
    }

    #[inline]
    pub(crate) fn block_bytes(self) -> usize {
        TYPES[self as usize].4
    }

    /// Bytes in a row of `cols` values, padded to whole blocks.
    #[inline]
    pub fn row_bytes(self, cols: usize) -> usize {
        cols.div_ceil(self.block_len()) * self.block_bytes()
    }

    /// The structure of a block format; `None` for a float.
    pub fn block_form(self) -> Option<BlockForm> {
        use Levels::Offset;
        let (bits, levels, group, mins) = match self {
            Self::F32 | Self::F16 | Self::BF16 => return None,
            Self::Q8_0 => (8, Offset(128), None, false),
            Self::Q4_0 => (4, Offset(8), None, false),
            Self::Q4_1 => (4, Offset(0), None, true),
            Self::Q5_0 => (5, Offset(16), None, false),
            Self::Q5_1 => (5, Offset(0), None, true),
            Self::Q2_K => (2, Offset(0), Some(16), true),
            Self::Q3_K => (3, Offset(4), Some(16), false),
            Self::Q4_K => (4, Offset(0), Some(32), true),
            Self::Q5_K => (5, Offset(0), Some(32), true),
            Self::Q6_K => (6, Offset(32), Some(16), false),
            Self::IQ4_NL => (4, NONLINEAR, None, false),
            Self::IQ4_XS => (4, NONLINEAR, Some(32), false),
            Self::MXFP4 => (4, FP4, None, false),
        };
        Some(BlockForm { bits, levels, group, mins, bf16_scales: self == Self::MXFP4 })
    }

    pub(crate) fn gguf_id(self) -> u32 {
        TYPES[self as usize].2
    }

    pub(crate) fn from_gguf_id(id: u32) -> Result<Self> {
        Self::all().find(|dtype| dtype.gguf_id() == id).ok_or_else(|| {
            let name = UNREAD.iter().find(|(known, _)| *known == id);
            let name = name.map_or(format!("number {id}"), |(_, name)| name.to_string());
            unsupported!("tensor type {name} is not supported; use a file in {}", list(Self::all()))
        })
    }

    pub(crate) fn not_writable(name: impl fmt::Display) -> Error {
        unsupported!("cannot convert to `{name}`; choose from {}", list(Self::WRITABLE))
    }
}

fn list(dtypes: impl IntoIterator<Item = DType>) -> String {
    dtypes.into_iter().map(|dtype| dtype.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(TYPES[*self as usize].1)
    }
}

/// Reads the name of a type in [`DType::WRITABLE`].
impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let named = |dtype: &Self| dtype.to_string().eq_ignore_ascii_case(name);
        Self::WRITABLE.into_iter().find(named).ok_or_else(|| Self::not_writable(name))
    }
}
