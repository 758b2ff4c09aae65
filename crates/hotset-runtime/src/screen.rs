//! An exact screen for the head: a 4-bit copy that rules most rows out, with a proof.
//!
//! Write a row as `w = m + s + e`: the mean row, its 4-bit rounding, and the error. Write a hidden
//! state as `x = sum(a[j] * u[j]) + r` for a few fixed directions `u`, and let `q` be the 8-bit
//! rounding of `r`. Then for any `m`, `u` and `a`,
//!
//! ```text
//! w.x = m.x + sum(a[j] * (w - m).u[j]) + s.q + s.(r - q) + e.r
//! ```
//!
//! The products `(w - m).u[j]` are stored, and the last two terms are at most
//! `|s| |r - q| + |e| |r|`. Hidden states are dominated by a few directions, so `|r|` is small.

use std::{io, ops::Range};

use bytemuck::cast_slice;
use hotset_format::{Tensor, Unpacked};
use hotset_kernels::{BLOCK, Codes, Kernels, Layout, Row, TILE_ROWS, Tiles};
use hotset_plan as plan;
use hotset_topology::os::Region;

use crate::model::Model;

pub(crate) struct Screen {
    pub basis: Basis,
    /// One for each worker.
    pub shards: Vec<ScreenShard>,
}

pub(crate) struct Basis {
    shape: plan::Screen,
    mean: Vec<f32>,
    /// Of length one or zero, and close to orthogonal.
    directions: Vec<Vec<f32>>,
}

/// The copy and its side columns, in turn for each band of rows.
pub(crate) struct ScreenShard {
    arena: Region,
    pub rows: Range<usize>,
    /// The true rows, in the head's type, of which few are read.
    pub exact: Tensor,
}

/// Rows whose bounds stay in the L1 cache between the two products.
pub(crate) const BAND: usize = 1024;

impl Basis {
    /// Finds the directions that dominate the sample `states`.
    pub fn new(model: &Model, shape: plan::Screen, mut states: Vec<Vec<f32>>) -> Self {
        const SAMPLED_ROWS: usize = 256;
        const POWER_STEPS: usize = 6;
        let (kernels, width) = (model.kernels, model.spec.width);
        let (head, mut mean) = (model.checkpoint.tensor(&model.plan.head.weight), vec![0.0; width]);
        for sample in 0..SAMPLED_ROWS {
            let row = sample * head.rows() / SAMPLED_ROWS;
            kernels.add_scaled(
                &mut mean,
                1.0 / SAMPLED_ROWS as f32,
                &head.slice(row..row + 1).to_values(),
            );
        }

        let mut directions = Vec::new();
        for index in 0..shape.directions {
            let mut direction = states[index % states.len()].clone();
            for _ in 0..POWER_STEPS {
                let mut next = vec![0.0; width];
                states.iter().for_each(|state| {
                    kernels.add_scaled(&mut next, kernels.dot(state, &direction), state)
                });
                let scale = 1.0 / length(kernels, &next);
                kernels.scale(&mut next, scale);
                direction = if scale.is_normal() { next } else { vec![0.0; width] };
            }
            states.iter_mut().for_each(|state| _ = take_out(kernels, state, &direction));
            directions.push(direction);
        }
        Self { shape, mean, directions }
    }

    pub fn side_columns(&self) -> usize {
        self.shape.side_columns()
    }

    /// Encodes `hidden` for the copy and for the side columns, and returns `m.x`: the two products
    /// and that add up to at least each logit as the head's own kernel would round it.
    pub fn encode(
        &self,
        kernels: Kernels,
        hidden: &[f32],
        [rest, lost]: [&mut [f32]; 2],
        (for_copy, for_side): (&mut [u32], &mut [u32]),
    ) -> f32 {
        let (mut side, count) = ([0.0; BLOCK], self.directions.len());
        rest.copy_from_slice(hidden);
        for (share, direction) in side.iter_mut().zip(&self.directions) {
            *share = take_out(kernels, rest, direction);
        }
        kernels.encode_with_loss(plan::Screen::LAYOUT, rest, for_copy, lost);

        // Two planes miss at most 8.8e-5 of the input's length. A sum of `n` f32 terms is off by
        // at most `n * 2^-24` of the sum of their sizes, and each term here passes through four
        // sums at most: the head's, the screen's, and those that built the two sides.
        let terms = (hidden.len() / BLOCK + 2 * BLOCK + 2 * count) as f32;
        let rounding = 9e-5 + 2.0 * terms * f32::EPSILON;
        let sizes = length(kernels, hidden) + side.iter().map(|share| share.abs()).sum::<f32>();
        side[count] = length(kernels, rest);
        side[count + 1] = length(kernels, lost) + rounding * sizes + f32::MIN_POSITIVE.sqrt();
        kernels.encode(Layout::F32, &side[..count + 2], for_side);
        kernels.dot(&self.mean, hidden)
    }
}

