//! Four 128-bit registers to a vector.
#![allow(unsafe_code)]

use std::{
    arch::{aarch64::*, asm, is_aarch64_feature_detected},
    mem::transmute,
};

use bytemuck::cast;

use super::{LANES, Simd};

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon")
            && (!DOT || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "neon")]
fn with_neon<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(never)]
#[target_feature(enable = "neon,dotprod")]
fn with_dot<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// In each lane, adds four signed bytes times the four of `x`. Its intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sum: int32x4_t, bytes: int8x16_t, x: i32) -> int32x4_t {
    // SAFETY: this touches only its operands. Naming a lane of `x` saves broadcasting it.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[0]", inout(vreg) sum, in(vreg) bytes, in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        )
    };
    sum
}

/// As [`signed_dot`], on any CPU. No byte of `x` is -128, so a pair of products fits 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn pairwise_dot(sum: int32x4_t, bytes: int8x16_t, x: i32) -> int32x4_t {
    let x = vreinterpretq_s8_s32(vdupq_n_s32(x));
    let high: int16x8_t;
    // SAFETY: this touches only its operands. For a broadcast `x`, the intrinsic adds a shuffle.
    unsafe {
        asm!(
            "smull2 {:v}.8h, {:v}.16b, {:v}.16b", lateout(vreg) high, in(vreg) bytes, in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        )
    };
    vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(x)), high))
}

/// Evaluates `$body` for each quarter `$q`.
macro_rules! quarters {
    (|$q:ident| $body:expr) => {
        quarters!($q, $body, 0 1 2 3)
    };
    ($q:ident, $body:expr, $($index:literal)*) => {
        [$({
            let $q: usize = $index;
            $body
        }),*]
    };
}

/// Folds the four quarters into one with `$op`.
macro_rules! fold {
    ($op:ident, $v:ident) => {
        $op($op($v[0], $v[2]), $op($v[1], $v[3]))
    };
}

/// The low halves of the lanes, eight to a register.
macro_rules! low_halves {
    ($v:expr) => {{
        let v: [uint16x8_t; 4] = cast($v);
        [vuzp1q_u16(v[0], v[1]), vuzp1q_u16(v[2], v[3])]
    }};
}

/// Each lane's bit in a mask.
const LANE_BITS: [u32; LANES] = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

