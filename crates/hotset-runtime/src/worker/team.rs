//! Keeping teammates' activations in step.
//!
//! Each worker has its own copy of the shared arrays. It writes the part that it owns and posts
//! it; when a step needs the whole array, one exchange delivers everything posted since the last.

use std::{io, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};
use hotset_kernels::{CACHE_LINE, Kernels, prefetch};

use crate::{
    buffer::Buffer,
    pool::Seat,
    profile::{Phase, Stopwatch},
};

/// An array that teammates build together, a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Array {
    Residual,
    /// Products that are not yet a step's result: queries, keys and values, or a router's logits.
    Projected,
    Mixed,
    /// Already encoded for the matrix that reads it.
    Hidden,
    /// The same for routed experts, with a row for each choice of one.
    Routed,
}

#[derive(Debug)]
pub(crate) struct Arrays([Buffer<f32>; 5]);

impl Arrays {
    pub fn new([a, b, c, d, e]: [usize; 5]) -> io::Result<Self> {
        Ok(Self([
            Buffer::new(a)?,
            Buffer::new(b)?,
            Buffer::new(c)?,
            Buffer::new(d)?,
            Buffer::new(e)?,
        ]))
    }

    /// Two different arrays at once.
    #[inline]
    pub fn pair(&mut self, a: Array, b: Array) -> [&mut [f32]; 2] {
        let pair = self.0.get_disjoint_mut([a as usize, b as usize]);
        pair.expect("the arrays differ").map(|buffer| &mut **buffer)
    }
}

impl std::ops::Index<Array> for Arrays {
    type Output = [f32];

    #[inline]
    fn index(&self, array: Array) -> &[f32] {
        &self.0[array as usize]
    }
}

impl std::ops::IndexMut<Array> for Arrays {
    #[inline]
    fn index_mut(&mut self, array: Array) -> &mut [f32] {
        &mut self.0[array as usize]
    }
}

/// Words that describe a parcel: its array, then the start, length, count and stride of its runs.
const LABEL: usize = 5;
/// Room for the labels of an exchange, and for the word that ends them.
pub(crate) const LABEL_WORDS: usize = 4 * LABEL;
const END: u32 = u32::MAX;

pub(crate) struct Team<'a, 'job> {
    pub seat: &'a mut Seat<'job>,
    pub stopwatch: &'a mut Stopwatch,
    /// The weights that this worker reads next. It prefetches them while it waits.
    pub upcoming: &'a [u8],
    kernels: Kernels,
    posted_words: usize,
    longest_post: usize,
    /// A bit for each array with parts on their way.
    posted_arrays: u8,
}

impl<'a, 'job> Team<'a, 'job> {
    pub fn new(seat: &'a mut Seat<'job>, stopwatch: &'a mut Stopwatch, kernels: Kernels) -> Self {
        Self {
            seat,
            stopwatch,
            kernels,
            upcoming: &[],
            longest_post: 0,
            posted_words: 0,
            posted_arrays: 0,
        }
    }

    /// This worker's place in its team, and the team's size.
    pub fn place(&self) -> (usize, usize) {
        (self.seat.index() - self.seat.team().start, self.seat.team().len())
    }

    /// Offers `columns` of the first `rows` rows of `array`. Every teammate must post too.
    #[inline]
    pub fn post(
        &mut self,
        arrays: &Arrays,
        array: Array,
        columns: Range<usize>,
        (rows, stride): (usize, usize),
    ) {
        if self.seat.team().len() == 1 {
            return;
        }
        let (start, len, values) = (columns.start, columns.len(), &arrays[array]);
        let (label, parcel) = self.seat.outbox()[self.posted_words..].split_at_mut(LABEL);
        label.copy_from_slice(&[array as usize, start, len, rows, stride].map(|word| word as u32));
        for row in 0..rows {
            parcel[row * len..][..len]
                .copy_from_slice(cast_slice(&values[start + row * stride..][..len]));
        }
        self.posted_words += LABEL + rows * len;
        self.posted_arrays |= 1 << array as u8;
    }

    /// Completes this worker's copy of `array`.
    #[inline]
    pub fn need(&mut self, arrays: &mut Arrays, array: Array) {
        if self.posted_arrays & 1 << array as u8 != 0 {
            self.exchange(arrays);
        }
    }

    fn exchange(&mut self, arrays: &mut Arrays) {
        let phase = self.stopwatch.switch(Some(Phase::Wait));
        self.seat.outbox()[self.posted_words] = END;
        self.seat.exchange(read_ahead(self.upcoming));
        // Others post about as much. Asking for it all at once overlaps the trips between cores.
        const MOST_WORDS_AHEAD: usize = 1024;
        for teammate in self.seat.teammates() {
            prefetch(cast_slice(
                &self.seat.inbox(teammate)[..=self.posted_words.min(MOST_WORDS_AHEAD)],
            ));
        }
        for teammate in self.seat.teammates() {
            let mut inbox = self.seat.inbox(teammate);
            while inbox[0] != END {
                let [array, start, len, rows, stride] =
                    std::array::from_fn(|at| inbox[at] as usize);
                let values: &mut [u32] = cast_slice_mut(&mut arrays.0[array]);
                for row in 0..rows {
                    values[start + row * stride..][..len]
                        .copy_from_slice(&inbox[LABEL + row * len..][..len]);
                }
                inbox = &inbox[LABEL + rows * len..];
            }
        }
        // Teammates have finished with the other outbox, and still hold its lines.
        self.longest_post = self.longest_post.max(self.posted_words).min(MOST_WORDS_AHEAD);
        self.kernels.prefetch_to_write(cast_slice(&self.seat.outbox()[..=self.longest_post]));
        (self.posted_words, self.posted_arrays) = (0, 0);
        self.stopwatch.switch(phase);
    }

    /// Waits for every worker of every team.
    pub fn barrier(&mut self) {
        let phase = self.stopwatch.switch(Some(Phase::Wait));
        self.seat.barrier(read_ahead(self.upcoming));
        self.stopwatch.switch(phase);
    }
}

/// Prefetches a little more of `weights` at each call, so that the memory system never idles.
fn read_ahead(weights: &[u8]) -> impl FnMut() -> bool {
    const MOST_BYTES: usize = 128 << 10;
    let mut chunks = weights[..weights.len().min(MOST_BYTES)].chunks(8 * CACHE_LINE);
    move || chunks.next().map(prefetch).is_some()
}
