//! Tiles times encoded activations: checks the sizes, then walks the register blocks.
#![allow(unsafe_code)]

mod blocks;
mod floats;

use crate::{
    BLOCK, CACHE_LINE, Kernels, Layout, TILE_ROWS, Tiles, isa::Backend, layout::with_form,
    memory::prefetch_line, simd::Simd,
};
use blocks::BlockProduct;
use floats::{BF16, F16, F32, FloatProduct};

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

    /// Products are multiplied by `scale` and added to the values already there.
    #[inline]
    pub fn adding(self, scale: f32) -> Self {
        Self { added_times: Some(scale), ..self }
    }
}

impl Kernels {
    /// Multiplies `weights` by each token of `inputs`, which are rows from [`Self::encode`].
    pub fn matmul(self, weights: Tiles<'_>, inputs: &[u32], out: Output<'_>) {
        if weights.bytes.is_empty() || inputs.is_empty() {
            return;
        }
        let tile_bytes = weights.layout.tile_bytes(weights.cols);
        let input_words = self.encoded_len(weights.layout, weights.cols);
        let (tiles, tokens) = (weights.bytes.len() / tile_bytes, inputs.len() / input_words);
        assert!(tiles * tile_bytes == weights.bytes.len() && tokens * input_words == inputs.len());
        let rows = tiles * TILE_ROWS;
        let last_token = (tokens - 1).checked_mul(out.stride);
        assert!(last_token.is_some_and(|at| at.saturating_add(rows) <= out.values.len()));
        assert!(out.bias.is_none_or(|bias| bias.len() >= rows));

        let job = &mut Job { weights, tile_bytes, tiles, inputs, input_words, tokens, out };
        match (self.backend, weights.layout) {
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx512(_, Some(s)), Layout::BF16) => walk(s, FloatProduct::<BF16>, job),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx2(_, Some(s)), Layout::Blocks(blocks)) => walk_blocks(s, blocks, job),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx512(s, _), _) => walk_any(s, job),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx2(s, _), _) => walk_any(s, job),
            #[cfg(target_arch = "aarch64")]
            (Backend::Neon(_, Some(s)), Layout::Blocks(blocks)) => walk_blocks(s, blocks, job),
            #[cfg(target_arch = "aarch64")]
            (Backend::Neon(s, _), _) => walk_any(s, job),
            (Backend::Portable(s), _) => walk_any(s, job),
        }
    }
}

/// A product whose sizes have been checked.
struct Job<'a> {
    weights: Tiles<'a>,
    tile_bytes: usize,
    tiles: usize,
    inputs: &'a [u32],
    input_words: usize,
    tokens: usize,
    out: Output<'a>,
}

/// The operands of one register block.
struct Operands {
    tile: *const u8,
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
    /// Adds the products of `T` tiles and `N` tokens to `totals`, a block at a time.
    ///
    /// # Safety
    /// `operands` must point at `T` tiles of this layout and `N` rows encoded for it.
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

fn walk_any<S: Simd>(s: S, job: &mut Job<'_>) {
    match job.weights.layout {
        Layout::F32 => walk(s, FloatProduct::<F32>, job),
        Layout::F16 => walk(s, FloatProduct::<F16>, job),
        Layout::BF16 => walk(s, FloatProduct::<BF16>, job),
        Layout::Blocks(blocks) => walk_blocks(s, blocks, job),
    }
}

fn walk_blocks<S: Simd>(s: S, blocks: crate::Blocks, job: &mut Job<'_>) {
    with_form!(blocks, |FORM| walk(s, BlockProduct::<FORM>::new(blocks), job));
}

fn walk<S: Simd, P: Product>(s: S, product: P, job: &mut Job<'_>) {
    // Pairs of tiles save loads, but a few tokens are bound by memory, which likes one stream.
    let paired = if S::WIDE && job.tokens > most_tokens::<S>(1) { job.tiles / 2 * 2 } else { 0 };
    if const { S::WIDE } {
        walk_tiles::<S, P, 2>(s, product, job, 0, paired);
    }
    walk_tiles::<S, P, 1>(s, product, job, paired, job.tiles);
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
    let (groups, blocks) =
        (job.tokens.div_ceil(most_tokens::<S>(T)), job.weights.cols.div_ceil(BLOCK));
    let step = (T * job.tile_bytes).div_ceil(groups * blocks);
    // With a single group there is no loop over tokens, so one call can take every tile.
    let (stride, distance) = match groups {
        1 => (end - first, job.weights.lookahead),
        _ => (T, job.weights.lookahead.max(T * job.tile_bytes)),
    };
    let mut tile = first;
    while tile < end {
        let next = job.weights.bytes.as_ptr().wrapping_add(tile * job.tile_bytes + distance);
        let (mut ahead, mut token) = (Ahead { next, step }, 0);
        for groups_left in (1..=groups).rev() {
            // Even groups, so that none is left with a lone token.
            let left = job.tokens - token;
            let count = if groups_left == 1 { left } else { left.div_ceil(groups_left) };
            let place = (tile..tile + stride, token, ahead);
            match count {
                1 if const { T == 1 } => register_block::<S, P, T, 1>(s, product, job, place),
                2 if const { T == 1 } => register_block::<S, P, T, 2>(s, product, job, place),
                3 if const { T == 1 } => register_block::<S, P, T, 3>(s, product, job, place),
                4 => register_block::<S, P, T, 4>(s, product, job, place),
                5 if const { S::WIDE } => register_block::<S, P, T, 5>(s, product, job, place),
                6 if const { S::WIDE } => register_block::<S, P, T, 6>(s, product, job, place),
                7 if const { S::WIDE && T == 1 } => {
                    register_block::<S, P, T, 7>(s, product, job, place)
                }
                8 if const { S::WIDE && T == 1 } => {
                    register_block::<S, P, T, 8>(s, product, job, place)
                }
                _ => unreachable!("pairs of tiles are used for nine tokens or more"),
            }
            token += count;
            ahead.next = ahead.next.wrapping_add(step * blocks);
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
        let Job { weights, tile_bytes, inputs, input_words, .. } = *job;
        let Output { stride, bias, added_times, .. } = job.out;
        let (values, input) =
            (job.out.values.as_mut_ptr(), inputs.as_ptr().wrapping_add(token * input_words));
        let (mut tile, end, mut ahead) = (tiles.start, tiles.end, ahead);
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
            let first = weights.bytes.as_ptr().wrapping_add(tile * tile_bytes);
            let operands =
                Operands { tile: first, tile_bytes, input, input_words, cols: weights.cols, ahead };
            // SAFETY: `matmul` checked the job's sizes, and these tiles and tokens lie within them.
            unsafe { product.accumulate(s, operands, &mut totals) };
            for (n, totals) in totals.into_iter().enumerate() {
                for (t, mut total) in totals.into_iter().enumerate() {
                    let index = (token + n) * stride + row + t * TILE_ROWS;
                    // SAFETY: `matmul` checked that the output holds every row of every token.
                    let out = unsafe { &mut *values.add(index).cast::<[f32; TILE_ROWS]>() };
                    if let Some(scale) = added_times {
                        total = s.fma(total, s.splat(scale), s.load(out));
                    }
                    s.store(total, out);
                }
            }
            ahead.next = ahead.next.wrapping_add(T * tile_bytes);
            tile += T;
        }
    })
}
