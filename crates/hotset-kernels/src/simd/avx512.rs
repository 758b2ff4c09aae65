//! One 512-bit register to a vector.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, mem::transmute};

use super::{LANES, Simd, first_lanes};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
fn with_bf16<R>(body: impl FnOnce() -> R) -> R {
    body()
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type F = __m512;
    type I = __m512i;

    const WIDE: bool = true;
    const NATIVE_DOT: bool = true;
    const NATIVE_BF16: bool = BF16;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        unsafe { if BF16 { with_bf16(body) } else { with_vnni(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn load(x: &[f32]) -> __m512 {
            if x.len() >= LANES {
                _mm512_loadu_ps(x.as_ptr())
            } else {
                _mm512_maskz_loadu_ps(first_lanes(x.len()), x.as_ptr())
            }
        }
        fn store(v: __m512, out: &mut [f32]) {
            if out.len() >= LANES {
                _mm512_storeu_ps(out.as_mut_ptr(), v)
            } else {
                _mm512_mask_storeu_ps(out.as_mut_ptr(), first_lanes(out.len()), v)
            }
        }
        fn load_f16(x: &[u8; 32]) -> __m512 { _mm512_cvtph_ps(bytemuck::cast(*x)) }
        fn store_f16(v: __m512, out: &mut [u8; 32]) {
            *out = bytemuck::cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn swap_pairs(v: __m512) -> __m512 { _mm512_permute_ps::<0b10_11_00_01>(v) }
        fn sum(v: __m512) -> f32 { _mm512_reduce_add_ps(v) }
        fn largest(v: __m512) -> f32 { _mm512_reduce_max_ps(v) }
        fn not_less(a: __m512, b: __m512) -> u16 { _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b) }
        fn select(mask: u16, a: __m512, b: __m512) -> __m512 { _mm512_mask_blend_ps(mask, b, a) }

        fn round(v: __m512) -> __m512i { _mm512_cvtps_epi32(v) }
        fn float(v: __m512i) -> __m512 { _mm512_cvtepi32_ps(v) }
        fn bits(v: __m512) -> __m512i { _mm512_castps_si512(v) }
        fn with_bits(v: __m512i) -> __m512 { _mm512_castsi512_ps(v) }

        fn splat_int(x: i32) -> __m512i { _mm512_set1_epi32(x) }
        fn load_int(x: &[u8; 64]) -> __m512i { _mm512_loadu_si512(x.as_ptr().cast()) }
        fn widen_i8(x: &[u8; 16]) -> __m512i { _mm512_cvtepi8_epi32(bytemuck::cast(*x)) }
        fn widen_u16(x: &[u8; 32]) -> __m512i { _mm512_cvtepu16_epi32(bytemuck::cast(*x)) }
        fn narrow_i8(v: __m512i, out: &mut [u8; 16]) {
            *out = bytemuck::cast(_mm512_cvtepi32_epi8(v))
        }
        fn narrow_u16(v: __m512i, out: &mut [u8; 32]) {
            *out = bytemuck::cast(_mm512_cvtepi32_epi16(v))
        }
        fn interleave(a: __m512i, b: __m512i) -> [__m512i; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)]
        }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn largest_int(v: __m512i) -> i32 { _mm512_reduce_max_epi32(v) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shl(v: __m512i, count: u32) -> __m512i {
            _mm512_sllv_epi32(v, _mm512_set1_epi32(count as i32))
        }
        fn shr(v: __m512i, count: u32) -> __m512i {
            _mm512_srlv_epi32(v, _mm512_set1_epi32(count as i32))
        }
        fn sixteenth(v: __m512i) -> __m512i { _mm512_srai_epi32::<4>(v) }
        fn lookup(table: &[u8; 16], v: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), v)
        }

        fn dot(_bits: u32, sum: __m512i, codes: __m512i, x: i32) -> __m512i {
            _mm512_dpbusd_epi32(sum, codes, _mm512_set1_epi32(x))
        }
        fn dot_bf16(sum: __m512, weights: __m512i, x: i32) -> __m512 {
            assert!(BF16);
            let weights = transmute::<__m512i, __m512bh>(weights);
            _mm512_dpbf16_ps(sum, weights, transmute::<__m512i, __m512bh>(_mm512_set1_epi32(x)))
        }
    }
}
