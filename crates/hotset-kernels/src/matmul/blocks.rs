//! The inner loop for block-quantized weights and 8-bit activations.
#![allow(unsafe_code, clippy::needless_range_loop)]

use super::{Operands, Product, at};
use crate::{
    BLOCK, Blocks, CACHE_LINE, Levels, Scaling, TILE_ROWS,
    encode::Int8Block,
    layout::{FORMS, Form, HALVES, SPAN},
    simd::Simd,
};

#[derive(Clone, Copy)]
pub(super) struct BlockProduct<const FORM: usize> {
    table: [u8; 16],
}

impl<const FORM: usize> BlockProduct<FORM> {
    const FORM: Form = FORMS[FORM];

    pub fn new(blocks: Blocks) -> Self {
        let table = match blocks.levels {
            Levels::Table(levels) => levels.map(|level| level as u8 ^ 0x80),
            Levels::Offset(_) => [0; 16],
        };
        Self { table }
    }

    /// The unsigned bytes that multiply columns `4 * quad..4 * quad + 4`, or with `in_place` those
    /// bits unshifted.
    ///
    /// # Safety
    /// `lines` must point at the codes of a block.
    #[inline(always)]
    unsafe fn codes<S: Simd>(&self, s: S, lines: *const u8, quad: usize, in_place: bool) -> S::I {
        let mut codes = s.splat_int(0);
        for index in 0..Self::FORM.fields() {
            let field = Self::FORM.field(index, quad);
            // SAFETY: a block has a line for each bit of code.
            let line = s.load_int(unsafe { at(lines, field.line * CACHE_LINE) });
            if in_place {
                return s.and(line, s.splat_int((field.mask << field.shift) as i32));
            }
            let moved = match field.shift.checked_sub(field.place) {
                Some(down) => s.shr_bytes(line, down),
                None => s.shl(line, field.place - field.shift),
            };
            codes = s.or(codes, s.and(moved, s.splat_int((field.mask << field.place) as i32)));
        }
        if Self::FORM.table { s.lookup(&self.table, codes) } else { codes }
    }

    /// The scales (`which` is 0) or minimums (1) of `group` within `block`.
    ///
    /// # Safety
    /// `header` must point at the header of a span that has this block.
    #[inline(always)]
    unsafe fn scales<S: Simd>(
        s: S,
        header: *const u8,
        block: usize,
        group: usize,
        which: usize,
    ) -> S::F {
        let form = Self::FORM;
        // SAFETY: `header_bytes` covers this offset.
        let halves = unsafe { at(header, form.scale_offset(block) + which * HALVES) };
        match form.scaling {
            Scaling::Half => s.load_f16(halves),
            Scaling::Brain => s.with_bits(s.shl(s.widen_u16(halves), 16)),
            Scaling::Nested(columns) => {
                let offset = form.group_offset(block * (BLOCK / columns) + group);
                // SAFETY: and this one.
                let multiples = unsafe { at(header, offset + which * TILE_ROWS) };
                s.mul(s.load_f16(halves), s.float(s.widen_i8(multiples)))
            }
        }
    }
}

impl<const FORM: usize> Product for BlockProduct<FORM> {
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const T: usize, const N: usize>(
        self,
        s: S,
        operands: Operands,
        totals: &mut [[S::F; T]; N],
    ) {
        let Operands { tile: mut header, tile_bytes, input, input_words, cols, mut ahead, .. } =
            operands;
        let form = Self::FORM;
        let bits = if form.table { 8 } else { form.bits };
        let mut input = input.cast::<u8>();
        let mut blocks_left = cols.div_ceil(BLOCK);
        while blocks_left > 0 {
            let blocks = blocks_left.min(SPAN);
            let mut lines = header.wrapping_add(form.header_bytes(blocks));
            for block in 0..blocks {
                ahead.advance(N, T * form.span_bytes(SPAN) / SPAN);
                // SAFETY: `input` is at this block of the first of `N` encoded rows.
                let x = |n: usize| unsafe { at::<Int8Block>(input, 4 * n * input_words) };
                for group in 0..BLOCK / form.group() {
                    let correction = |n: usize| if form.mins { 0 } else { x(n).sums[group] };
                    // High nibbles can stay where they are, 16 times too large, if they are summed
                    // first. That saves four shifts of a tile for one of each sum.
                    let high_first =
                        const { S::NATIVE_DOT && N <= 2 && Self::FORM.plain_nibbles() };
                    let mut sums = [[s.splat_int(0); T]; N];
                    for n in 0..N {
                        let start =
                            if high_first && !form.mins { x(n).sums[1] } else { correction(n) };
                        sums[n] = [s.dot_open(bits, start); T];
                    }
                    unrolled!(step < Self::FORM.group() / 4, {
                        let quad = if high_first {
                            (2 * step + 1) % 8 - step / 4
                        } else {
                            group * form.group() / 4 + step
                        };
                        for t in 0..T {
                            let lines = lines.wrapping_add(t * tile_bytes);
                            // SAFETY: `lines` is at this block's codes, in one of the `T` tiles.
                            let codes = unsafe { self.codes(s, lines, quad, high_first) };
                            for n in 0..N {
                                sums[n][t] = s.dot(bits, sums[n][t], codes, x(n).quads[quad]);
                                if high_first && step == 3 {
                                    sums[n][t] = s.sixteenth(sums[n][t]);
                                }
                            }
                        }
                    });
                    for t in 0..T {
                        let header = header.wrapping_add(t * tile_bytes);
                        // SAFETY: `header` starts this block's span, in one of the `T` tiles.
                        let scales = unsafe { Self::scales(s, header, block, group, 0) };
                        for n in 0..N {
                            let sum = s.float(s.dot_close(bits, sums[n][t], correction(n)));
                            let scales = s.mul(scales, s.splat(x(n).scale));
                            totals[n][t] = s.fma(sum, scales, totals[n][t]);
                        }
                        if form.mins {
                            // SAFETY: as for the scales.
                            let mins = unsafe { Self::scales(s, header, block, group, 1) };
                            for n in 0..N {
                                let sum = s.splat(f32::from_bits(x(n).sums[group] as u32));
                                totals[n][t] = s.fma(mins, sum, totals[n][t]);
                            }
                        }
                    }
                }
                lines = lines.wrapping_add(form.code_bytes());
                input = input.wrapping_add(size_of::<Int8Block>());
            }
            header = lines;
            blocks_left -= blocks;
        }
    }
}