impl<const DOT: bool> Simd for Neon<DOT> {
    type F = F;
    type I = I;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        unsafe { if DOT { with_dot(body) } else { with_neon(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> F { [vdupq_n_f32(x); 4] }
        fn load(x: &[f32]) -> F {
            if x.len() >= LANES {
                return quarters!(|q| vld1q_f32(x.as_ptr().add(4 * q)));
            }
            let mut padded = [0.0; LANES];
            padded[..x.len()].copy_from_slice(x);
            cast(padded)
        }
        fn store(v: F, out: &mut [f32]) {
            if out.len() >= LANES {
                quarters!(|q| vst1q_f32(out.as_mut_ptr().add(4 * q), v[q]));
            } else {
                out.copy_from_slice(&cast::<F, [f32; LANES]>(v)[..out.len()]);
            }
        }
        // `vreinterpret` would be a call: for f16 it asks for an extension that converting does not.
        fn load_f16(x: &[u8; 32]) -> F {
            let halves = transmute::<[u8; 32], [float16x4_t; 4]>(*x);
            quarters!(|q| vcvt_f32_f16(halves[q]))
        }
        fn store_f16(v: F, out: &mut [u8; 32]) {
            *out = transmute::<[float16x4_t; 4], [u8; 32]>(quarters!(|q| vcvt_f16_f32(v[q])))
        }
        fn add(a: F, b: F) -> F { quarters!(|q| vaddq_f32(a[q], b[q])) }
        fn sub(a: F, b: F) -> F { quarters!(|q| vsubq_f32(a[q], b[q])) }
        fn mul(a: F, b: F) -> F { quarters!(|q| vmulq_f32(a[q], b[q])) }
        fn div(a: F, b: F) -> F { quarters!(|q| vdivq_f32(a[q], b[q])) }
        fn fma(a: F, b: F, c: F) -> F { quarters!(|q| vfmaq_f32(c[q], a[q], b[q])) }
        // Neither `fmax` nor `fmaxnm` has the rule for NaN that the trait asks for.
        fn max(a: F, b: F) -> F { quarters!(|q| vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q])) }
        fn swap_pairs(v: F) -> F { quarters!(|q| vrev64q_f32(v[q])) }
        fn sum(v: F) -> f32 { vaddvq_f32(fold!(vaddq_f32, v)) }
        fn largest(v: F) -> f32 { vmaxnmvq_f32(fold!(vmaxnmq_f32, v)) }
        fn not_less(a: F, b: F) -> u16 {
            let bits: [uint32x4_t; 4] = cast(LANE_BITS);
            let masks = quarters!(|q| vbicq_u32(bits[q], vcltq_f32(a[q], b[q])));
            vaddvq_u32(fold!(vorrq_u32, masks)) as u16
        }
        fn select(mask: u16, a: F, b: F) -> F {
            let (mask, bits): (_, [uint32x4_t; 4]) = (vdupq_n_u32(mask.into()), cast(LANE_BITS));
            quarters!(|q| vbslq_f32(vtstq_u32(mask, bits[q]), a[q], b[q]))
        }
        fn where_less(a: F, b: F, then: F, otherwise: F) -> F {
            quarters!(|q| vbslq_f32(vcltq_f32(a[q], b[q]), then[q], otherwise[q]))
        }

        fn round(v: F) -> I { quarters!(|q| vcvtnq_s32_f32(v[q])) }
        fn float(v: I) -> F { quarters!(|q| vcvtq_f32_s32(v[q])) }
        fn bits(v: F) -> I { quarters!(|q| vreinterpretq_s32_f32(v[q])) }
        fn with_bits(v: I) -> F { quarters!(|q| vreinterpretq_f32_s32(v[q])) }

        fn splat_int(x: i32) -> I { [vdupq_n_s32(x); 4] }
        fn load_int(x: &[u8; 64]) -> I {
            quarters!(|q| vreinterpretq_s32_u8(vld1q_u8(x.as_ptr().add(16 * q))))
        }
        fn widen_i8(x: &[u8; 16]) -> I {
            let bytes = cast(*x);
            let words = [vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)];
            quarters!(|q| match q % 2 {
                0 => vmovl_s16(vget_low_s16(words[q / 2])),
                _ => vmovl_high_s16(words[q / 2]),
            })
        }
        fn widen_u16(x: &[u8; 32]) -> I {
            let words = cast::<_, [uint16x4_t; 4]>(*x);
            quarters!(|q| vreinterpretq_s32_u32(vmovl_u16(words[q])))
        }
        fn narrow_i8(v: I, out: &mut [u8; 16]) {
            let [low, high] = low_halves!(v);
            *out = cast(vuzp1q_u8(cast(low), cast(high)))
        }
        fn narrow_u16(v: I, out: &mut [u8; 32]) { *out = cast(low_halves!(v)) }
        fn interleave(a: I, b: I) -> [I; 2] {
            let [p, q, r, s] = quarters!(|q| [vzip1q_s32(a[q], b[q]), vzip2q_s32(a[q], b[q])]);
            [[p[0], p[1], q[0], q[1]], [r[0], r[1], s[0], s[1]]]
        }
        fn add_int(a: I, b: I) -> I { quarters!(|q| vaddq_s32(a[q], b[q])) }
        fn max_int(a: I, b: I) -> I { quarters!(|q| vmaxq_s32(a[q], b[q])) }
        fn largest_int(v: I) -> i32 { vmaxvq_s32(fold!(vmaxq_s32, v)) }
        fn and(a: I, b: I) -> I { quarters!(|q| vandq_s32(a[q], b[q])) }
        fn or(a: I, b: I) -> I { quarters!(|q| vorrq_s32(a[q], b[q])) }
        fn xor(a: I, b: I) -> I { quarters!(|q| veorq_s32(a[q], b[q])) }
        fn shl(v: I, count: u32) -> I { quarters!(|q| vshlq_s32(v[q], vdupq_n_s32(count as i32))) }
        fn shr(v: I, count: u32) -> I {
            quarters!(|q| cast(vshlq_u32(cast(v[q]), vdupq_n_s32(-(count as i32)))))
        }
        // With zeros shifted in, a high nibble needs no mask.
        fn shr_bytes(v: I, count: u32) -> I {
            quarters!(|q| cast(vshlq_u8(cast(v[q]), vdupq_n_s8(-(count as i8)))))
        }
        fn sixteenth(v: I) -> I { quarters!(|q| vshrq_n_s32::<4>(v[q])) }
        fn lookup(table: &[u8; 16], v: I) -> I {
            quarters!(|q| cast(vqtbl1q_u8(cast(*table), cast(v[q]))))
        }

        // The products are of signed bytes. Narrower codes are such already, and 8-bit ones become
        // so by losing their zero point, which leaves nothing to correct.
        fn dot_open(bits: u32, correction: i32) -> I {
            [vdupq_n_s32(if bits < 8 { correction } else { 0 }); 4]
        }
        fn dot(bits: u32, sum: I, codes: I, x: i32) -> I {
            let zero_point = vdupq_n_s8(if bits < 8 { 0 } else { i8::MIN });
            quarters!(|q| {
                let codes = veorq_s8(cast(codes[q]), zero_point);
                if DOT { signed_dot(sum[q], codes, x) } else { pairwise_dot(sum[q], codes, x) }
            })
        }
    }
}
