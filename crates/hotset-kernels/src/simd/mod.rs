//! The one vector type that every kernel is written over: 16 lanes of 32 bits.

/// Implements methods whose bodies are intrinsics of the implementing type's instruction set.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $(-> $ret:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) $(-> $ret)? {
            // SAFETY: `self` exists only if the CPU has these instructions, and each body touches
            // no more memory than the reference that it was given covers.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

pub(crate) const LANES: usize = 16;

/// The mask of the first `count` lanes.
#[inline(always)]
pub(crate) fn first_lanes(count: usize) -> u16 {
    ((1u32 << count.min(LANES)) - 1) as u16
}

/// Operations on vectors. Arguments such as shift counts and `bits` are constants once inlined.
pub(crate) trait Simd: Copy {
    type F: Copy;
    type I: Copy;

    /// Whether some thirty vectors fit in registers; otherwise about eight do.
    const WIDE: bool = false;
    /// Whether [`Self::dot`] takes any unsigned bytes at one cost, whatever `bits` says.
    const NATIVE_DOT: bool = false;
    /// Whether [`Self::dot_bf16`] is a single instruction.
    const NATIVE_BF16: bool = false;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::F;
    /// Loads the first 16 values; lanes past the end of `x` are zero.
    fn load(self, x: &[f32]) -> Self::F;
    /// Stores as many lanes as `out` has room for.
    fn store(self, v: Self::F, out: &mut [f32]);
    fn load_f16(self, x: &[u8; 32]) -> Self::F;
    fn store_f16(self, v: Self::F, out: &mut [u8; 32]);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger value, or `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn swap_pairs(self, v: Self::F) -> Self::F;
    fn sum(self, v: Self::F) -> f32;
    fn largest(self, v: Self::F) -> f32;
    /// A bit for each lane where `a < b` is false, as it is for NaN.
    fn not_less(self, a: Self::F, b: Self::F) -> u16;
    /// `a` in the lanes of `mask`, and `b` elsewhere.
    fn select(self, mask: u16, a: Self::F, b: Self::F) -> Self::F;
    /// `then` in the lanes where `a < b`, and `otherwise` elsewhere.
    #[inline(always)]
    fn where_less(self, a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F {
        self.select(self.not_less(a, b), otherwise, then)
    }

    /// Rounds to nearest, ties to even.
    fn round(self, v: Self::F) -> Self::I;
    fn float(self, v: Self::I) -> Self::F;
    fn bits(self, v: Self::F) -> Self::I;
    fn with_bits(self, v: Self::I) -> Self::F;

    fn splat_int(self, x: i32) -> Self::I;
    fn load_int(self, x: &[u8; 64]) -> Self::I;
    fn widen_i8(self, x: &[u8; 16]) -> Self::I;
    fn widen_u16(self, x: &[u8; 32]) -> Self::I;
    /// Stores lanes that lie within `i8`.
    fn narrow_i8(self, v: Self::I, out: &mut [u8; 16]);
    /// Stores lanes that lie within `u16`.
    fn narrow_u16(self, v: Self::I, out: &mut [u8; 32]);
    /// The lanes of `a` and `b` in turn: their first halves, and then their second.
    fn interleave(self, a: Self::I, b: Self::I) -> [Self::I; 2];
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn max_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn largest_int(self, v: Self::I) -> i32;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, v: Self::I, count: u32) -> Self::I;
    fn shr(self, v: Self::I, count: u32) -> Self::I;
    /// Shifts each byte right. The bits that enter it may be anything.
    #[inline(always)]
    fn shr_bytes(self, v: Self::I, count: u32) -> Self::I {
        self.shr(v, count)
    }
    /// Divides signed lanes that are multiples of 16.
    fn sixteenth(self, v: Self::I) -> Self::I;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn lookup(self, table: &[u8; 16], v: Self::I) -> Self::I;

    /// Opens a sum over codes of `bits` bits: with four or fewer, of at most eight [`Self::dot`]s.
    /// `correction` is minus the zero point times the sum of the inputs, and 8-bit codes have a
    /// zero point of 128.
    #[inline(always)]
    fn dot_open(self, _bits: u32, correction: i32) -> Self::I {
        self.splat_int(correction)
    }
    /// In each lane, adds four unsigned codes times the four signed bytes of `x`, none -128.
    fn dot(self, bits: u32, sum: Self::I, codes: Self::I, x: i32) -> Self::I;
    #[inline(always)]
    fn dot_close(self, _bits: u32, sum: Self::I, _correction: i32) -> Self::I {
        sum
    }

    /// In each lane, adds two bf16 weights times the two bf16 inputs of `x`.
    #[inline(always)]
    fn dot_bf16(self, sum: Self::F, weights: Self::I, x: i32) -> Self::F {
        let ([w0, w1], [x0, x1]) = (self.split_bf16(weights), self.split_bf16(self.splat_int(x)));
        self.fma(w1, x1, self.fma(w0, x0, sum))
    }

    #[inline(always)]
    fn split_bf16(self, pairs: Self::I) -> [Self::F; 2] {
        let high = self.and(pairs, self.splat_int(!0xffff));
        [self.with_bits(self.shl(pairs, 16)), self.with_bits(high)]
    }

    #[inline(always)]
    fn store_int(self, v: Self::I, out: &mut [u8; 64]) {
        let mut lanes = [0.0; LANES];
        self.store(self.with_bits(v), &mut lanes);
        *out = bytemuck::cast(lanes);
    }

    /// Swaps vectors with lanes. Each round moves one bit of an index from the one to the other.
    #[inline(always)]
    fn transpose(self, mut rows: [Self::I; LANES]) -> [Self::I; LANES] {
        unrolled!(_round < LANES.ilog2(), {
            let before = rows;
            unrolled!(at < LANES / 2, {
                [rows[2 * at], rows[2 * at + 1]] =
                    self.interleave(before[at], before[at + LANES / 2]);
            });
        });
        rows
    }

    #[inline(always)]
    fn zero(self) -> Self::F {
        self.splat(0.0)
    }

    /// The bits of `|v|`, which order as the values do, with NaN above infinity.
    #[inline(always)]
    fn magnitude(self, v: Self::F) -> Self::I {
        self.and(self.bits(v), self.splat_int(i32::MAX))
    }

    /// `e^x` within a few units in the last place, with `x` held to -87..=88.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        let x = self.max(self.splat(-87.0), x);
        let x = self.where_less(self.splat(88.0), x, self.splat(88.0), x);
        self.exp_in_range(x)
    }

    /// `e^x` for `x` in -87..=88.
    #[inline(always)]
    fn exp_in_range(self, x: Self::F) -> Self::F {
        // Adding 1.5 * 2^23 rounds to an integer and leaves that integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        const SERIES: [f32; 5] = [0.041_898_22, 0.166_676_52, 0.499_991_5, 0.999_999_7, 1.0];
        let biased = self.fma(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let power = self.sub(biased, self.splat(ROUNDER));
        let rest = self.fma(power, self.splat(-LN_2[0]), x);
        let rest = self.fma(power, self.splat(-LN_2[1]), rest);
        let mut series = self.splat(0.008_289_29);
        for coefficient in SERIES {
            series = self.fma(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.with_bits(self.shl(self.bits(biased), 23)))
    }
}
