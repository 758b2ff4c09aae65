//! An exact screen for the head: a 4-bit copy that rules most rows out, with a proof.
//!
//! Take a few fixed directions `u`. Write a hidden state as `x = sum(a[j] * u[j]) + r`, and a row
//! less the mean row as `w - m = sum(p[j] * u[j]) + v`, where `p[j] = (w - m).u[j]`. Scale the
//! columns by `d`. Let `q` be the 8-bit rounding of `y = r / d`, and write `v * d = s + e` for its
//! 4-bit rounding and the error. Then, whatever `m`, `u`, `a` and `d` are,
//!
//! ```text
//! w.x = m.x + sum(p[j] * (a[j] + u[j].r)) + s.q + s.(y - q) + e.y
//! ```
//!
//! Each `p[j]` is stored, and the last two terms are at most `|s| |y - q| + |e| |y|`. As `|y - q|` is
//! close to a fixed share `t` of `|y|`, one more stored number, `|e| + t |s|`, covers both, and the
//! longest `s` covers any excess.

mod basis;
mod policy;
mod shard;

use std::ops::Range;

use basis::{Basis, length, underflow};
use hotset_kernels::{BLOCK, Kernels, Output, Sketch};

use shard::{Extremes, ScreenShard};

use crate::model::Model;

pub(crate) const LONGEST_BAND: usize = 1024;

/// The `t` of the bound.
const USUAL_LOSS: f32 = 0.006;

/// Frequent tokens have low ids and are the hardest to rule out, so the vocabulary is dealt to the
/// workers a band at a time.
pub(crate) struct Screen {
    basis: Basis,
    shards: Vec<ScreenShard>,
    extremes: Extremes,
    vocab: usize,
    band: usize,
    /// For each band, its shard and how many rows come before it there.
    places: Vec<(usize, usize)>,
    row_bytes: usize,
    lookahead: usize,
}

fn band_rows(vocab: usize, workers: usize) -> usize {
    (vocab / (16 * workers)).clamp(Sketch::ROWS, LONGEST_BAND).next_power_of_two()
}

fn bands(
    vocab: usize,
    band: usize,
    worker: usize,
    workers: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    (worker * band..vocab).step_by(workers * band).map(move |first| first..vocab.min(first + band))
}

impl Screen {
    fn new(model: &Model, basis: Basis, shards: Vec<ScreenShard>) -> Self {
        let (vocab, workers) = (model.spec.vocab, shards.len());
        let band = band_rows(vocab, workers);
        Self {
            extremes: shards
                .iter()
                .map(|shard| shard.extremes)
                .fold(Extremes::default(), Extremes::max),
            vocab,
            band,
            places: (0..vocab.div_ceil(band))
                .map(|at| (at % workers, at / workers * band))
                .collect(),
            row_bytes: model.plan.head.dtype.row_bytes(model.spec.width),
            lookahead: model.lookahead(),
            basis,
            shards,
        }
    }

    pub fn sketch(&self) -> Sketch {
        self.basis.sketch
    }

    /// Encodes `hidden` for the copy. Its products and the returned offset add up to at least each
    /// logit, as the head's own kernel would round it.
    pub fn encode(
        &self,
        kernels: Kernels,
        hidden: &[f32],
        line: &mut [f32],
        out: &mut [u32],
    ) -> f32 {
        let (sketch, extremes) = (self.sketch(), self.extremes);
        let factors = &mut [0.0; BLOCK][..sketch.sides];
        line.copy_from_slice(hidden);
        self.basis.split_state(kernels, line, factors);
        let shares: f32 = factors.iter().map(|factor| factor.abs()).sum();
        let size = |vector: &[f32]| length(kernels, vector) + underflow(hidden.len());
        let (whole, rest) = (size(hidden), size(line));
        factors[sketch.sides - 1] = rest;
        kernels.encode_for_sketch(sketch, factors, line, out);

        // Two planes miss at most 8.8e-5 of the input's length. A sum of `n` f32 terms is off by
        // at most `n * 2^-24` of the sum of their sizes, and a term here passes through at most
        // six such sums: the head's, the screen's, and two that built each of its sides.
        let terms = (hidden.len() / BLOCK + 2 * BLOCK + 2 * sketch.sides) as f32;
        let rounding = 9e-5 * whole + 3.0 * terms * f32::EPSILON * (whole + rest + shares);
        kernels.dot(&self.basis.mean, hidden)
            + (size(line) - USUAL_LOSS * rest).max(0.0) * extremes.copy
            + shares * extremes.side_loss
            + rounding * extremes.any
    }

    /// The tokens below `end` of each band of `shards`.
    pub fn bands(
        &self,
        shards: Range<usize>,
        end: usize,
    ) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
        let (vocab, band, workers) = (self.vocab, self.band, self.shards.len());
        shards
            .flat_map(move |shard| bands(vocab, band, shard, workers))
            .map(move |band| band.start.min(end)..band.end.min(end))
    }

    /// The shard of `token`, and how many rows come before it there.
    #[inline]
    fn place(&self, token: usize) -> (&ScreenShard, usize) {
        let (shard, before) = self.places[token >> self.band.ilog2()];
        (&self.shards[shard], before + (token & (self.band - 1)))
    }

    /// Multiplies a band of the copy by encoded states, and gives each state's largest product.
    pub fn bound(
        &self,
        kernels: Kernels,
        band: Range<usize>,
        inputs: &[u32],
        (out, peaks): (Output<'_>, &mut [f32]),
    ) {
        peaks.fill(f32::NEG_INFINITY);
        let ((shard, before), sketch) = (self.place(band.start), self.sketch());
        let tiles = &shard.tiles[sketch.bytes(before)..][..sketch.bytes(band.len())];
        kernels.multiply_sketch(sketch, (tiles, self.lookahead), inputs, out, peaks);
    }

    /// A true row of the head.
    #[inline]
    pub fn exact_row(&self, token: usize) -> &[u8] {
        let (shard, before) = self.place(token);
        &shard.exact[before * self.row_bytes..][..self.row_bytes]
    }

    /// What `worker` streams through.
    pub fn bytes(&self, worker: usize) -> &[u8] {
        &self.shards[worker].tiles
    }
}
