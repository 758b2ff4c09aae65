//! KV caches, as pages of a pool that is reserved once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hotset_kernels::KV_PAGE;

use crate::{Error, Gpu, Result, memory::Buffer};

const WHAT: &str = "the KV cache";

#[derive(Debug)]
pub(crate) struct Pool {
    gpu: Gpu,
    /// A buffer for each layer, with the bytes in a page of it.
    pub layers: Vec<(Buffer, wgpu::BindGroup, usize)>,
    free: Mutex<Vec<u32>>,
}

impl Pool {
    pub fn new(
        gpu: &Gpu,
        layout: &wgpu::BindGroupLayout,
        page_bytes: &[usize],
        pages: usize,
    ) -> Result<Arc<Self>> {
        let layer = |&bytes: &usize| {
            let buffer = gpu.buffer(pages * bytes, WHAT)?;
            let group = gpu.bind(layout, &[&buffer]);
            Ok((buffer, group, bytes))
        };
        let layers = page_bytes.iter().map(layer).collect::<Result<_>>()?;
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            layers,
            free: Mutex::new((0..pages as u32).rev().collect()),
        }))
    }

    fn free(&self) -> MutexGuard<'_, Vec<u32>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One sequence's pages. They go back to their pool when this is dropped.
#[derive(Debug, Default)]
pub struct Pages {
    pool: Option<Arc<Pool>>,
    pub(crate) list: Vec<u32>,
}

impl Pages {
    pub(crate) fn grow(&mut self, pool: &Arc<Pool>, positions: usize) -> Result<()> {
        if !Arc::ptr_eq(self.pool.get_or_insert_with(|| pool.clone()), pool) {
            return Err(Error::Unsupported("the sequence belongs to another model".into()));
        }
        let (mut free, more) =
            (pool.free(), positions.div_ceil(KV_PAGE).saturating_sub(self.list.len()));
        let left = free.len().checked_sub(more).ok_or(Error::OutOfMemory(WHAT))?;
        self.list.extend(free.drain(left..).rev());
        Ok(())
    }

    /// Copies the first `positions` of `source`, within the GPU.
    pub fn copy_from(&mut self, source: &Self, positions: usize) -> Result<()> {
        let Some(pool) = &source.pool else { return Ok(()) };
        self.grow(pool, positions)?;
        // A copy cannot stay within one buffer, so it goes by way of another.
        let longest = pool.layers.iter().map(|layer| layer.2 as u64).max().unwrap_or(0);
        let usage = wgpu::BufferUsages::COPY_DST | wgpu::BufferUsages::COPY_SRC;
        let between = pool.gpu.raw_buffer(longest, usage, WHAT)?;
        let mut encoder = pool.gpu.device.create_command_encoder(&Default::default());
        for (&from, &to) in source.list.iter().zip(&self.list).take(positions.div_ceil(KV_PAGE)) {
            for (buffer, _, bytes) in &pool.layers {
                let bytes = *bytes as u64;
                encoder.copy_buffer_to_buffer(
                    &buffer.0,
                    u64::from(from) * bytes,
                    &between,
                    0,
                    bytes,
                );
                encoder.copy_buffer_to_buffer(&between, 0, &buffer.0, u64::from(to) * bytes, bytes);
            }
        }
        pool.gpu.queue.submit([encoder.finish()]);
        pool.gpu.check()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.pool.iter().for_each(|pool| pool.free().append(&mut self.list));
    }
}
