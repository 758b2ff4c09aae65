//! Plain rounding into blocks, with the same choices as ggml's reference quantizers.

use half::f16;

use crate::{DType, Tensor};

const BLOCK: usize = 32;
/// Adding this rounds to an integer and leaves it in the low bits. Unlike `round` and `as`, that
/// vectorizes on any CPU.
const ROUNDER: f32 = 12_582_912.0;

pub(super) fn blocks<const BYTES: usize>(
    values: &[f32],
    row: &mut [u8],
    quantize: impl Fn(&[f32; BLOCK], &mut [u8; BYTES]),
) {
    let ((whole, tail), row) = (values.as_chunks(), row.as_chunks_mut().0);
    whole.iter().zip(&mut *row).for_each(|(values, block)| quantize(values, block));
    if !tail.is_empty() {
        let mut padded = [0.0; BLOCK];
        padded[..tail.len()].copy_from_slice(tail);
        quantize(&padded, &mut row[whole.len()]);
    }
}

/// The largest magnitude, or NaN if there is one.
#[inline]
fn peak(values: &[f32; BLOCK]) -> f32 {
    f32::from_bits(values.iter().fold(0, |peak, x| peak.max(x.abs().to_bits() as i32)) as u32)
}

/// Stores `scale`, and returns its inverse.
#[inline]
fn store_scale(scale: f32, block: &mut [u8]) -> f32 {
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

#[inline]
pub(super) fn q8_0(values: &[f32; BLOCK], block: &mut [u8; 34]) {
    let inverse = store_scale(peak(values) / 127.0, block);
    for (code, x) in block[2..].iter_mut().zip(values) {
        // Setting the lowest bit moves a tie away from zero, and no other value across one.
        *code = (f32::from_bits((x * inverse).to_bits() | 1) + ROUNDER).to_bits() as u8;
    }
}

#[inline]
pub(super) fn q4_0(values: &[f32; BLOCK], block: &mut [u8; 18]) {
    let peak = peak(values);
    let signed = values.iter().copied().find(|x| x.abs() == peak).unwrap_or(peak);
    let inverse = store_scale(signed / -8.0, block);
    let codes = values.map(|x| {
        let level = x * inverse + 8.5;
        let nearest = level + ROUNDER;
        let floor = nearest.to_bits().wrapping_sub(u32::from(nearest - ROUNDER > level));
        (floor as u8).min(15)
    });
    store_nibbles(codes, block);
}

#[inline]
fn store_nibbles(codes: [u8; BLOCK], block: &mut [u8]) {
    for (index, pair) in block[2..].iter_mut().enumerate() {
        *pair = codes[index] | codes[index + 16] << 4;
    }
}

impl Tensor {
    /// A q8_0 or q4_0 tensor whose values were chosen elsewhere: each block, row after row, as its
    /// scale and the multiples of that. Its rows must be whole blocks.
    pub fn from_levels(
        dtype: DType,
        cols: usize,
        blocks: impl Iterator<Item = (f16, [i8; BLOCK])>,
    ) -> Self {
        assert!(matches!(dtype, DType::Q8_0 | DType::Q4_0) && cols.is_multiple_of(BLOCK));
        let mut bytes = Vec::new();
        for (scale, levels) in blocks {
            let mut block = [0; 2 + BLOCK];
            block[..2].copy_from_slice(&scale.to_le_bytes());
            match dtype {
                DType::Q8_0 => block[2..].copy_from_slice(bytemuck::cast_slice(&levels)),
                _ => store_nibbles(
                    levels.map(|level| (level + 8) as u8),
                    &mut block[..2 + BLOCK / 2],
                ),
            }
            bytes.extend(&block[..dtype.block_bytes()]);
        }
        Self::from_bytes(dtype, cols, bytes)
    }
}
