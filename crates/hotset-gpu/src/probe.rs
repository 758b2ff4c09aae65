//! Measuring the card's memory and its bus.

use std::time::Instant;

use wgpu::BufferUsages;

use crate::{Gpu, Result};

/// Rates in bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidths {
    /// Bytes read and written by a copy within the GPU.
    pub memory: f64,
    /// A copy between it and the host's memory.
    pub bus: f64,
}

impl Gpu {
    /// Times copies of about `bytes`, and takes the best of a few. Below some hundred megabytes,
    /// a card's cache flatters its memory.
    pub fn bandwidths(&self, bytes: u64) -> Result<Bandwidths> {
        const COPIES: u64 = 4;
        let bytes = bytes.min(self.tuning.binding_bytes).min(self.budget / 2).max(64) / 64 * 64;
        let own = || self.buffer(bytes as usize, "a measurement");
        let (source, target) = (own()?, own()?);
        // Memory that the host can write may lie on the card, so the bus is timed the other way.
        let host = self.raw_buffer(
            bytes,
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            "a measurement",
        )?;
        let rate = |target: &wgpu::Buffer| {
            (0..3).try_fold(0.0, |best: f64, _| {
                let mut encoder = self.device.create_command_encoder(&Default::default());
                (0..COPIES)
                    .for_each(|_| encoder.copy_buffer_to_buffer(&source.0, 0, target, 0, bytes));
                let (commands, start) = (encoder.finish(), Instant::now());
                self.wait(self.queue.submit([commands]))?;
                Ok(best.max((COPIES * bytes) as f64 / start.elapsed().as_secs_f64()))
            })
        };
        Ok(Bandwidths { memory: 2.0 * rate(&target.0)?, bus: rate(&host)? })
    }
}
