//! An exact screen for the head: a 4-bit copy that rules most rows out, with a proof.
//!
//! Write a hidden state as `x = sum(a[j] * u[j]) + r` for a few fixed directions `u`. Scale the
//! columns by `d`, and let `q` be the 8-bit rounding of `y = r / d`. Write a row, less the mean row
//! `m` and times `d`, as its 4-bit rounding and the error: `(w - m) * d = s + e`. Then, whatever
//! `m`, `u`, `a` and `d` are,
//!
//! ```text
//! w.x = m.x + sum(a[j] * (w - m).u[j]) + s.q + s.(y - q) + e.y
//! ```
//!
//! The products `(w - m).u[j]` are stored, and the last two terms are at most
//! `|s| |y - q| + |e| |y|`. As `|y - q|` is close to a fixed share `t` of `|y|`, one more stored
//! number, `|e| + t |s|`, covers both, and the longest `s` covers any excess.

mod basis;
mod policy;

use std::ops::Range;

use basis::{Basis, length, underflow};
use bytemuck::cast_slice;
use hotset_format::{Reader, Unpacked};
use hotset_kernels::{BLOCK, Codes, Kernels, Layout, Rows, TILE_ROWS, Tiles};
use hotset_plan as plan;
use hotset_topology::os::Region;

use crate::{Result, model::Model};

/// The `t` of the bound.
const USUAL_LOSS: f32 = 0.005;

/// Frequent tokens have low ids and are the hardest to rule out, so the vocabulary is dealt to the
/// workers a band at a time.
pub(crate) struct Screen {
    basis: Basis,
    shards: Vec<ScreenShard>,
    vocab: usize,
    band: usize,
    row_bytes: usize,
    lookahead: usize,
    longest: Longest,
}

pub(crate) struct ScreenShard {
    /// For each band, its copy and then its side columns.
    arena: Region,
    /// The true rows in the head's type, in huge pages since they are read at random.
    exact: Region,
    longest: Longest,
}

/// Bounds on lengths over all rows.
#[derive(Clone, Copy, Default)]
struct Longest {
    /// Of `s`.
    copy: f32,
    /// Of `s`, of `w`, and of `w - m`.
    any: f32,
}

impl Longest {
    /// Keeps a NaN, which then rules nothing out.
    fn max(self, other: Self) -> Self {
        let max = |a: f32, b: f32| std::cmp::max_by(a.abs(), b.abs(), f32::total_cmp);
        Self { copy: max(self.copy, other.copy), any: max(self.any, other.any) }
    }
}

fn band_rows(vocab: usize, workers: usize) -> usize {
    (vocab / (16 * workers)).clamp(TILE_ROWS, 1024).next_power_of_two()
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
    pub fn new(model: &Model, basis: Basis, shards: Vec<ScreenShard>) -> Self {
        Self {
            vocab: model.spec.vocab,
            band: band_rows(model.spec.vocab, shards.len()),
            row_bytes: model.plan.head.dtype.row_bytes(model.spec.width),
            lookahead: model.lookahead(),
            longest: shards
                .iter()
                .map(|shard| shard.longest)
                .fold(Longest::default(), Longest::max),
            basis,
            shards,
        }
    }

    /// Words in a hidden state as encoded for the copy, and for the side columns.
    pub fn input_words(&self, kernels: Kernels) -> [usize; 2] {
        [
            kernels.encoded_len(plan::Screen::LAYOUT, self.basis.width()),
            kernels.encoded_len(Layout::F32, self.basis.shape().side_columns()),
        ]
    }

    /// Encodes `hidden` for the copy and for the side columns. Their two products and the returned
    /// offset add up to at least each logit, as the head's own kernel would round it.
    pub fn encode(
        &self,
        kernels: Kernels,
        hidden: &[f32],
        [rest, lost]: [&mut [f32]; 2],
        (for_copy, for_side): (&mut [u32], &mut [u32]),
    ) -> f32 {
        let (mut side, count) = ([0.0; BLOCK], self.basis.shape().directions);
        rest.copy_from_slice(hidden);
        self.basis.split_state(kernels, rest, &mut side);
        kernels.encode_with_loss(plan::Screen::LAYOUT, rest, for_copy, lost);
        let [whole, rest, lost] =
            [hidden, rest, lost].map(|vector| length(kernels, vector) + underflow(hidden.len()));

        // Two planes miss at most 8.8e-5 of the input's length. A sum of `n` f32 terms is off by
        // at most `n * 2^-24` of the sum of their sizes, and a term here passes through at most
        // four such sums: the head's, the screen's, and those that built its two sides.
        let terms = (hidden.len() / BLOCK + 2 * BLOCK + 2 * count) as f32;
        let sizes = whole + rest + side.iter().map(|share| share.abs()).sum::<f32>();
        let rounding = (9e-5 * whole + 2.0 * terms * f32::EPSILON * sizes) * self.longest.any;
        side[count] = rest;
        kernels.encode(Layout::F32, &side[..=count], for_side);
        kernels.dot(&self.basis.mean, hidden)
            + (lost - USUAL_LOSS * rest).max(0.0) * self.longest.copy
            + rounding
    }

    /// The tokens of each band of `shards`.
    pub fn bands(&self, shards: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (vocab, band, workers) = (self.vocab, self.band, self.shards.len());
        shards.flat_map(move |shard| bands(vocab, band, shard, workers))
    }

    /// The shard of `token`, and how many rows come before it there.
    #[inline]
    fn place(&self, token: usize) -> (&ScreenShard, usize) {
        let (band, workers) = (token >> self.band.ilog2(), self.shards.len());
        (&self.shards[band % workers], band / workers * self.band + (token & (self.band - 1)))
    }

    /// The copy and the side columns of a band.
    pub fn tiles(&self, band: Range<usize>) -> [Tiles<'_>; 2] {
        let ((shard, before), shape, cols) =
            (self.place(band.start), self.basis.shape(), self.basis.width());
        let bytes = &shard.arena[shape.bytes(before, cols)..][..shape.bytes(band.len(), cols)];
        let (copy, side) = bytes.split_at(plan::Screen::LAYOUT.matrix_bytes(band.len(), cols));
        [
            Tiles::new(plan::Screen::LAYOUT, cols, copy),
            Tiles::new(Layout::F32, shape.side_columns(), side),
        ]
        .map(|tiles| tiles.with_lookahead(self.lookahead))
    }

    /// A true row of the head.
    #[inline]
    pub fn exact_row(&self, token: usize) -> &[u8] {
        let (shard, before) = self.place(token);
        &shard.exact[before * self.row_bytes..][..self.row_bytes]
    }

    /// What `worker` streams through.
    pub fn bytes(&self, worker: usize) -> &[u8] {
        &self.shards[worker].arena
    }
}

