//! Each block format's bit layout, taken apart without loss.

use std::array::from_fn;

use crate::DType;

/// The parts of one block-quantized row, which [`DType::block_form`] explains.
///
/// Reuse a value from row to row, and it stops allocating.
#[derive(Clone, Debug, Default)]
pub struct Unpacked {
    /// One unsigned code for each column.
    pub codes: Vec<u8>,
    /// The bits of each block's scale.
    pub scales: Vec<u16>,
    /// The bits of each block's minimum.
    pub mins: Vec<u16>,
    /// Each group's multiple of its block's scale.
    pub group_scales: Vec<i8>,
    /// Each group's multiple of its block's minimum.
    pub group_mins: Vec<i8>,
}

const SIGN: u16 = 0x8000;

impl Unpacked {
    /// Room for a row of `cols` columns of any type.
    pub fn with_capacity(cols: usize) -> Self {
        let cols = cols.next_multiple_of(256);
        Self {
            codes: Vec::with_capacity(cols),
            scales: Vec::with_capacity(cols / 32),
            mins: Vec::with_capacity(cols / 32),
            group_scales: Vec::with_capacity(cols / 16),
            group_mins: Vec::with_capacity(cols / 16),
        }
    }

    /// Replaces the contents with the parts of `row`. A float type has none.
    pub fn fill(&mut self, dtype: DType, row: &[u8]) {
        self.mins.clear();
        self.group_scales.clear();
        self.group_mins.clear();
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 => self.each::<1, 1>(&[], |_, _| (0, [0])),
            DType::Q8_0 => self.each(row, |_, b: &[u8; 34]| {
                (word(b, 0), from_fn::<_, 32, _>(|i| b[2 + i] ^ 0x80))
            }),
            DType::Q4_0 | DType::IQ4_NL => {
                self.each(row, |_, b: &[u8; 18]| (word(b, 0), nibbles(&b[2..])));
            }
            DType::Q4_1 => self.each(row, |parts, b: &[u8; 20]| {
                parts.mins.push(word(b, 2));
                (word(b, 0), nibbles(&b[4..]))
            }),
            DType::Q5_0 => self.each(row, |_, b: &[u8; 22]| (word(b, 0), five_bits(&b[2..]))),
            DType::Q5_1 => self.each(row, |parts, b: &[u8; 24]| {
                parts.mins.push(word(b, 2));
                (word(b, 0), five_bits(&b[4..]))
            }),
            DType::MXFP4 => self.each(row, |_, b: &[u8; 17]| {
                // 2^(e - 128) as a bf16, in which the two smallest are denormal.
                let scale = if b[0] < 2 { 0x20 << b[0] } else { u16::from(b[0] - 1) << 7 };
                (scale, nibbles(&b[1..]))
            }),
            DType::Q2_K => self.each(row, |parts, b: &[u8; 84]| {
                parts.mins.push(word(b, 82) ^ SIGN);
                parts.group_scales.extend(b[..16].iter().map(|both| (both & 15) as i8));
                parts.group_mins.extend(b[..16].iter().map(|both| (both >> 4) as i8));
                (word(b, 80), fields::<2, 32>(&b[16..]))
            }),
            DType::Q3_K => self.each(row, |parts, b: &[u8; 110]| {
                let low = |g: usize| b[96 + g % 8] >> (g / 8 * 4) & 15;
                let high = |g: usize| b[104 + g % 4] >> (g / 4 * 2) & 3;
                parts.group_scales.extend((0..16).map(|g| (low(g) | high(g) << 4) as i8 - 32));
                (word(b, 108), join(fields::<2, 32>(&b[32..]), 2, fields::<1, 32>(b)))
            }),
            DType::Q4_K => self.each(row, |parts, b: &[u8; 144]| {
                parts.push_six_bit_groups(b);
                (word(b, 0), fields::<4, 32>(&b[16..]))
            }),
            DType::Q5_K => self.each(row, |parts, b: &[u8; 176]| {
                parts.push_six_bit_groups(b);
                (word(b, 0), join(fields::<4, 32>(&b[48..]), 4, fields::<1, 32>(&b[16..])))
            }),
            DType::Q6_K => self.each(row, |parts, b: &[u8; 210]| {
                parts.group_scales.extend_from_slice(bytemuck::cast_slice(&b[192..208]));
                (word(b, 208), join(fields::<4, 64>(b), 4, fields::<2, 32>(&b[128..])))
            }),
            DType::IQ4_XS => self.each(row, |parts, b: &[u8; 136]| {
                let low = |g: usize| b[4 + g / 2] >> (g % 2 * 4) & 15;
                let high = |g: usize| (word(b, 2) >> (2 * g) & 3) as u8;
                parts.group_scales.extend((0..8).map(|g| (low(g) | high(g) << 4) as i8 - 32));
                (word(b, 0), fields::<4, 16>(&b[8..]))
            }),
        }
    }

    /// `unpack` gives a block's scale and codes, and pushes whatever else it has.
    #[inline(always)]
    fn each<const BYTES: usize, const LEN: usize>(
        &mut self,
        row: &[u8],
        unpack: impl Fn(&mut Self, &[u8; BYTES]) -> (u16, [u8; LEN]),
    ) {
        let blocks = row.as_chunks::<BYTES>().0;
        let (mut codes, mut scales) =
            (std::mem::take(&mut self.codes), std::mem::take(&mut self.scales));
        codes.resize(blocks.len() * LEN, 0);
        scales.resize(blocks.len(), 0);
        for ((block, codes), scale) in blocks.iter().zip(codes.as_chunks_mut().0).zip(&mut scales) {
            (*scale, *codes) = unpack(self, block);
        }
        (self.codes, self.scales) = (codes, scales);
    }

    /// The header that Q4_K and Q5_K share: eight 6-bit scales and minimums in twelve bytes.
    #[inline]
    fn push_six_bit_groups(&mut self, block: &[u8]) {
        let packed = &block[4..16];
        let six_bits = |first: usize, shift: u32| -> [i8; 8] {
            from_fn(|g| match g {
                0..4 => packed[first + g] & 63,
                _ => packed[4 + g] >> shift & 15 | packed[first + g - 4] >> 6 << 4,
            } as i8)
        };
        self.mins.push(word(block, 2) ^ SIGN);
        self.group_scales.extend(six_bits(0, 0));
        self.group_mins.extend(six_bits(4, 4));
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// Spreads runs of `RUN` bytes into `out`: the lowest `BITS` bits of each byte, then the next.
#[inline(always)]
fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], out: &mut [u8]) {
    let runs = bytes.as_chunks::<RUN>().0;
    for (index, out) in out.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let (run, shift) = (&runs[index * BITS / 8], index * BITS % 8);
        for (out, byte) in out.iter_mut().zip(run) {
            *out = byte >> shift & ((1 << BITS) - 1);
        }
    }
}

