//! Arrays as vectors, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd};

type F = [f32; LANES];
type I = [i32; LANES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

/// Implements methods by what they give for lane `$i`.
macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $ret:ty = |$i:pat_param| $lane:expr;)*) => {$(
        #[inline]
        fn $name(self, $($arg: $ty),*) -> $ret {
            from_fn(|$i| $lane)
        }
    )*};
}

fn word(bytes: &[u8; 32], lane: usize) -> u16 {
    u16::from_ne_bytes([bytes[2 * lane], bytes[2 * lane + 1]])
}

impl Simd for Portable {
    type F = F;
    type I = I;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        fn splat(x: f32) -> F = |_| x;
        fn load_f16(x: &[u8; 32]) -> F = |i| f16::from_bits(word(x, i)).to_f32_const();
        fn add(a: F, b: F) -> F = |i| a[i] + b[i];
        fn sub(a: F, b: F) -> F = |i| a[i] - b[i];
        fn mul(a: F, b: F) -> F = |i| a[i] * b[i];
        fn div(a: F, b: F) -> F = |i| a[i] / b[i];
        // Not fused: without the instruction, `mul_add` is a slow library call.
        fn fma(a: F, b: F, c: F) -> F = |i| a[i] * b[i] + c[i];
        fn max(a: F, b: F) -> F = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn swap_pairs(v: F) -> F = |i| v[i ^ 1];
        fn sixteenth(v: I) -> I = |i| v[i] >> 4;
        fn select(mask: u16, a: F, b: F) -> F = |i| if mask >> i & 1 == 1 { a[i] } else { b[i] };
        fn round(v: F) -> I = |i| v[i].round_ties_even() as i32;
        fn float(v: I) -> F = |i| v[i] as f32;
        fn bits(v: F) -> I = |i| v[i].to_bits() as i32;
        fn with_bits(v: I) -> F = |i| f32::from_bits(v[i] as u32);
        fn splat_int(x: i32) -> I = |_| x;
        fn widen_i8(x: &[u8; 16]) -> I = |i| i32::from(x[i] as i8);
        fn widen_u16(x: &[u8; 32]) -> I = |i| i32::from(word(x, i));
        fn add_int(a: I, b: I) -> I = |i| a[i].wrapping_add(b[i]);
        fn max_int(a: I, b: I) -> I = |i| a[i].max(b[i]);
        fn and(a: I, b: I) -> I = |i| a[i] & b[i];
        fn or(a: I, b: I) -> I = |i| a[i] | b[i];
        fn xor(a: I, b: I) -> I = |i| a[i] ^ b[i];
        fn shl(v: I, count: u32) -> I = |i| v[i].wrapping_shl(count);
        fn shr(v: I, count: u32) -> I = |i| (v[i] as u32).wrapping_shr(count) as i32;
    }

    #[inline]
    fn load(self, x: &[f32]) -> F {
        x.first_chunk().copied().unwrap_or_else(|| from_fn(|i| x.get(i).copied().unwrap_or(0.0)))
    }

    #[inline]
    fn store(self, v: F, out: &mut [f32]) {
        out.iter_mut().zip(v).for_each(|(out, lane)| *out = lane);
    }

    fn store_f16(self, v: F, out: &mut [u8; 32]) {
        *out = cast(v.map(f16::from_f32));
    }

    fn sum(self, v: F) -> f32 {
        v.iter().sum()
    }

    fn largest(self, v: F) -> f32 {
        v.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline]
    fn not_less(self, a: F, b: F) -> u16 {
        !(0..LANES).fold(0, |less, i| less | u16::from(a[i] < b[i]) << i)
    }

    #[inline]
    fn load_int(self, x: &[u8; 64]) -> I {
        cast(*x)
    }

    fn narrow_i8(self, v: I, out: &mut [u8; 16]) {
        *out = v.map(|lane| lane as u8);
    }

    fn narrow_u16(self, v: I, out: &mut [u8; 32]) {
        *out = cast(v.map(|lane| lane as u16));
    }

    fn interleave(self, a: I, b: I) -> [I; 2] {
        [0, LANES / 2].map(|first| std::array::from_fn(|i| [&a, &b][i % 2][first + i / 2]))
    }

    fn largest_int(self, v: I) -> i32 {
        v.into_iter().fold(i32::MIN, i32::max)
    }

    fn lookup(self, table: &[u8; 16], v: I) -> I {
        cast(cast::<I, [u8; 64]>(v).map(|code| table[usize::from(code & 15)]))
    }

    #[inline]
    fn dot(self, _bits: u32, sum: I, codes: I, x: i32) -> I {
        // Each product fits 16 bits, and baseline vector units multiply those.
        let x = x.to_le_bytes().map(|byte| i16::from(byte as i8));
        let term = |codes: i32, k: usize| i32::from(((codes >> (8 * k)) & 0xff) as i16 * x[k]);
        from_fn(|i| (0..4).fold(sum[i], |sum, k| sum.wrapping_add(term(codes[i], k))))
    }
}
