//! Attention over a 16-bit KV cache, a page at a time.
//!
//! A page holds one head's keys and values for 128 positions: eight key tiles, in which a lane is
//! a position, and then a row of values for each position. Each key and value is divided by a
//! power of two before it is rounded to f16, so none overflows; its key tile starts with those
//! scales.
#![allow(unsafe_code, clippy::needless_range_loop)]

use std::ops::Range;

use crate::{
    CACHE_LINE, Kernels,
    elementwise::weight_of,
    layout::HALVES,
    memory::prefetch_line,
    simd::{LANES, Simd, first_lanes},
};

/// Positions in a page.
pub const KV_PAGE: usize = 128;
/// Positions in a key tile. Two threads must not write to one tile.
pub const KV_TILE: usize = LANES;

const SCALES_BYTES: usize = 2 * CACHE_LINE;
/// The most queries that share one reading of a page.
const GROUP: usize = 6;
/// Value columns that are summed at a time.
const STRIP: usize = 4 * LANES;

/// The shape of a page.
#[derive(Clone, Copy, Debug)]
pub struct KvLayout {
    /// Elements in a key, a value or a query.
    pub head_dim: usize,
}

impl KvLayout {
    /// Bytes in a page: a whole number of cache lines.
    #[inline]
    pub fn page_bytes(self) -> usize {
        self.value_row(KV_PAGE).start
    }

    /// The bytes of a page that hold the key of position `slot`, among others.
    #[inline]
    pub fn key_tile(self, slot: usize) -> Range<usize> {
        let bytes = SCALES_BYTES + self.head_dim.div_ceil(2) * CACHE_LINE;
        slot / KV_TILE * bytes..(slot / KV_TILE + 1) * bytes
    }

    /// The bytes of a page that hold the value of position `slot`.
    #[inline]
    pub fn value_row(self, slot: usize) -> Range<usize> {
        let bytes = self.head_dim.div_ceil(LANES) * HALVES;
        let start = self.key_tile(KV_PAGE).start + slot * bytes;
        start..start + bytes
    }
}

/// One query's progress through the pages.
#[derive(Clone, Debug, Default)]
pub struct Attended {
    visible: Range<usize>,
    largest: f32,
    total: f32,
}

impl Attended {
    /// A query that sees the positions `visible`.
    #[inline]
    pub fn new(visible: Range<usize>) -> Self {
        Self { visible, largest: f32::NEG_INFINITY, total: 0.0 }
    }

    /// What to multiply the query's sum by, once it has seen every page.
    #[inline]
    pub fn normalizer(&self) -> f32 {
        1.0 / self.total
    }

    /// The visible slots of the page that starts at position `first`.
    #[inline(always)]
    fn slots(&self, first: usize) -> Range<usize> {
        let slot = |position: usize| position.saturating_sub(first).min(KV_PAGE);
        slot(self.visible.start)..slot(self.visible.end)
    }
}

/// Room for [`Kernels::attend`] to work in. What it holds between calls does not matter.
#[derive(Debug)]
#[repr(align(64))]
pub struct AttentionRoom {
    weights: [[f32; KV_PAGE]; GROUP],
    strip: [[f32; STRIP]; GROUP],
}

impl Default for AttentionRoom {
    fn default() -> Self {
        Self { weights: [[0.0; KV_PAGE]; GROUP], strip: [[0.0; STRIP]; GROUP] }
    }
}

