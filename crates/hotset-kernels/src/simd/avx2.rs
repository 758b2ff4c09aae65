//! Two 256-bit registers to a vector.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{LANES, Simd, first_lanes};

type F = [__m256; 2];
type I = [__m256i; 2];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Evaluates `$body` for each half `$h`.
macro_rules! halves {
    (|$h:ident| $body:expr) => {
        [halves!($h = 0, $body), halves!($h = 1, $body)]
    };
    ($h:ident = $index:literal, $body:expr) => {{
        let $h: usize = $index;
        $body
    }};
}

/// Folds eight lanes into the first with the float operation `$op`.
macro_rules! fold {
    ($op:ident, $v:expr) => {{
        let v = $v;
        let v = $op(v, _mm256_permute2f128_ps::<1>(v, v));
        let v = $op(v, _mm256_permute_ps::<0b01_00_11_10>(v));
        _mm256_cvtss_f32($op(v, _mm256_movehdup_ps(v)))
    }};
}

/// Spreads the bits of `$mask` to the sign bits of the lanes.
macro_rules! spread {
    ($mask:expr) => {{
        let mask = _mm256_set1_epi32(i32::from($mask));
        [
            _mm256_sllv_epi32(mask, _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24)),
            _mm256_sllv_epi32(mask, _mm256_setr_epi32(23, 22, 21, 20, 19, 18, 17, 16)),
        ]
    }};
}

