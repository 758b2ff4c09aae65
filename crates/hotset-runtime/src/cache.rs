//! What a sequence remembers of its past: keys, values, and the inputs of its convolutions.
//!
//! The whole context is reserved at once and touched as it fills, so growing allocates nothing.
//! First come each head's first key and each convolution's ring, then a page for each head, for
//! the first 128 positions, for the next 128, and so on.
#![allow(unsafe_code)]

use std::{io, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};
use hotset_format::{Mixer, ModelSpec};
use hotset_kernels::{CACHE_LINE, KV_PAGE, Kernels, KvLayout};
use hotset_plan::Plan;
use hotset_topology::os::{HUGE_PAGE, Region};

use crate::{MAX_ROWS, cell::SharedRegion};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheShape {
    head_dim: usize,
    /// KV heads in all layers together.
    heads: usize,
    width: usize,
    convolutions: usize,
    taps: usize,
    context: usize,
    /// Where the cache is on a GPU, the bytes in a page there.
    gpu_page_bytes: Option<usize>,
}

impl CacheShape {
    pub fn new(spec: &ModelSpec, plan: &Plan) -> Self {
        let (context, gpu_page_bytes) =
            (plan.context, plan.vram.as_ref().map(|own| own.card.needs.page_bytes as usize));
        let taps = spec.layers.iter().filter_map(|layer| match layer.mixer {
            Mixer::Convolution { taps } => Some(taps),
            Mixer::Attention { .. } => None,
        });
        let (convolutions, taps) = (taps.clone().count(), taps.max().unwrap_or(0));
        let heads = (spec.layers.len() - convolutions) * spec.kv_heads;
        Self {
            head_dim: spec.head_dim,
            heads,
            width: spec.width,
            convolutions,
            taps,
            context,
            gpu_page_bytes,
        }
    }

    pub fn is_on_gpu(&self) -> bool {
        self.gpu_page_bytes.is_some()
    }

    pub fn layout(&self) -> KvLayout {
        KvLayout { head_dim: self.head_dim }
    }

    /// Whether a cache that has reached position `furthest` can carry on from position `len`.
    pub fn can_rewind(&self, furthest: usize, len: usize) -> bool {
        self.convolutions == 0 || furthest <= len + MAX_ROWS
    }

    fn first_key(&self, head: usize) -> Range<usize> {
        let start = head * (4 * self.head_dim).next_multiple_of(CACHE_LINE);
        start..start + 4 * self.head_dim
    }

    fn ring(&self, slot: usize, position: usize, channels: Range<usize>) -> Range<usize> {
        let (len, row_bytes) =
            (MAX_ROWS + self.taps, (4 * self.width).next_multiple_of(CACHE_LINE));
        let start = self.first_key(self.heads).start + (slot * len + position % len) * row_bytes;
        start + 4 * channels.start..start + 4 * channels.end
    }

    fn page(&self, head: usize, position: usize) -> Range<usize> {
        let (first, bytes) =
            (self.ring(self.convolutions, 0, 0..0).start, self.layout().page_bytes());
        let start = first + (position / KV_PAGE * self.heads + head) * bytes;
        start..start + bytes
    }

    /// The memory that `positions` take, in the pages that the system hands out.
    pub fn resident_bytes(&self, positions: usize) -> usize {
        let on_gpu = self.gpu_page_bytes.map(|bytes| positions.div_ceil(KV_PAGE) * bytes);
        on_gpu.unwrap_or_else(|| self.ram_bytes(positions))
    }

    /// The part of that which is the process's.
    pub fn ram_bytes(&self, positions: usize) -> usize {
        self.bytes_for(positions).next_multiple_of(HUGE_PAGE)
    }

    fn bytes_for(&self, positions: usize) -> usize {
        self.gpu_page_bytes.map_or(self.page(0, positions.next_multiple_of(KV_PAGE)).start, |_| 0)
    }
}

/// Workers share a cache during a pass. The unsafe methods rely on the order that the mixers keep:
/// each writes what it alone owns, all pass a barrier unless each reads only its own, then all read.
#[derive(Debug)]
pub(crate) struct Cache {
    pub shape: CacheShape,
    memory: SharedRegion,
    #[cfg(feature = "gpu")]
    pub pages: hotset_gpu::Pages,
}

impl Cache {
    pub fn new(shape: CacheShape) -> io::Result<Self> {
        Ok(Self {
            shape,
            memory: SharedRegion::new(Region::dense(shape.bytes_for(shape.context))?),
            #[cfg(feature = "gpu")]
            pages: Default::default(),
        })
    }

    /// Copies the first `positions` of a cache of the same shape, and says whether it could.
    pub fn copy_from(&mut self, source: &Self, positions: usize) -> bool {
        #[cfg(feature = "gpu")]
        if self.pages.copy_from(&source.pages, positions).is_err() {
            return false;
        }
        // SAFETY: a pass borrows its sequences exclusively, so none is writing to `source`.
        unsafe { self.memory.copy_from(&source.memory, 0..self.shape.bytes_for(positions)) };
        true
    }

    /// # Safety
    /// No other worker may be using the first key of `head`.
    pub unsafe fn set_first_key(&self, head: usize, key: &[f32]) {
        // SAFETY: the caller's promise.
        cast_slice_mut(unsafe { self.memory.write(self.shape.first_key(head)) })
            .copy_from_slice(key);
    }

    /// Stores `value`, and `key` less the first key: keys can share an offset that would swamp
    /// 16 bits, and softmax ignores it.
    ///
    /// # Safety
    /// No other worker may be writing the first key, or using this position's tile of `head`.
    pub unsafe fn append(
        &self,
        kernels: Kernels,
        head: usize,
        position: usize,
        key: &mut [f32],
        value: &[f32],
    ) {
        let (layout, slot) = (self.shape.layout(), position % KV_PAGE);
        let page = self.shape.page(head, position).start;
        let within = |range: Range<usize>| page + range.start..page + range.end;
        // SAFETY: the three ranges are disjoint, and the caller's promise covers other workers.
        let (first_key, key_tile, value_row) = unsafe {
            (
                self.memory.read(self.shape.first_key(head)),
                self.memory.write(within(layout.key_tile(slot))),
                self.memory.write(within(layout.value_row(slot))),
            )
        };
        kernels.add_scaled(key, -1.0, cast_slice(first_key));
        kernels.store_key_value(slot, (key, key_tile), (value, value_row));
    }

    /// The page of `head` that holds `position`.
    ///
    /// # Safety
    /// No worker may be appending to `head`.
    pub unsafe fn page(&self, head: usize, position: usize) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { self.memory.read(self.shape.page(head, position)) }
    }

    /// # Safety
    /// No other worker may be using these channels at this position.
    pub unsafe fn set_convolution_input(
        &self,
        slot: usize,
        position: usize,
        first_channel: usize,
        input: &[f32],
    ) {
        let range = self.shape.ring(slot, position, first_channel..first_channel + input.len());
        // SAFETY: the caller's promise.
        cast_slice_mut(unsafe { self.memory.write(range) }).copy_from_slice(input);
    }

    /// # Safety
    /// No worker may be writing these channels of this convolution.
    pub unsafe fn convolution_input(
        &self,
        slot: usize,
        position: usize,
        channels: Range<usize>,
    ) -> &[f32] {
        // SAFETY: the caller's promise.
        cast_slice(unsafe { self.memory.read(self.shape.ring(slot, position, channels)) })
    }
}