impl Kernels {
    /// Writes the key and value of position `slot` to its key tile and its value row.
    pub fn store_key_value(
        self,
        slot: usize,
        (key, key_tile): (&[f32], &mut [u8]),
        (value, value_row): (&[f32], &mut [u8]),
    ) {
        dispatch!(self, |s| {
            let lane = slot % KV_TILE;
            let (scales, columns) = key_tile.split_at_mut(SCALES_BYTES);
            let (key_scale, value_scale) = (power_below_peak(s, key), power_below_peak(s, value));
            scales.as_chunks_mut().0[lane] = key_scale.to_ne_bytes();
            scales.as_chunks_mut().0[LANES + lane] = value_scale.to_ne_bytes();

            let columns = &mut columns.as_chunks_mut::<2>().0.as_chunks_mut::<LANES>().0;
            for (key, columns) in key.chunks(LANES).zip(columns.chunks_mut(LANES)) {
                let mut halves = [0; HALVES];
                s.store_f16(s.mul(s.load(key), s.splat(1.0 / key_scale)), &mut halves);
                for (column, half) in columns.iter_mut().zip(halves.as_chunks().0) {
                    column[lane] = *half;
                }
            }
            for (value, out) in value.chunks(LANES).zip(value_row.as_chunks_mut().0) {
                s.store_f16(s.mul(s.load(value), s.splat(1.0 / value_scale)), out);
            }
        })
    }

    /// Adds the page that starts at position `first` to each query's weighted sum of values.
    ///
    /// `queries` are already scaled, and `sums` start at zero. Give the pages in order. `next` is
    /// the keys that will be read after this page, to prefetch.
    pub fn attend(
        self,
        layout: KvLayout,
        (first, page, next): (usize, &[u8], &[u8]),
        queries: &[f32],
        states: &mut [Attended],
        sums: &mut [f32],
        room: &mut AttentionRoom,
    ) {
        let size = states.len() * layout.head_dim;
        assert!(page.len() == layout.page_bytes() && queries.len() == size && sums.len() == size);
        let page = Page { layout, first, bytes: page, next };
        dispatch!(self, |s| page.attend(s, queries, states, sums, room))
    }
}

#[inline(always)]
fn power_below_peak<S: Simd>(s: S, x: &[f32]) -> f32 {
    const EXPONENT: i32 = 0x7f80_0000;
    let mut peaks = s.splat_int(1e-18f32.to_bits() as i32);
    for values in x.chunks(LANES) {
        peaks = s.max_int(peaks, s.magnitude(s.load(values)));
    }
    f32::from_bits((s.largest_int(peaks) & EXPONENT) as u32)
}

#[derive(Clone, Copy)]
struct Page<'a> {
    layout: KvLayout,
    first: usize,
    bytes: &'a [u8],
    next: &'a [u8],
}

fn skip(bytes: &[u8], count: usize) -> &[u8] {
    &bytes[count.min(bytes.len())..]
}

