//! The inner loop for sketches.
#![allow(unsafe_code, clippy::needless_range_loop)]

use super::{Operands, Product, at};
use crate::{CACHE_LINE, Sketch, layout::HALVES, simd::Simd, sketch::BLOCK_LINES};

#[derive(Clone, Copy)]
pub(super) struct SketchProduct<const ONE_GROUP: bool> {
    pub sides: usize,
}

impl<const ONE_GROUP: bool> Product for SketchProduct<ONE_GROUP> {
    const IS_SKETCH: bool = true;

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const T: usize, const N: usize>(
        self,
        s: S,
        operands: Operands,
        totals: &mut [[S::F; T]; N],
    ) {
        let Operands { tile, index, tile_bytes, input, input_words, cols, mut ahead } = operands;
        let (shape, own) = (
            Sketch { cols, sides: self.sides, one_group: ONE_GROUP },
            if T == 1 { index % 2 } else { 0 },
        );
        let pair = tile.wrapping_sub(own * tile_bytes);
        // SAFETY: this is called with the words of an encoded row, of which there are `N`.
        let word = |n: usize, index: usize| unsafe { *input.add(n * input_words + index) };
        let float = |n: usize, index: usize| f32::from_bits(word(n, index));
        // SAFETY: this is called with the columns in the header of one of the `T` tiles.
        let halves = |t: usize, index: usize| unsafe { at(pair, (2 * index + own + t) * HALVES) };
        if N == 1 {
            ahead.step = T * CACHE_LINE;
        }
        (0..shape.header_lines().div_ceil(2)).for_each(|_| ahead.advance(N, T * CACHE_LINE));
        for side in 0..shape.sides {
            for t in 0..T {
                let column = s.load_f16(halves(t, side));
                for n in 0..N {
                    totals[n][t] = s.fma(column, s.splat(float(n, side)), totals[n][t]);
                }
            }
        }

        // For a lone token, shifting the low nibbles costs more than a sum of their own does.
        let sum_count = if S::NATIVE_DOT && N == 1 { 2 } else { 1 };
        let (mut lines, mut first) =
            (pair.wrapping_add((shape.header_lines() + own) * CACHE_LINE), shape.sides);
        let ((groups, blocks), nibbles) = (shape.groups(), s.splat_int(0x0f0f_0f0f));
        for group in 0..groups {
            let mut sums = [[[s.splat_int(0); T]; N]; 2];
            for _ in 0..blocks {
                let mut open = if S::NATIVE_DOT { sums } else { [[[s.dot_open(4, 0); T]; N]; 2] };
                unrolled!(line < BLOCK_LINES, {
                    ahead.advance(N, T * CACHE_LINE);
                    for t in 0..T {
                        // SAFETY: `lines` is at this block of the first of the `T` tiles.
                        let all = s.load_int(unsafe { at(lines, (2 * line + t) * CACHE_LINE) });
                        let codes = match (S::NATIVE_DOT, sum_count) {
                            (true, 2) => [s.and(all, nibbles), all],
                            (true, _) => [s.shl(s.and(all, nibbles), 4), all],
                            (false, _) => {
                                [s.and(all, nibbles), s.and(s.shr_bytes(all, 4), nibbles)]
                            }
                        };
                        for nibble in 0..2 {
                            for n in 0..N {
                                let (sum, quad) = (
                                    &mut open[nibble % sum_count][n][t],
                                    word(n, first + 2 * line + nibble),
                                );
                                *sum = s.dot(4, *sum, codes[nibble], quad as i32);
                            }
                        }
                    }
                });
                if S::NATIVE_DOT {
                    sums = open;
                } else {
                    for (sum, open) in
                        sums[0].as_flattened_mut().iter_mut().zip(open[0].as_flattened())
                    {
                        *sum = s.add_int(*sum, s.dot_close(4, *open, 0));
                    }
                }
                (lines, first) =
                    (lines.wrapping_add(2 * BLOCK_LINES * CACHE_LINE), first + 2 * BLOCK_LINES);
            }
            // The last sum is in sixteenths where it has whole bytes.
            let weights = first + 1 + usize::from(S::NATIVE_DOT) + 1 - sum_count;
            for t in 0..T {
                let scales = s.load_f16(halves(t, shape.sides + group));
                for n in 0..N {
                    let mut total = s.splat(float(n, first));
                    for index in 0..sum_count {
                        total = s.fma(
                            s.float(sums[index][n][t]),
                            s.splat(float(n, weights + index)),
                            total,
                        );
                    }
                    totals[n][t] = s.fma(total, scales, totals[n][t]);
                }
            }
            first += 3;
        }
    }
}
