//! Tiles times encoded activations: checks the sizes, then walks the register blocks.
#![allow(unsafe_code)]

mod blocks;
mod floats;
mod sketches;

use crate::{
    BLOCK, CACHE_LINE, Kernels, Layout, Sketch, TILE_ROWS, Tiles, layout::with_form,
    memory::prefetch_line, simd::Simd,
};
use blocks::BlockProduct;
use floats::{BF16, F16, F32, FloatProduct};
use sketches::SketchProduct;

/// The most tokens in a register block of one tile, and of two.
const fn most_tokens<S: Simd>(tiles: usize) -> usize {
    if tiles == 2 {
        6
    } else if S::WIDE {
        8
    } else {
        4
    }
}

/// Where products go: token `t`'s product with row `r` is `values[t * stride + r]`.
///
/// Whole tiles are written, padding rows included.
#[derive(Debug)]
pub struct Output<'a> {
    values: &'a mut [f32],
    stride: usize,
    bias: Option<&'a [f32]>,
    added_times: Option<f32>,
}

impl<'a> Output<'a> {
    /// Products overwrite `values`.
    #[inline]
    pub fn new(values: &'a mut [f32], stride: usize) -> Self {
        Self { values, stride, bias: None, added_times: None }
    }

    /// Each row's product starts from its entry in `bias`, which is padded to whole tiles.
    #[inline]
    pub fn with_bias(self, bias: Option<&'a [f32]>) -> Self {
        Self { bias, ..self }
    }

    /// The same output for the rows after the first `rows`.
    #[inline]
    pub fn after(&mut self, rows: usize) -> Output<'_> {
        Output {
            values: &mut self.values[rows..],
            bias: self.bias.map(|bias| &bias[rows..]),
            ..*self
        }
    }

    /// Products are multiplied by `scale` and added to the values already there.
    #[inline]
    pub fn adding(self, scale: f32) -> Self {
        Self { added_times: Some(scale), ..self }
    }
}

impl Kernels {
    /// Multiplies `weights` by each token of `inputs`, which are rows from [`Self::encode`].
    pub fn matmul(self, weights: Tiles<'_>, inputs: &[u32], out: Output<'_>) {
        let Tiles { layout, cols, bytes, lookahead } = weights;
        let (tile_bytes, input_words) = (layout.tile_bytes(cols), self.encoded_len(layout, cols));
        let shape = Shape { cols, steps: cols.div_ceil(BLOCK), tile_bytes, input_words };
        let Some(job) = &mut Job::new(shape, (bytes, lookahead), inputs, out) else { return };
        match (self.backend, layout) {
            #[cfg(target_arch = "x86_64")]
            (crate::isa::Backend::Avx512(_, Some(s)), Layout::BF16) => {
                walk(s, FloatProduct::<BF16>, job)
            }
            (_, Layout::Blocks(blocks)) => {
                with_byte_dots!(self, |s| with_form!(blocks, |FORM| walk(
                    s,
                    BlockProduct::<FORM>::new(blocks),
                    job
                )))
            }
            (_, Layout::F32) => with_base!(self, |s| walk(s, FloatProduct::<F32>, job)),
            (_, Layout::F16) => with_base!(self, |s| walk(s, FloatProduct::<F16>, job)),
            (_, Layout::BF16) => with_base!(self, |s| walk(s, FloatProduct::<BF16>, job)),
        }
    }

    /// Multiplies the `tiles` of a sketch by tokens from [`Self::encode_for_sketch`], prefetching
    /// `lookahead` bytes ahead. Raises each token's entry in `peaks` to its largest product that is
    /// not NaN. A product's last bits may depend on how many tokens there are.
    pub fn multiply_sketch(
        self,
        sketch: Sketch,
        (tiles, lookahead): (&[u8], usize),
        inputs: &[u32],
        out: Output<'_>,
        peaks: &mut [f32],
    ) {
        let (Sketch { cols, sides, one_group }, tile_bytes) =
            (sketch, sketch.bytes(Sketch::ROWS) / 2);
        assert!(tiles.len().is_multiple_of(2 * tile_bytes));
        let shape = Shape {
            cols,
            steps: tile_bytes.div_ceil(CACHE_LINE),
            tile_bytes,
            input_words: sketch.encoded_len(),
        };
        let Some(job) = &mut Job::new(shape, (tiles, lookahead), inputs, out) else { return };
        job.peaks = peaks;
        with_byte_dots!(self, |s| match one_group {
            false => walk(s, SketchProduct::<false> { sides }, job),
            true => walk(s, SketchProduct::<true> { sides }, job),
        })
    }
}

