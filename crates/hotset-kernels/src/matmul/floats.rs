//! The inner loop for float weights.
#![allow(unsafe_code, clippy::needless_range_loop)]

use super::{Operands, Product, at};
use crate::{BLOCK, CACHE_LINE, layout::HALVES, simd::Simd};

pub(super) const F32: u8 = 0;
pub(super) const F16: u8 = 1;
pub(super) const BF16: u8 = 2;

#[derive(Clone, Copy)]
pub(super) struct FloatProduct<const TYPE: u8>;

impl<const TYPE: u8> FloatProduct<TYPE> {
    /// Bytes of two columns.
    const PAIR_BYTES: usize = if TYPE == F32 { 2 * CACHE_LINE } else { CACHE_LINE };

    /// Adds columns `2 * pair` and `2 * pair + 1` to `sums`.
    ///
    /// # Safety
    /// The tiles must have those columns.
    #[inline(always)]
    unsafe fn add_pair<S: Simd, const T: usize, const N: usize>(
        s: S,
        operands: &Operands,
        pair: usize,
        sums: &mut [[S::F; T]; N],
    ) {
        // SAFETY: encoded rows are padded to whole blocks.
        let word =
            |n: usize, at: usize| unsafe { *operands.input.add(n * operands.input_words + at) };
        for t in 0..T {
            let (tile, offset) = (operands.tile, t * operands.tile_bytes + pair * Self::PAIR_BYTES);
            // SAFETY: the caller's promise.
            let line = |index: usize| unsafe { at::<[u8; 64]>(tile, offset + index * CACHE_LINE) };
            if TYPE == BF16 && S::NATIVE_BF16 {
                for n in 0..N {
                    sums[n][t] = s.dot_bf16(sums[n][t], s.load_int(line(0)), word(n, pair) as i32);
                }
                continue;
            }
            let halves = line(0).as_chunks::<HALVES>().0;
            let columns = match TYPE {
                F32 => [s.with_bits(s.load_int(line(0))), s.with_bits(s.load_int(line(1)))],
                F16 => [s.load_f16(&halves[0]), s.load_f16(&halves[1])],
                _ => s.split_bf16(s.load_int(line(0))),
            };
            for column in 0..2 {
                for n in 0..N {
                    let x = s.splat(f32::from_bits(word(n, 2 * pair + column)));
                    sums[n][t] = s.fma(columns[column], x, sums[n][t]);
                }
            }
        }
    }
}

impl<const TYPE: u8> Product for FloatProduct<TYPE> {
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const T: usize, const N: usize>(
        self,
        s: S,
        operands: Operands,
        totals: &mut [[S::F; T]; N],
    ) {
        let (pairs, mut ahead) = (operands.cols.div_ceil(2), operands.ahead);
        let mut first = 0;
        while first < pairs {
            let end = pairs.min(first + BLOCK / 2);
            if N > 1 {
                ahead.advance(N, 0);
            }
            // A sum for each block keeps the chains of dependent additions short.
            let mut sums = [[s.zero(); T]; N];
            for pair in first..end {
                if N == 1 {
                    ahead.step = T * Self::PAIR_BYTES;
                    ahead.advance(N, ahead.step);
                }
                // SAFETY: `pair` is within the tiles' columns.
                unsafe { Self::add_pair(s, &operands, pair, &mut sums) };
            }
            for n in 0..N {
                for t in 0..T {
                    totals[n][t] = s.add(totals[n][t], sums[n][t]);
                }
            }
            first = end;
        }
    }
}
