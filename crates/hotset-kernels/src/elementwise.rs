//! Norms, rotary positions, activations and other lane-by-lane arithmetic.

use crate::{
    Kernels,
    reduce::{dot, total},
    simd::{LANES, Simd},
};

/// The nonlinearity of a feed-forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU through the error function.
    Gelu,
    /// GELU through its tanh approximation.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
}

/// Stores `$value` over each vector of `$out`, with the named slices loaded from the same place.
macro_rules! map_lanes {
    ($s:ident, $out:ident $(, $input:ident)* => $value:expr) => {{
        $(assert_eq!($input.len(), $out.len());)*
        let (whole, tail) = $out.as_chunks_mut::<LANES>();
        $(let $input = $input.as_chunks::<LANES>();)*
        for (_index, target) in whole.iter_mut().enumerate() {
            $(let $input = $s.load(&$input.0[_index]);)*
            let $out = $s.load(target);
            $s.store($value, target);
        }
        if !tail.is_empty() {
            $(let $input = $s.load($input.1);)*
            let $out = $s.load(tail);
            $s.store($value, tail);
        }
    }};
}

impl Kernels {
    /// `out = x / rms(x) * weight`.
    pub fn rms_norm(self, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        dispatch!(self, |s| {
            let scale = s.splat(1.0 / (dot(s, x, x) / x.len() as f32 + epsilon).sqrt());
            map_lanes!(s, out, x, weight => { let _ = out; s.mul(s.mul(x, scale), weight) })
        })
    }

    /// `out = (x - mean(x)) / deviation(x) * weight + bias`.
    pub fn layer_norm(
        self,
        x: &[f32],
        weight: &[f32],
        bias: &[f32],
        epsilon: f32,
        out: &mut [f32],
    ) {
        dispatch!(self, |s| {
            let mean = s.splat(total(s, x) / x.len() as f32);
            map_lanes!(s, out, x => { let _ = out; s.sub(x, mean) });
            let scale = s.splat(1.0 / (dot(s, out, out) / x.len() as f32 + epsilon).sqrt());
            map_lanes!(s, out, weight, bias => s.fma(s.mul(out, scale), weight, bias))
        })
    }

    /// `x += scale * y`.
    pub fn add_scaled(self, x: &mut [f32], scale: f32, y: &[f32]) {
        dispatch!(self, |s| map_lanes!(s, x, y => s.fma(y, s.splat(scale), x)))
    }

    /// `x += a * b`, element by element.
    pub fn add_product(self, x: &mut [f32], a: &[f32], b: &[f32]) {
        dispatch!(self, |s| map_lanes!(s, x, a, b => s.fma(a, b, x)))
    }

    /// `x *= y`, element by element.
    pub fn multiply(self, x: &mut [f32], y: &[f32]) {
        dispatch!(self, |s| map_lanes!(s, x, y => s.mul(x, y)))
    }

    /// `x *= factor`.
    pub fn scale(self, x: &mut [f32], factor: f32) {
        dispatch!(self, |s| map_lanes!(s, x => s.mul(x, s.splat(factor))))
    }

    /// Applies `activation` to `x`.
    pub fn activate(self, activation: Activation, x: &mut [f32]) {
        dispatch!(self, |s| match activation {
            Activation::Silu => map_lanes!(s, x => times_sigmoid(s, x, x)),
            Activation::Gelu => map_lanes!(s, x => gelu(s, x)),
            Activation::GeluTanh => map_lanes!(s, x => gelu_tanh(s, x)),
            Activation::Relu => map_lanes!(s, x => s.max(s.zero(), x)),
        })
    }

    /// Replaces `x` with `e^(scale * (x - largest(x)))`, and returns the sum of those.
    pub fn exponentiate(self, x: &mut [f32], scale: f32) -> f32 {
        let largest = self.largest(x);
        dispatch!(self, |s| {
            let (largest, scale) = (s.splat(largest), s.splat(scale));
            map_lanes!(s, x => weight_of(s, s.mul(s.sub(x, largest), scale)));
            total(s, x)
        })
    }

    /// Turns `x` into probabilities.
    pub fn softmax(self, x: &mut [f32]) {
        let sum = self.exponentiate(x, 1.0);
        self.scale(x, 1.0 / sum);
    }

    /// Rotates adjacent pairs at the start of each head: `x[i] = x[i] * cos[i] + x[i ^ 1] * sin[i]`.
    pub fn rotate(self, heads: &mut [f32], head_dim: usize, cos: &[f32], sin: &[f32]) {
        dispatch!(self, |s| {
            let mut rest = heads;
            while let Some((head, after)) = rest.split_at_mut_checked(head_dim) {
                let x = &mut head[..cos.len()];
                map_lanes!(s, x, cos, sin => s.fma(x, cos, s.mul(s.swap_pairs(x), sin)));
                rest = after;
            }
        })
    }
}

/// `e^x` for `x <= 0`, and exactly zero where it is too small to matter beside `e^0`.
///
/// Zero keeps masked positions out of a sum, and denormals out of the multipliers.
#[inline(always)]
pub(crate) fn weight_of<S: Simd>(s: S, x: S::F) -> S::F {
    s.where_less(x, s.splat(-60.0), s.zero(), s.exp_in_range(x))
}

#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::F, of: S::F) -> S::F {
    s.div(x, s.add(s.splat(1.0), s.exp(s.sub(s.zero(), of))))
}

#[inline(always)]
fn gelu_tanh<S: Simd>(s: S, x: S::F) -> S::F {
    // (1 + tanh(y)) / 2 is sigmoid(2y).
    const SLOPE: f32 = 1.595_769_2;
    let inner = s.fma(s.mul(x, x), s.splat(SLOPE * 0.044_715), s.splat(SLOPE));
    times_sigmoid(s, x, s.mul(x, inner))
}

/// The normal tail comes from Abramowitz and Stegun's formula 7.1.26.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let size = s.with_bits(s.magnitude(x));
    let slope = s.splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2);
    let t = s.div(s.splat(1.0), s.fma(size, slope, s.splat(1.0)));
    let mut series = s.splat(-0.5 * SERIES[0]);
    for coefficient in &SERIES[1..] {
        series = s.fma(series, t, s.splat(-0.5 * coefficient));
    }
    let density = weight_of(s, s.mul(s.mul(x, x), s.splat(-0.5)));
    s.fma(s.mul(s.mul(series, t), size), density, s.max(s.zero(), x))
}
