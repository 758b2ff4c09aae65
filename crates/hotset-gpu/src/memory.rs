//! Buffers that count against the budget, and weights that span several.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use hotset_kernels::CACHE_LINE;
use wgpu::BufferUsages;

use crate::{Error, Gpu, Result};

/// GPU memory.
#[derive(Debug)]
pub(crate) struct Buffer(pub wgpu::Buffer, Arc<AtomicU64>);

impl Drop for Buffer {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.size(), Ordering::Relaxed);
        self.0.destroy();
    }
}

impl Gpu {
    /// `what` is for the error.
    pub(crate) fn buffer(&self, bytes: usize, what: &'static str) -> Result<Buffer> {
        let size = bytes.max(1).next_multiple_of(CACHE_LINE) as u64;
        if size > self.tuning.binding_bytes {
            return Err(Error::Unsupported(format!("{what} would not fit one of its buffers")));
        }
        if self.allocated() + size > self.budget {
            return Err(Error::OutOfMemory(what));
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_DST | BufferUsages::COPY_SRC;
        let buffer = self.raw_buffer(size, usage, what)?;
        // A driver may find the memory only when it is first used.
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.clear_buffer(&buffer, 0, None);
        self.queue.submit([encoder.finish()]);
        self.allocated.fetch_add(size, Ordering::Relaxed);
        Ok(Buffer(buffer, self.allocated.clone()))
    }

    /// With a mappable `usage`, it is host memory.
    pub(crate) fn raw_buffer(
        &self,
        size: u64,
        usage: BufferUsages,
        what: &'static str,
    ) -> Result<wgpu::Buffer> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some(what),
            size,
            usage,
            mapped_at_creation,
        });
        let refusal = pollster::block_on(scope.pop());
        self.check()?;
        refusal.map_or(Ok(buffer), |_| Err(Error::OutOfMemory(what)))
    }

    /// Binds `buffers` in order.
    pub(crate) fn bind(
        &self,
        layout: &wgpu::BindGroupLayout,
        buffers: &[&Buffer],
    ) -> wgpu::BindGroup {
        let numbered = (0..).zip(buffers.iter().map(|buffer| buffer.0.as_entire_binding()));
        let entries: Vec<_> = numbered
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
            .collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout,
            entries: &entries,
        })
    }
}

/// A run of bytes for tiles, of any length.
///
/// It is cut into equal shares. A buffer holds its share and a little of the next, so that a tile
/// lies whole in the buffer that it starts in.
#[derive(Debug)]
pub struct Weights {
    pub(crate) buffers: Vec<(Buffer, wgpu::BindGroup)>,
    pub(crate) share: usize,
}

impl Weights {
    pub(crate) fn new(
        gpu: &Gpu,
        layout: &wgpu::BindGroupLayout,
        len: usize,
        longest_tile: usize,
    ) -> Result<Self> {
        let most = gpu.tuning.binding_bytes as usize / CACHE_LINE * CACHE_LINE;
        let share = if len <= most { most } else { most.saturating_sub(longest_tile) };
        if share < longest_tile {
            return Err(Error::Unsupported("its rows are too long for the buffers".into()));
        }
        let buffer = |start: usize| {
            let buffer = gpu.buffer((len - start).min(most), "the weights")?;
            let group = gpu.bind(layout, &[&buffer]);
            Ok((buffer, group))
        };
        Ok(Self { buffers: (0..len).step_by(share).map(buffer).collect::<Result<_>>()?, share })
    }

    /// Each buffer that holds any of `bytes`, with the part that it holds and where it starts.
    pub(crate) fn holders(
        &self,
        bytes: Range<usize>,
    ) -> impl Iterator<Item = (&wgpu::Buffer, Range<usize>, usize)> {
        let starts = (0..).step_by(self.share).zip(&self.buffers);
        starts.filter_map(move |(start, (buffer, _))| {
            let held = bytes.start.max(start)..bytes.end.min(start + buffer.0.size() as usize);
            (!held.is_empty()).then_some((&buffer.0, held, start))
        })
    }
}