impl Page<'_> {
    #[inline(always)]
    fn attend<S: Simd>(
        self,
        s: S,
        queries: &[f32],
        states: &mut [Attended],
        sums: &mut [f32],
        room: &mut AttentionRoom,
    ) {
        let head_dim = self.layout.head_dim;
        let (group, width) = if S::WIDE { (GROUP, 4) } else { (3, 2) };
        let (key_bytes, value_bytes) =
            (self.layout.key_tile(0).len(), self.layout.value_row(0).len());
        let AttentionRoom { weights, strip } = room;
        let groups = queries.chunks(group * head_dim).zip(sums.chunks_mut(group * head_dim));
        for ((queries, sums), states) in groups.zip(states.chunks_mut(group)) {
            let mut slots = Range { start: KV_PAGE, end: 0 };
            for visible in states.iter().map(|state| state.slots(self.first)) {
                if !visible.is_empty() {
                    slots = slots.start.min(visible.start)..slots.end.max(visible.end);
                }
            }
            if slots.is_empty() {
                continue;
            }

            let values = self.layout.value_row(slots.start).start;
            let seen_values = &self.bytes[values..][..slots.len() * value_bytes];
            let tiles = slots.start / KV_TILE..slots.end.div_ceil(KV_TILE);
            for tile in tiles.clone().step_by(width) {
                let product = Product {
                    rows: (queries, head_dim),
                    columns: &self.bytes[tile * key_bytes + SCALES_BYTES..],
                    vector_stride: key_bytes,
                    depth: (head_dim, HALVES),
                    next: skip(seen_values, (tile - tiles.start) * KV_TILE * value_bytes),
                    in_turns: false,
                };
                let out = (&mut weights.as_flattened_mut()[tile * KV_TILE..], KV_PAGE);
                product.run(s, width.min(tiles.end - tile), states.len(), out);
            }

            let mut decays = [1.0; GROUP];
            for (n, state) in states.iter_mut().enumerate() {
                decays[n] = self.soften(s, state, tiles.clone(), &mut weights[n]);
            }

            for column in (0..head_dim).step_by(width * LANES) {
                let product = Product {
                    rows: (&weights.as_flattened()[slots.start..], KV_PAGE),
                    columns: &self.bytes[values + 2 * column..],
                    vector_stride: HALVES,
                    depth: (slots.len(), value_bytes),
                    next: skip(self.next, 2 * column * slots.len()),
                    in_turns: head_dim <= 2 * LANES,
                };
                let vectors = width.min((head_dim - column).div_ceil(LANES));
                product.run(s, vectors, states.len(), (strip.as_flattened_mut(), STRIP));
                for (n, sums) in sums.chunks_exact_mut(head_dim).enumerate() {
                    let added = strip[n].as_chunks::<LANES>().0;
                    for (sums, added) in sums[column..].chunks_mut(LANES).zip(&added[..vectors]) {
                        s.store(s.fma(s.load(sums), s.splat(decays[n]), s.load(added)), sums);
                    }
                }
            }
        }
    }

    /// Turns one query's scores into weights on the stored values, and returns what its earlier
    /// sum must be multiplied by. Hidden slots weigh exactly zero, so they change no bit.
    #[inline(always)]
    fn soften<S: Simd>(
        self,
        s: S,
        state: &mut Attended,
        tiles: Range<usize>,
        scores: &mut [f32; KV_PAGE],
    ) -> f32 {
        let visible = state.slots(self.first);
        if visible.is_empty() {
            scores.fill(0.0);
            return 1.0;
        }
        let scores = scores.as_chunks_mut::<LANES>().0;
        let key_bytes = self.layout.key_tile(0).len();
        let scales = |tile: usize| self.bytes[tile * key_bytes..][..SCALES_BYTES].as_chunks().0;
        let lowest = s.splat(f32::NEG_INFINITY);
        let mut largest = s.splat(state.largest);
        for tile in tiles.clone() {
            let mut score = s.mul(s.load(&scores[tile]), s.with_bits(s.load_int(&scales(tile)[0])));
            let at = tile * KV_TILE;
            if at < visible.start || visible.end < at + KV_TILE {
                let hidden = first_lanes(visible.start.saturating_sub(at));
                let seen = first_lanes(visible.end.saturating_sub(at)) & !hidden;
                score = s.select(seen, score, lowest);
            }
            largest = s.max(score, largest);
            s.store(score, &mut scores[tile]);
        }
        let largest = s.largest(largest);
        let mut totals = s.zero();
        for tile in tiles {
            let weight = weight_of(s, s.sub(s.load(&scores[tile]), s.splat(largest)));
            totals = s.add(totals, weight);
            s.store(s.mul(weight, s.with_bits(s.load_int(&scales(tile)[1]))), &mut scores[tile]);
        }
        let mut decay = [0.0; LANES];
        s.store(weight_of(s, s.splat(state.largest - largest)), &mut decay);
        state.total = state.total * decay[0] + s.sum(totals);
        state.largest = largest;
        decay[0]
    }
}