/// Removes `direction` from `vector`, and returns how much of it there was.
fn take_out(kernels: Kernels, vector: &mut [f32], direction: &[f32]) -> f32 {
    let share = kernels.dot(vector, direction);
    kernels.add_scaled(vector, -share, direction);
    share
}

fn length(kernels: Kernels, vector: &[f32]) -> f32 {
    kernels.dot(vector, vector).sqrt()
}

impl ScreenShard {
    /// Builds `worker`'s rows, on that worker.
    pub fn build(model: &Model, basis: &Basis, worker: usize) -> io::Result<Self> {
        let (kernels, head, cols) = (model.kernels, &model.plan.head, model.spec.width);
        let rows = head.rows(worker..worker + 1);
        let stored = model.checkpoint.tensor(&head.weight).slice(rows.clone());
        let exact = stored.to_dtype(head.dtype);
        if stored.dtype() != head.dtype {
            stored.release();
        }

        let mut arena = Region::dense(basis.shape.bytes(rows.len(), cols))?;
        let (count, blocks) = (basis.directions.len(), cols.div_ceil(BLOCK));
        let (copy_tile, side_tile) =
            (plan::Screen::LAYOUT.tile_bytes(cols), Layout::F32.tile_bytes(count + 2));
        let (mut values, mut side, mut scratch) =
            (vec![0.0; cols], vec![0.0; count + 2], Unpacked::default());
        let (mut codes, mut scales) = (vec![0; blocks * BLOCK], vec![0; blocks]);
        // Squares below the smallest float vanish from a length.
        let (mean_length, underflow) =
            (length(kernels, &basis.mean), (cols as f32 * f32::MIN_POSITIVE).sqrt());
        for (band, out) in arena.chunks_mut(basis.shape.bytes(BAND, cols)).enumerate() {
            let len = BAND.min(rows.len() - band * BAND);
            let (copy, sides) = out.split_at_mut(len.div_ceil(TILE_ROWS) * copy_tile);
            for row in 0..len {
                head.dtype.decode(exact.row(band * BAND + row), &mut values, &mut scratch);
                kernels.add_scaled(&mut values, -1.0, &basis.mean);
                for (product, direction) in side.iter_mut().zip(&basis.directions) {
                    *product = kernels.dot(&values, direction);
                }
                side[count] =
                    kernels.round_to_four_bits(&values, &mut codes, &mut scales).sqrt() + underflow;
                // At least the length of `w`, of `w - m` and of `s`.
                side[count + 1] =
                    length(kernels, &values) + mean_length + side[count] + 2.0 * underflow;

                let (tile, lane) = (row / TILE_ROWS, row % TILE_ROWS);
                let rounded =
                    Row::Codes(Codes { codes: &codes, scales: &scales, ..Codes::default() });
                plan::Screen::LAYOUT.pack_row(
                    cols,
                    rounded,
                    &mut copy[tile * copy_tile..][..copy_tile],
                    lane,
                );
                Layout::F32.pack_row(
                    count + 2,
                    Row::Floats(cast_slice(&side)),
                    &mut sides[tile * side_tile..][..side_tile],
                    lane,
                );
            }
        }
        Ok(Self { arena, rows, exact })
    }

    /// Each band's first token, its copy and its side columns.
    pub fn bands<'a>(
        &'a self,
        basis: &'a Basis,
    ) -> impl Iterator<Item = (usize, Tiles<'a>, Tiles<'a>)> {
        let (cols, layout) = (basis.mean.len(), plan::Screen::LAYOUT);
        self.rows.clone().step_by(BAND).zip(self.arena.chunks(basis.shape.bytes(BAND, cols))).map(
            move |(first, band)| {
                let (copy, side) =
                    band.split_at(layout.matrix_bytes(BAND.min(self.rows.end - first), cols));
                (
                    first,
                    Tiles::new(layout, cols, copy),
                    Tiles::new(Layout::F32, basis.side_columns(), side),
                )
            },
        )
    }

    pub fn bytes(&self) -> &[u8] {
        &self.arena
    }
}