/// The sizes that a [`Product`] works with.
#[derive(Clone, Copy)]
struct Shape {
    cols: usize,
    /// How often it prefetches in a tile.
    steps: usize,
    tile_bytes: usize,
    input_words: usize,
}

/// A product whose sizes have been checked.
struct Job<'a> {
    shape: Shape,
    weights: &'a [u8],
    lookahead: usize,
    tiles: usize,
    inputs: &'a [u32],
    tokens: usize,
    out: Output<'a>,
    /// For a sketch, each token's largest product so far.
    peaks: &'a mut [f32],
}

impl<'a> Job<'a> {
    /// `None` if there is nothing to do.
    #[inline(always)]
    fn new(
        shape: Shape,
        (weights, lookahead): (&'a [u8], usize),
        inputs: &'a [u32],
        out: Output<'a>,
    ) -> Option<Self> {
        if weights.is_empty() || inputs.is_empty() {
            return None;
        }
        let (tiles, tokens) = (weights.len() / shape.tile_bytes, inputs.len() / shape.input_words);
        assert!(
            tiles * shape.tile_bytes == weights.len() && tokens * shape.input_words == inputs.len()
        );
        let rows = tiles * TILE_ROWS;
        let last_token = (tokens - 1).checked_mul(out.stride);
        assert!(last_token.is_some_and(|at| at.saturating_add(rows) <= out.values.len()));
        assert!(out.bias.is_none_or(|bias| bias.len() >= rows));
        Some(Self { shape, weights, lookahead, tiles, inputs, tokens, out, peaks: &mut [] })
    }
}

/// The operands of one register block.
struct Operands {
    tile: *const u8,
    /// How many tiles come before it.
    index: usize,
    tile_bytes: usize,
    input: *const u32,
    input_words: usize,
    cols: usize,
    ahead: Ahead,
}

/// Requests the weights that come next, a few lines for each block that is multiplied.
#[derive(Clone, Copy)]
struct Ahead {
    next: *const u8,
    step: usize,
}

impl Ahead {
    /// `most_bytes` bounds the step, and being a constant lets a lone token's loop unroll.
    #[inline(always)]
    fn advance(&mut self, tokens: usize, most_bytes: usize) {
        let bytes = if tokens == 1 { most_bytes } else { self.step };
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            prefetch_line(self.next.wrapping_add(line * CACHE_LINE));
        }
        self.next = self.next.wrapping_add(self.step);
    }
}

/// The inner loop of one layout.
trait Product: Copy {
    /// A sketch's tiles are stored in pairs that take turns, and its largest products are wanted.
    const IS_SKETCH: bool = false;

    /// Adds the products of `T` tiles and `N` tokens to `totals`, a block at a time.
    ///
    /// # Safety
    /// `operands` must point at `T` tiles of this layout and `N` rows encoded for it. A sketch's must
    /// be a pair, or lie within one that can be read whole.
    unsafe fn accumulate<S: Simd, const T: usize, const N: usize>(
        self,
        s: S,
        operands: Operands,
        totals: &mut [[S::F; T]; N],
    );
}

/// The value `offset` bytes after `base`.
///
/// # Safety
/// It must lie within the same live slice, and be aligned.
#[inline(always)]
unsafe fn at<'a, T>(base: *const u8, offset: usize) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &*base.add(offset).cast() }
}

fn walk<S: Simd, P: Product>(s: S, product: P, job: &mut Job<'_>) {
    // Pairs of tiles save loads, but a few tokens are bound by memory, which likes one stream.
    let pairs_pay = P::IS_SKETCH || job.tokens > most_tokens::<S>(1);
    let paired = if S::WIDE && pairs_pay { job.tiles / 2 * 2 } else { 0 };
    if const { S::WIDE } {
        walk_tiles::<S, P, 2>(s, product, job, 0, paired);
    }
    if const { !(S::WIDE && P::IS_SKETCH) } {
        walk_tiles::<S, P, 1>(s, product, job, paired, job.tiles);
    }
}

