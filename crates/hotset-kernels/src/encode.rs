//! Activations into the form that a layout's kernel multiplies.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use crate::{
    BLOCK, Blocks, Kernels, Layout,
    simd::{LANES, Simd},
};

/// The bits of a float that keeps `127 / peak` finite.
pub(crate) const SMALLEST_PEAK: i32 = 1e-35f32.to_bits() as i32;

/// 32 activations as `scale * quads`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Int8Block {
    pub quads: [i32; 8],
    pub scale: f32,
    /// For each group of the block: minus the zero point times the sum of its integers, or, for a
    /// layout with minimums, the bits of the sum of its activations. A block that is one group
    /// repeats its sum, times 16.
    pub sums: [i32; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    F32,
    Bf16,
    Int8(Blocks),
}

impl Kernels {
    #[inline]
    fn encoding(self, layout: Layout) -> Encoding {
        match layout {
            Layout::Blocks(blocks) => Encoding::Int8(blocks),
            Layout::BF16 if self.isa() == crate::Isa::Avx512Bf16 => Encoding::Bf16,
            _ => Encoding::F32,
        }
    }

    /// Words in `cols` encoded activations. Blocks are encoded independently, so a row may be
    /// encoded in pieces that start at multiples of [`BLOCK`].
    #[inline]
    pub fn encoded_len(self, layout: Layout, cols: usize) -> usize {
        let block_words = match self.encoding(layout) {
            Encoding::F32 => BLOCK,
            Encoding::Bf16 => BLOCK / 2,
            Encoding::Int8(_) => size_of::<Int8Block>() / 4,
        };
        cols.div_ceil(BLOCK) * block_words
    }

    /// Whether encoding for `layout` rounds the activations.
    #[inline]
    pub fn encoding_rounds(self, layout: Layout) -> bool {
        self.encoding(layout) != Encoding::F32
    }

    /// Encodes one token's activations for [`Self::matmul`] with weights in `layout`.
    #[inline]
    pub fn encode(self, layout: Layout, x: &[f32], out: &mut [u32]) {
        self.encode_with::<false>(layout, x, out, &mut []);
    }

    /// As [`Self::encode`], and writes what the rounding lost to `lost`. Multiplying that too, as
    /// a second token, doubles the precision.
    pub fn encode_with_loss(self, layout: Layout, x: &[f32], out: &mut [u32], lost: &mut [f32]) {
        assert_eq!(x.len(), lost.len());
        self.encode_with::<true>(layout, x, out, lost);
    }

    fn encode_with<const LOSS: bool>(
        self,
        layout: Layout,
        x: &[f32],
        out: &mut [u32],
        lost: &mut [f32],
    ) {
        assert_eq!(out.len(), self.encoded_len(layout, x.len()));
        match self.encoding(layout) {
            Encoding::F32 => {
                let (values, padding) = cast_slice_mut(out).split_at_mut(x.len());
                values.copy_from_slice(x);
                padding.fill(0.0);
                lost.fill(0.0);
            }
            Encoding::Bf16 => dispatch!(self, |s| to_bf16::<_, LOSS>(s, x, out, lost)),
            Encoding::Int8(blocks) => {
                dispatch!(self, |s| to_int8::<_, LOSS>(s, blocks, x, cast_slice_mut(out), lost))
            }
        }
    }
}

/// The two vectors of the block that starts `x`.
#[inline(always)]
fn load_block<S: Simd>(s: S, x: &[f32]) -> [S::F; 2] {
    match x.first_chunk::<BLOCK>() {
        Some(x) => [s.load(x), s.load(&x[LANES..])],
        None => [s.load(x), s.load(&x[x.len().min(LANES)..])],
    }
}

#[inline(always)]
fn to_bf16<S: Simd, const LOSS: bool>(s: S, x: &[f32], out: &mut [u32], lost: &mut [f32]) {
    for (index, out) in cast_slice_mut::<_, [u8; 32]>(out).iter_mut().enumerate() {
        let at = (index * LANES).min(x.len());
        let values = s.load(&x[at..]);
        let bits = s.bits(values);
        let to_even = s.add_int(s.and(s.shr(bits, 16), s.splat_int(1)), s.splat_int(0x7fff));
        let rounded = s.shr(s.add_int(bits, to_even), 16);
        s.narrow_u16(rounded, out);
        if LOSS {
            s.store(s.sub(values, s.with_bits(s.shl(rounded, 16))), &mut lost[at..]);
        }
    }
}

#[inline(always)]
fn to_int8<S: Simd, const LOSS: bool>(
    s: S,
    blocks: Blocks,
    x: &[f32],
    out: &mut [Int8Block],
    lost: &mut [f32],
) {
    let (form, zero_point) = (blocks.form(), blocks.zero_point());
    for (index, out) in out.iter_mut().enumerate() {
        let values = load_block(s, &x[index * BLOCK..]);
        let peak = s.largest_int(s.max_int(s.magnitude(values[0]), s.magnitude(values[1])));
        let peak = f32::from_bits(peak.max(SMALLEST_PEAK) as u32);
        let (scale, inverse) = (peak * (1.0 / 127.0), s.splat(127.0 / peak));
        let mut rounded = values;
        for half in 0..2 {
            let integers = s.round(s.mul(values[half], inverse));
            s.narrow_i8(integers, &mut cast_slice_mut(&mut out.quads)[half]);
            rounded[half] = s.float(integers);
            if LOSS {
                let at = (index * BLOCK + half * LANES).min(x.len());
                s.store(s.fma(rounded[half], s.splat(-scale), values[half]), &mut lost[at..]);
            }
        }
        let sums = if form.group() == BLOCK {
            let sum = s.sum(s.add(rounded[0], rounded[1]));
            [sum, 16.0 * sum]
        } else {
            [s.sum(rounded[0]), s.sum(rounded[1])]
        };
        out.scale = scale;
        for (out, sum) in out.sums.iter_mut().zip(sums) {
            // The low bits of this float are the integer sum, without the cost of a checked cast.
            const ROUNDER: f32 = 12_582_912.0;
            let integer = (sum + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            let correction = integer.wrapping_mul(-zero_point);
            *out = if form.mins { (sum * scale).to_bits() as i32 } else { correction };
        }
    }
}
