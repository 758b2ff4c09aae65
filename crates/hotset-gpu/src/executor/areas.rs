//! Where each array lies in the work buffer, and so what a model needs beside its weights.

use hotset_format::{FeedForward, Mixer, ModelSpec};
use hotset_kernels::{BLOCK, KV_PAGE};

use hotset_plan::{Footprint, HEAD_PANEL};

use crate::{
    Gpu,
    pipelines::{BLOCK_VECTORS, head_words},
};

/// Outputs that go through the head together.
pub(super) const HEAD_BATCH: usize = 16;

/// What an [`Executor`](super::Executor) is made for.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The most tokens in a pass.
    pub rows: usize,
    /// Pages of [`KV_PAGE`] positions, for all sequences together.
    pub pages: usize,
    /// The bytes in the longest tile of any matrix.
    pub longest_tile: usize,
    /// The size of each of the two host buffers that uploads go through.
    pub stage_bytes: usize,
}

/// An array with a row for each token, or for each choice of an expert.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Area {
    pub start: u32,
    pub stride: u32,
}

impl Area {
    /// The same rows, from `column` on.
    pub fn from(self, column: usize) -> Self {
        Self { start: self.start + column as u32, ..self }
    }
}

#[derive(Debug)]
pub(super) struct Areas {
    pub residual: Area,
    /// Each rotary embedding's cosines and sines.
    pub turns: Area,
    pub table: Area,
    pub page_lists: u32,
    /// A mixer's projections, a router's logits, or a product that has a norm.
    pub projected: Area,
    /// Latent attention's queries and key, and then its sums.
    pub latent: [Area; 2],
    pub mixed: Area,
    pub hidden: Area,
    pub choices: u32,
    pub shares: u32,
    pub lists: u32,
    pub slots: u32,
    pub routed: Area,
    pub results: Area,
    /// For each output, its row; and for each, the two words that a summary asks for.
    pub outputs: [u32; 2],
    pub logits: Area,
    pub summaries: Area,
    pub words: usize,
    pub encoded_bytes: usize,
}

impl Areas {
    pub fn new(spec: &ModelSpec, Sizes { rows, pages, .. }: Sizes) -> Self {
        let (mut hidden, mut routed, mut experts, mut active) = (0, 0, 0, 0);
        for layer in &spec.layers {
            match layer.feed_forward {
                FeedForward::Dense { hidden: own } => hidden = own.max(hidden),
                FeedForward::Experts { hidden: own, count, active: used, shared, .. } => {
                    (routed, experts, active) =
                        (own.max(routed), count.max(experts), used.max(active));
                    hidden = shared.unwrap_or(0).max(hidden);
                }
            }
        }
        let queries = spec.heads * spec.head_dim;
        let (projected, latent, mixed) = match spec.latent {
            Some(own) => {
                let before = own.query_rank.unwrap_or(0) + spec.head_dim;
                (
                    before + spec.heads * own.query_dim(),
                    queries + spec.head_dim,
                    spec.heads * own.value_dim,
                )
            }
            None => (queries + 2 * spec.kv_heads * spec.head_dim, 0, queries),
        };
        let convolves =
            spec.layers.iter().any(|layer| matches!(layer.mixer, Mixer::Convolution { .. }));
        let projected = projected.max(experts).max(if convolves { 3 } else { 1 } * spec.width);

        let blocks = |cols: usize| cols.div_ceil(BLOCK);
        let of_heads =
            spec.latent.map_or(0, |own| spec.heads * blocks(own.rank.max(own.plain_dim)));
        let widest =
            blocks(projected.max(mixed).max(hidden)).max(active * blocks(routed)).max(of_heads);
        let mut words = 0;
        let mut area = |count: usize, stride: usize| {
            words += count * stride;
            Area { start: (words - count * stride) as u32, stride: stride as u32 }
        };
        Self {
            residual: area(rows, spec.width),
            turns: area(rows, spec.ropes.iter().map(|rope| rope.dims).sum()),
            table: area(rows, 3),
            page_lists: area(pages, 1).start,
            projected: area(rows, projected),
            latent: [area(rows, latent), area(rows, latent)],
            mixed: area(rows, mixed.max(spec.width)),
            hidden: area(rows, 2 * hidden),
            choices: area(rows, active).start,
            shares: area(rows, active).start,
            lists: area(rows + 1, experts).start,
            slots: area(experts, 1).start,
            routed: area(rows * active, 2 * routed),
            results: area(rows * active, spec.width),
            outputs: [area(HEAD_BATCH, 1).start, area(HEAD_BATCH, 2).start],
            logits: area(HEAD_BATCH, spec.vocab),
            summaries: area(HEAD_BATCH, 4 * spec.vocab.div_ceil(HEAD_PANEL)),
            encoded_bytes: rows * widest * BLOCK_VECTORS * 16,
            words,
        }
    }
}

/// The bytes in a page of each layer: the attending ones first, and then the convolutions.
pub(super) fn page_bytes(spec: &ModelSpec) -> Vec<usize> {
    let attending =
        spec.layers.iter().filter(|layer| matches!(layer.mixer, Mixer::Attention { .. })).count();
    let words = |layer: usize| {
        if layer < attending {
            spec.kv_heads * head_words(spec.head_dim)
        } else {
            KV_PAGE * spec.width
        }
    };
    (0..spec.layers.len()).map(|layer| 4 * words(layer)).collect()
}

impl Gpu {
    /// What `spec` needs here beside its weights.
    pub fn footprint(&self, spec: &ModelSpec) -> Footprint {
        let (pages, binding_bytes) = (page_bytes(spec), self.tuning.binding_bytes);
        let most_pages = (binding_bytes as usize / pages.iter().max().unwrap_or(&1)).min(1 << 16);
        let bytes = |rows| {
            let areas = Areas::new(
                spec,
                Sizes { rows, pages: most_pages, longest_tile: 0, stage_bytes: 0 },
            );
            (4 * areas.words + areas.encoded_bytes) as u64
        };
        let (fixed_bytes, row_bytes) = (bytes(0), bytes(1) - bytes(0));
        let most_rows = (binding_bytes.saturating_sub(fixed_bytes) / row_bytes) as usize;
        Footprint {
            fixed_bytes,
            row_bytes,
            page_bytes: pages.iter().sum::<usize>() as u64,
            most_rows,
            most_pages,
        }
    }
}