/// Rows of f32 times columns of f16: scores from keys, or sums from values.
#[derive(Clone, Copy)]
struct Product<'a> {
    /// The rows, and the distance between them.
    rows: (&'a [f32], usize),
    columns: &'a [u8],
    /// Bytes between one vector of columns and the next.
    vector_stride: usize,
    /// Terms in each sum, and the bytes between them.
    depth: (usize, usize),
    /// What to prefetch, at the pace at which the columns are read.
    next: &'a [u8],
    /// Whether even and odd terms have sums of their own, since a small head's few sums would wait
    /// for one another. Which of them comes first changes no bit.
    in_turns: bool,
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, s: S, vectors: usize, rows: usize, out: (&mut [f32], usize)) {
        match vectors {
            1 => self.with_vectors::<S, 1>(s, rows, out),
            3 if const { S::WIDE } => self.with_vectors::<S, 3>(s, rows, out),
            4 if const { S::WIDE } => self.with_vectors::<S, 4>(s, rows, out),
            _ => self.with_vectors::<S, 2>(s, rows, out),
        }
    }

    #[inline(always)]
    fn with_vectors<S: Simd, const T: usize>(&self, s: S, rows: usize, out: (&mut [f32], usize)) {
        match rows {
            1 => self.outlined::<S, T, 1>(s, out),
            2 => self.outlined::<S, T, 2>(s, out),
            4 if const { S::WIDE } => self.outlined::<S, T, 4>(s, out),
            5 if const { S::WIDE } => self.outlined::<S, T, 5>(s, out),
            6 if const { S::WIDE } => self.outlined::<S, T, 6>(s, out),
            _ => self.outlined::<S, T, 3>(s, out),
        }
    }

    /// Inlined into its caller, the loop would lose its registers to the code around it.
    #[inline(never)]
    fn outlined<S: Simd, const T: usize, const N: usize>(&self, s: S, out: (&mut [f32], usize)) {
        if const { S::WIDE && T <= 2 } && self.in_turns {
            vectorize!(s, self.block::<S, T, N, 2>(s, out))
        } else {
            vectorize!(s, self.block::<S, T, N, 1>(s, out))
        }
    }

    #[inline(always)]
    fn block<S: Simd, const T: usize, const N: usize, const TURNS: usize>(
        self,
        s: S,
        out: (&mut [f32], usize),
    ) {
        let ((rows, row_stride), (depth, depth_stride)) = (self.rows, self.depth);
        let last_column = (T - 1) * self.vector_stride + (depth - 1) * depth_stride;
        assert!((N - 1) * row_stride + depth <= rows.len());
        assert!(last_column + HALVES <= self.columns.len());
        let mut sums = [[[s.zero(); T]; N]; TURNS];
        for round in 0..depth / TURNS {
            for turn in 0..TURNS {
                // SAFETY: the term is within the depth that the assertions cover.
                unsafe { self.add_term(s, round * TURNS + turn, &mut sums[turn]) };
            }
        }
        if depth % TURNS == 1 {
            // SAFETY: likewise.
            unsafe { self.add_term(s, depth - 1, &mut sums[0]) };
        }
        let (out, out_stride) = out;
        for n in 0..N {
            let out = out[n * out_stride..][..T * LANES].as_chunks_mut::<LANES>().0;
            for t in 0..T {
                let sum = sums[0][n][t];
                s.store(
                    if TURNS == 1 { sum } else { s.add(sum, sums[TURNS - 1][n][t]) },
                    &mut out[t],
                );
            }
        }
    }

    /// # Safety
    /// `N` rows and `T` vectors of columns must have a `k`th term.
    #[inline(always)]
    unsafe fn add_term<S: Simd, const T: usize, const N: usize>(
        &self,
        s: S,
        k: usize,
        sums: &mut [[S::F; T]; N],
    ) {
        if k * T * HALVES < self.next.len() {
            for line in 0..T.div_ceil(2) {
                prefetch_line(self.next.as_ptr().wrapping_add(k * T * HALVES + line * CACHE_LINE));
            }
        }
        let mut columns = [s.zero(); T];
        for t in 0..T {
            let offset = t * self.vector_stride + k * self.depth.1;
            // SAFETY: the caller's promise.
            columns[t] = s.load_f16(unsafe { &*self.columns.as_ptr().add(offset).cast() });
        }
        for n in 0..N {
            // SAFETY: the caller's promise.
            let x = s.splat(unsafe { *self.rows.0.get_unchecked(n * self.rows.1 + k) });
            for t in 0..T {
                sums[n][t] = s.fma(x, columns[t], sums[n][t]);
            }
        }
    }
}