#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; 32] {
    let mut codes = [0; 32];
    spread::<4, 16>(bytes, &mut codes);
    codes
}

#[inline(always)]
fn fields<const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; 256] {
    let mut codes = [0; 256];
    spread::<BITS, RUN>(bytes, &mut codes);
    codes
}

#[inline(always)]
fn join<const LEN: usize>(mut low: [u8; LEN], low_bits: u32, high: [u8; LEN]) -> [u8; LEN] {
    low.iter_mut().zip(&high).for_each(|(low, high)| *low |= high << low_bits);
    low
}

/// Thirty-two fifth bits, then the nibbles.
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    /// Each bit of the index as the fifth bit of a byte.
    static FIFTHS: [u64; 256] = {
        let (mut table, mut at) = ([0; 256], 0);
        while at < 256 * 8 {
            table[at / 8] |= ((at / 8) as u64 >> (at % 8) & 1) << (at % 8 * 8 + 4);
            at += 1;
        }
        table
    };
    let eight = |at: usize| {
        let nibbles = u64::from_le_bytes(bytes[4..].as_chunks().0[at % 2]) >> (at / 2 * 4);
        (nibbles & 0x0f0f_0f0f_0f0f_0f0f | FIFTHS[usize::from(bytes[at])]).to_le_bytes()
    };
    bytemuck::cast([eight(0), eight(1), eight(2), eight(3)])
}