/// Takes tiles `T` at a time, and passes every token over them while they are in the near caches.
fn walk_tiles<S: Simd, P: Product, const T: usize>(
    s: S,
    product: P,
    job: &mut Job<'_>,
    first: usize,
    end: usize,
) {
    if first == end {
        return;
    }
    let Shape { steps, tile_bytes, .. } = job.shape;
    let groups = job.tokens.div_ceil(most_tokens::<S>(T));
    let step = (T * tile_bytes).div_ceil(groups * steps);
    // With a single group there is no loop over tokens, so one call can take every tile.
    let (stride, distance) = match groups {
        1 => (end - first, job.lookahead),
        _ => (T, job.lookahead.max(T * tile_bytes)),
    };
    let mut tile = first;
    while tile < end {
        let next = job.weights.as_ptr().wrapping_add(tile * tile_bytes + distance);
        let (mut ahead, mut token) = (Ahead { next, step }, 0);
        for groups_left in (1..=groups).rev() {
            // Even groups, so that none is left with a lone token.
            let left = job.tokens - token;
            let count = if groups_left == 1 { left } else { left.div_ceil(groups_left) };
            let place = (tile..tile + stride, token, ahead);
            match count {
                1 if const { T == 1 || P::IS_SKETCH } => {
                    register_block::<S, P, T, 1>(s, product, job, place)
                }
                2 if const { T == 1 || P::IS_SKETCH } => {
                    register_block::<S, P, T, 2>(s, product, job, place)
                }
                3 if const { T == 1 || P::IS_SKETCH } => {
                    register_block::<S, P, T, 3>(s, product, job, place)
                }
                4 => register_block::<S, P, T, 4>(s, product, job, place),
                5 if const { S::WIDE } => register_block::<S, P, T, 5>(s, product, job, place),
                6 if const { S::WIDE } => register_block::<S, P, T, 6>(s, product, job, place),
                7 if const { S::WIDE && T == 1 } => {
                    register_block::<S, P, T, 7>(s, product, job, place)
                }
                8 if const { S::WIDE && T == 1 } => {
                    register_block::<S, P, T, 8>(s, product, job, place)
                }
                _ => unreachable!("separate tiles are paired for nine tokens or more"),
            }
            token += count;
            ahead.next = ahead.next.wrapping_add(step * steps);
        }
        tile += stride;
    }
}

#[inline(always)]
fn register_block<S: Simd, P: Product, const T: usize, const N: usize>(
    s: S,
    product: P,
    job: &mut Job<'_>,
    (tiles, token, ahead): (std::ops::Range<usize>, usize, Ahead),
) {
    assert!(tiles.end <= job.tiles && tiles.len().is_multiple_of(T) && token + N <= job.tokens);
    vectorize!(s, {
        // Copies, which stay in registers: a store to the output might alias the job.
        let Job { shape: Shape { cols, tile_bytes, input_words, .. }, weights, inputs, .. } = *job;
        let Output { stride, bias, added_times, .. } = job.out;
        let (values, input) =
            (job.out.values.as_mut_ptr(), inputs.as_ptr().wrapping_add(token * input_words));
        let (mut tile, end, mut ahead) = (tiles.start, tiles.end, ahead);
        let mut peaks = [s.splat(f32::NEG_INFINITY); N];
        while tile < end {
            let row = tile * TILE_ROWS;
            let mut starts = [s.zero(); T];
            if let Some(bias) = bias {
                for (start, bias) in
                    starts.iter_mut().zip(bias[row..][..T * TILE_ROWS].as_chunks::<TILE_ROWS>().0)
                {
                    *start = s.load(bias);
                }
            }
            let mut totals = [starts; N];
            let first = weights.as_ptr().wrapping_add(tile * tile_bytes);
            let operands =
                Operands { tile: first, index: tile, tile_bytes, input, input_words, cols, ahead };
            // SAFETY: these tiles and tokens lie within the job, whose sizes were checked. A
            // sketch has whole pairs, and they are taken from an even tile on.
            unsafe { product.accumulate(s, operands, &mut totals) };
            for (n, totals) in totals.into_iter().enumerate() {
                for (t, mut total) in totals.into_iter().enumerate() {
                    let index = (token + n) * stride + row + t * TILE_ROWS;
                    // SAFETY: `Job::new` checked that the output holds every row of every token.
                    let out = unsafe { &mut *values.add(index).cast::<[f32; TILE_ROWS]>() };
                    if let Some(scale) = added_times {
                        total = s.fma(total, s.splat(scale), s.load(out));
                    }
                    s.store(total, out);
                    if P::IS_SKETCH {
                        peaks[n] = s.max(total, peaks[n]);
                    }
                }
            }
            ahead.next = ahead.next.wrapping_add(T * tile_bytes);
            tile += T;
        }
        if P::IS_SKETCH {
            for (peak, lanes) in job.peaks[token..][..N].iter_mut().zip(peaks) {
                *peak = peak.max(s.largest(lanes));
            }
        }
    })
}
