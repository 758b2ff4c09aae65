//! A worker's memory for activations and results, reserved once for the largest pass.

use std::io;

use hotset_format::{DType, FeedForward};
use hotset_kernels::{Attended, AttentionRoom, BLOCK, TILE_ROWS};
use hotset_plan::HEAD_PANEL;

use super::{
    Results,
    multiplier::Multiplier,
    team::{Arrays, LABEL_WORDS},
};
use crate::{
    MAX_BEST, MAX_ROWS, buffer::Buffer, model::Model, pass::Row, profile::Stopwatch,
    ranking::Ranking, screen::LONGEST_BAND,
};

/// Floats in a panel: products are finished a panel at a time, while it is in the L2 cache.
pub(super) const PANEL: usize = 64 << 10;
/// Queries that go through the KV cache together.
pub(super) const QUERY_BATCH: usize = 96;
/// Rows that go through the screen together.
pub(super) const SCREEN_BATCH: usize = 16;

/// Exact rows that are gathered before any is computed, so that their fetching overlaps.
pub(super) const CHOSEN: usize = 128;

/// Row strides, in floats.
#[derive(Clone, Copy, Debug)]
pub(super) struct Strides {
    pub residual: usize,
    /// Of each third of a projected row. A product writes whole tiles, so there is slack.
    pub projection: usize,
}

pub(crate) struct Scratch {
    pub(super) strides: Strides,
    pub(super) arrays: Arrays,
    /// The team's rows that are still in the pass.
    pub(super) rows: Vec<Row>,
    /// Space for two rows of any width.
    pub(super) lines: [Buffer<f32>; 2],
    pub(super) encoded: Buffer<u32>,
    /// A second place for encoded rows.
    pub(super) gathered: Buffer<u32>,
    pub(super) panel: Buffer<f32>,
    pub(super) queries: [Buffer<f32>; 2],
    pub(super) attended: Vec<Attended>,
    pub(super) attention_room: Box<AttentionRoom>,
    /// Each choice of an expert: the expert, the row and the weight.
    pub(super) routes: Vec<(usize, usize, f32)>,
    /// The experts that the next layer is expected to need.
    pub(super) guesses: Vec<usize>,
    /// Tokens whose exact logits are about to be computed.
    pub(super) chosen: Buffer<u32>,
    pub(super) stored_row: Vec<u8>,
    pub multiplier: Multiplier,
    /// A screen's upper bounds on the logits.
    pub(super) bounds: Buffer<f32>,
    /// The largest of those in each band.
    pub(super) peaks: Buffer<f32>,
    pub(super) seeds: [Ranking; SCREEN_BATCH],
    pub results: Results,
    pub stopwatch: Stopwatch,
}

impl Scratch {
    /// A row of the residual stream, and some padding.
    #[cfg(feature = "gpu")]
    pub fn residual(&self, row: usize) -> &[f32] {
        &self.arrays[super::Array::Residual][row * self.strides.residual..]
    }

    /// Also returns the words that an outbox must hold.
    pub fn new(model: &Model) -> io::Result<(Self, usize)> {
        let (spec, workers) = (&model.spec, model.plan.workers.len());
        let (mut hidden, mut hidden_row, mut experts, mut active) = (0, 0, 0, 0);
        for layer in &spec.layers {
            let (own, count, used, shared) = match layer.feed_forward {
                FeedForward::Dense { hidden } => (hidden, 0, 1, 0),
                FeedForward::Experts { hidden, count, active, shared, .. } => {
                    (hidden, count, active, shared.unwrap_or(0))
                }
            };
            (hidden, experts, active) =
                (own.max(shared).max(hidden), count.max(experts), used.max(active));
            hidden_row = hidden_row
                .max(used * own.next_multiple_of(BLOCK))
                .max(shared.next_multiple_of(BLOCK));
        }
        let latent = spec.latent.map_or(0, |sizes| {
            (spec.heads * sizes.query_dim().max(sizes.value_dim)).max(sizes.query_rank.unwrap_or(0))
        });
        let mixed = (spec.heads * spec.head_dim).max(spec.width).max(latent);
        let strides = Strides {
            residual: spec.width.next_multiple_of(TILE_ROWS),
            projection: mixed.max(experts).next_multiple_of(TILE_ROWS) + TILE_ROWS,
        };
        let thresholds = workers * SCREEN_BATCH * MAX_BEST;
        let [residual, projected, mixed_rows, hidden_rows] =
            [strides.residual, 3 * strides.projection, mixed, hidden_row].map(|row| MAX_ROWS * row);
        let widest = mixed.max(hidden).max(experts).next_multiple_of(BLOCK);
        let queries = QUERY_BATCH.max(spec.heads) * spec.head_dim;
        let vocab = spec.vocab.next_multiple_of(HEAD_PANEL);
        let encoded = 2 * MAX_ROWS * mixed.next_multiple_of(BLOCK);

        let scratch = Self {
            strides,
            arrays: Arrays::new([
                residual,
                projected.max(thresholds),
                mixed_rows,
                hidden_rows,
                hidden_rows,
            ])?,
            rows: Vec::with_capacity(MAX_ROWS),
            lines: [Buffer::new(widest)?, Buffer::new(widest)?],
            encoded: Buffer::new(encoded)?,
            gathered: Buffer::new(encoded)?,
            panel: Buffer::new(PANEL.max(vocab.div_ceil(HEAD_PANEL)))?,
            queries: [Buffer::new(queries)?, Buffer::new(queries)?],
            attended: Vec::with_capacity(QUERY_BATCH.max(spec.heads)),
            attention_room: Box::default(),
            routes: Vec::with_capacity(MAX_ROWS * active),
            guesses: Vec::with_capacity(experts),
            chosen: Buffer::new(CHOSEN + LONGEST_BAND + 4)?,
            stored_row: Vec::with_capacity(DType::F32.row_bytes(widest)),
            multiplier: Multiplier::new(model, widest)?,
            bounds: Buffer::new(SCREEN_BATCH * vocab)?,
            peaks: Buffer::new(SCREEN_BATCH * vocab / TILE_ROWS)?,
            seeds: std::array::from_fn(|_| Ranking::new()),
            results: Results::new(spec)?,
            stopwatch: Stopwatch::default(),
        };
        Ok((scratch, (projected + hidden_rows + residual).max(thresholds) + LABEL_WORDS))
    }
}