impl ScreenShard {
    /// Builds `worker`'s bands, on that worker.
    pub fn build(model: &Model, basis: &Basis, worker: usize) -> Result<Self> {
        let (kernels, head, cols, workers) =
            (model.kernels, &model.plan.head, model.spec.width, model.shards.len());
        let (shape, band, row_bytes) =
            (basis.shape(), band_rows(model.spec.vocab, workers), head.dtype.row_bytes(cols));
        let bands = bands(model.spec.vocab, band, worker, workers);
        let rows = bands.clone().map(|band| band.len()).sum();
        let (mut arena, mut exact) =
            (Region::dense(shape.bytes(rows, cols))?, Region::dense(rows * row_bytes)?);

        let (count, blocks) = (shape.directions, cols.div_ceil(BLOCK));
        let (copy_tile, side_tile) =
            (plan::Screen::LAYOUT.tile_bytes(cols), Layout::F32.tile_bytes(count + 1));
        let (mut values, mut scratch, mut longest) =
            (vec![0.0; cols], Unpacked::default(), Longest::default());
        // The codes, scales and side columns of a tile's rows.
        let mut lanes: [_; TILE_ROWS] = std::array::from_fn(|_| {
            (vec![0; blocks * BLOCK], vec![0; blocks], vec![0.0; count + 1])
        });
        let (mean_length, underflow) = (length(kernels, &basis.mean), underflow(cols));
        let mut reader = Reader::default();
        let outputs =
            arena.chunks_mut(shape.bytes(band, cols)).zip(exact.chunks_mut(band * row_bytes));
        for (tokens, (out, exact)) in bands.zip(outputs) {
            let stored = model.checkpoint.tensor(&head.weight).slice(tokens.clone());
            let converted = stored.fetch(&mut reader)?.to_dtype(head.dtype);
            let (copy, sides) = out.split_at_mut(tokens.len().div_ceil(TILE_ROWS) * copy_tile);
            for (row, exact) in exact.chunks_exact_mut(row_bytes).enumerate() {
                let (codes, scales, side) = &mut lanes[row % TILE_ROWS];
                exact.copy_from_slice(converted.row(row));
                head.dtype.decode(exact, &mut values, &mut scratch);
                let centred = basis.split_row(kernels, &mut values, side);
                let error = kernels.round_to_four_bits(&values, codes, scales).sqrt() + underflow;
                let size = length(kernels, &values) + error + underflow;
                side[count] = error + USUAL_LOSS * size;
                longest = longest.max(Longest {
                    copy: size,
                    any: size.max(centred + mean_length + 2.0 * underflow),
                });

                let (tile, filled) = (row / TILE_ROWS, row % TILE_ROWS + 1);
                if filled == TILE_ROWS || row + 1 == tokens.len() {
                    let rounded = lanes.each_ref().map(|(codes, scales, _)| Codes {
                        codes,
                        scales,
                        ..Codes::default()
                    });
                    let out = &mut copy[tile * copy_tile..][..copy_tile];
                    kernels.pack(plan::Screen::LAYOUT, cols, Rows::Codes(&rounded[..filled]), out);
                    let columns = lanes.each_ref().map(|lane| cast_slice(&lane.2));
                    let out = &mut sides[tile * side_tile..][..side_tile];
                    kernels.pack(Layout::F32, count + 1, Rows::Floats(&columns[..filled]), out);
                }
            }
        }
        Ok(Self { arena, exact, longest })
    }
}