/// Eight products of codes this narrow fit a 16-bit sum.
const NARROW: u32 = 4;

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F;
    type I = I;

    const NATIVE_DOT: bool = VNNI;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `detect` saw these features.
        unsafe { if VNNI { with_vnni(body) } else { with_avx2(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> F { [_mm256_set1_ps(x); 2] }
        fn load(x: &[f32]) -> F {
            if x.len() >= LANES {
                return halves!(|h| _mm256_loadu_ps(x.as_ptr().add(8 * h)));
            }
            let mask = spread!(first_lanes(x.len()));
            halves!(|h| _mm256_maskload_ps(x.as_ptr().wrapping_add(8 * h), mask[h]))
        }
        fn store(v: F, out: &mut [f32]) {
            if out.len() >= LANES {
                halves!(|h| _mm256_storeu_ps(out.as_mut_ptr().add(8 * h), v[h]));
            } else {
                // A masked store is very slow on AMD.
                out.copy_from_slice(&bytemuck::cast::<F, [f32; LANES]>(v)[..out.len()]);
            }
        }
        fn load_f16(x: &[u8; 32]) -> F {
            halves!(|h| _mm256_cvtph_ps(_mm_loadu_si128(x.as_ptr().add(16 * h).cast())))
        }
        fn store_f16(v: F, out: &mut [u8; 32]) {
            *out = bytemuck::cast(halves!(|h| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v[h])))
        }
        fn add(a: F, b: F) -> F { halves!(|h| _mm256_add_ps(a[h], b[h])) }
        fn sub(a: F, b: F) -> F { halves!(|h| _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: F, b: F) -> F { halves!(|h| _mm256_mul_ps(a[h], b[h])) }
        fn div(a: F, b: F) -> F { halves!(|h| _mm256_div_ps(a[h], b[h])) }
        fn fma(a: F, b: F, c: F) -> F { halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: F, b: F) -> F { halves!(|h| _mm256_max_ps(a[h], b[h])) }
        fn swap_pairs(v: F) -> F { halves!(|h| _mm256_permute_ps::<0b10_11_00_01>(v[h])) }
        fn sum(v: F) -> f32 { fold!(_mm256_add_ps, _mm256_add_ps(v[0], v[1])) }
        fn largest(v: F) -> f32 { fold!(_mm256_max_ps, _mm256_max_ps(v[0], v[1])) }
        fn not_less(a: F, b: F) -> u16 {
            let masks = halves!(|h| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NLT_UQ>(a[h], b[h])));
            (masks[0] | masks[1] << 8) as u16
        }
        fn select(mask: u16, a: F, b: F) -> F {
            let mask = spread!(mask);
            halves!(|h| _mm256_blendv_ps(b[h], a[h], _mm256_castsi256_ps(mask[h])))
        }

        fn round(v: F) -> I { halves!(|h| _mm256_cvtps_epi32(v[h])) }
        fn float(v: I) -> F { halves!(|h| _mm256_cvtepi32_ps(v[h])) }
        fn bits(v: F) -> I { halves!(|h| _mm256_castps_si256(v[h])) }
        fn with_bits(v: I) -> F { halves!(|h| _mm256_castsi256_ps(v[h])) }

        fn splat_int(x: i32) -> I { [_mm256_set1_epi32(x); 2] }
        fn load_int(x: &[u8; 64]) -> I {
            halves!(|h| _mm256_loadu_si256(x.as_ptr().add(32 * h).cast()))
        }
        fn widen_i8(x: &[u8; 16]) -> I {
            halves!(|h| _mm256_cvtepi8_epi32(_mm_loadl_epi64(x.as_ptr().add(8 * h).cast())))
        }
        fn widen_u16(x: &[u8; 32]) -> I {
            halves!(|h| _mm256_cvtepu16_epi32(_mm_loadu_si128(x.as_ptr().add(16 * h).cast())))
        }
        fn narrow_i8(v: I, out: &mut [u8; 16]) {
            let words = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(v[0], v[1]));
            let high = _mm256_extracti128_si256::<1>(words);
            *out = bytemuck::cast(_mm_packs_epi16(_mm256_castsi256_si128(words), high))
        }
        fn narrow_u16(v: I, out: &mut [u8; 32]) {
            let words = _mm256_packus_epi32(v[0], v[1]);
            *out = bytemuck::cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(words))
        }
        fn interleave(a: I, b: I) -> [I; 2] {
            halves!(|h| {
                let (low, high) = (_mm256_unpacklo_epi32(a[h], b[h]), _mm256_unpackhi_epi32(a[h], b[h]));
                [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
            })
        }
        fn add_int(a: I, b: I) -> I { halves!(|h| _mm256_add_epi32(a[h], b[h])) }
        fn max_int(a: I, b: I) -> I { halves!(|h| _mm256_max_epi32(a[h], b[h])) }
        fn largest_int(v: I) -> i32 {
            let v = _mm256_max_epi32(v[0], v[1]);
            let v = _mm_max_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256::<1>(v));
            let v = _mm_max_epi32(v, _mm_shuffle_epi32::<0b01_00_11_10>(v));
            _mm_cvtsi128_si32(_mm_max_epi32(v, _mm_shuffle_epi32::<1>(v)))
        }
        fn and(a: I, b: I) -> I { halves!(|h| _mm256_and_si256(a[h], b[h])) }
        fn or(a: I, b: I) -> I { halves!(|h| _mm256_or_si256(a[h], b[h])) }
        fn xor(a: I, b: I) -> I { halves!(|h| _mm256_xor_si256(a[h], b[h])) }
        fn shl(v: I, count: u32) -> I {
            halves!(|h| _mm256_sllv_epi32(v[h], _mm256_set1_epi32(count as i32)))
        }
        fn shr(v: I, count: u32) -> I {
            halves!(|h| _mm256_srlv_epi32(v[h], _mm256_set1_epi32(count as i32)))
        }
        fn sixteenth(v: I) -> I { halves!(|h| _mm256_srai_epi32::<4>(v[h])) }
        fn lookup(table: &[u8; 16], v: I) -> I {
            let table = _mm256_broadcastsi128_si256(bytemuck::cast(*table));
            halves!(|h| _mm256_shuffle_epi8(table, v[h]))
        }

        fn dot_open(bits: u32, correction: i32) -> I {
            let corrected_here = VNNI || (NARROW < bits && bits < 8);
            [_mm256_set1_epi32(if corrected_here { correction } else { 0 }); 2]
        }
        fn dot(bits: u32, sum: I, codes: I, x: i32) -> I {
            let (x, ones) = (_mm256_set1_epi32(x), _mm256_set1_epi16(1));
            halves!(|h| if VNNI {
                _mm256_dpbusd_avx_epi32(sum[h], codes[h], x)
            } else if bits <= NARROW {
                _mm256_add_epi16(sum[h], _mm256_maddubs_epi16(codes[h], x))
            } else {
                let pairs = if bits < 8 {
                    _mm256_maddubs_epi16(codes[h], x)
                } else {
                    // Two products of 255 and 127 would saturate, so move the sign to the input.
                    let signed = _mm256_xor_si256(codes[h], _mm256_set1_epi8(i8::MIN));
                    _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(x, signed))
                };
                _mm256_add_epi32(sum[h], _mm256_madd_epi16(pairs, ones))
            })
        }
        fn dot_close(bits: u32, sum: I, correction: i32) -> I {
            if VNNI || bits > NARROW {
                return sum;
            }
            let (correction, ones) = (_mm256_set1_epi32(correction), _mm256_set1_epi16(1));
            halves!(|h| _mm256_add_epi32(_mm256_madd_epi16(sum[h], ones), correction))
        }
    }
}
