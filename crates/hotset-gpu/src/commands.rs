//! Recording dispatches and transfers in order, and submitting them as seldom as possible.

use std::{ops::Range, thread};

use bytemuck::Pod;
use wgpu::{BufferUsages, MapMode};

use crate::{
    Error, Gpu, Result, Weights,
    pipelines::{Pipelines, Shader},
};

/// Host memory that the GPU copies from.
struct Stage {
    buffer: wgpu::Buffer,
    /// The submission after which it can be written again.
    busy_until: Option<wgpu::SubmissionIndex>,
}

pub(crate) struct Commands {
    pub gpu: Gpu,
    pub pipelines: Pipelines,
    /// Before the encoder, which it borrows.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// The first is being filled while the GPU empties the second.
    stages: [Stage; 2],
    staged: usize,
    readback: wgpu::Buffer,
    pub submissions: u64,
}

impl Commands {
    pub fn new(gpu: &Gpu, stage_bytes: usize, readback_bytes: usize) -> Result<Self> {
        let host = |bytes: usize, usage| {
            gpu.raw_buffer(bytes.next_multiple_of(64) as u64, usage, "transfers")
        };
        let stage = || {
            let buffer = host(stage_bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
            Ok::<_, Error>(Stage { buffer, busy_until: None })
        };
        Ok(Self {
            gpu: gpu.clone(),
            pipelines: Pipelines::new(gpu),
            pass: None,
            encoder: None,
            stages: [stage()?, stage()?],
            staged: 0,
            readback: host(readback_bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            submissions: 0,
        })
    }

    /// Ends any compute pass.
    fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder
            .get_or_insert_with(|| self.gpu.device.create_command_encoder(&Default::default()))
    }

    pub fn dispatch<P: Pod>(
        &mut self,
        shader: Shader,
        parameters: P,
        groups: &[&wgpu::BindGroup],
        [x, y, z]: [usize; 3],
    ) {
        let mut pass = self.pass.take().unwrap_or_else(|| {
            self.encoder().begin_compute_pass(&Default::default()).forget_lifetime()
        });
        pass.set_pipeline(self.pipelines.get(&self.gpu, shader, size_of::<P>()));
        (0..).zip(groups).for_each(|(index, group)| pass.set_bind_group(index, *group, &[]));
        pass.set_immediates(0, bytemuck::bytes_of(&parameters));
        pass.dispatch_workgroups(x as u32, y as u32, z as u32);
        self.pass = Some(pass);
    }

    /// Has `bytes` arrive at `offset` of `target`, after all that has been recorded.
    pub fn write(
        &mut self,
        target: &wgpu::Buffer,
        mut offset: usize,
        mut bytes: &[u8],
    ) -> Result<()> {
        while !bytes.is_empty() {
            if let Some(submission) = self.stages[0].busy_until.take() {
                self.gpu.wait(Some(submission))?;
            }
            let (stage, start) = (self.stages[0].buffer.clone(), self.staged as u64);
            let now;
            (now, bytes) = bytes.split_at(bytes.len().min(stage.size() as usize - self.staged));
            let view = stage.get_mapped_range_mut(start..start + now.len() as u64);
            fill(view.map_err(|error| self.lost(error))?, now);
            self.encoder().copy_buffer_to_buffer(
                &stage,
                start,
                target,
                offset as u64,
                now.len() as u64,
            );
            (offset, self.staged) =
                (offset + now.len(), (self.staged + now.len()).next_multiple_of(64));
            if self.staged as u64 == stage.size() {
                self.submit();
            }
        }
        Ok(())
    }

    pub fn write_weights(&mut self, weights: &Weights, offset: usize, bytes: &[u8]) -> Result<()> {
        weights.holders(offset..offset + bytes.len()).try_for_each(|(buffer, held, start)| {
            self.write(buffer, held.start - start, &bytes[held.start - offset..held.end - offset])
        })
    }

    pub fn submit(&mut self) {
        self.pass = None;
        let Some(encoder) = self.encoder.take() else { return };
        let (stage, is_staged) = (&mut self.stages[0], std::mem::take(&mut self.staged) > 0);
        if is_staged {
            stage.buffer.unmap();
        }
        let submission = self.gpu.queue.submit([encoder.finish()]);
        self.submissions += 1;
        if is_staged {
            stage.buffer.map_async(MapMode::Write, .., |_| ());
            stage.busy_until = submission;
            self.stages.swap(0, 1);
        }
    }

    /// Runs all that has been recorded, and gives `take` the `words` of `source`, one run after another.
    pub fn read<T>(
        &mut self,
        source: &wgpu::Buffer,
        words: impl Iterator<Item = Range<usize>>,
        take: impl FnOnce(&[u32]) -> T,
    ) -> Result<T> {
        let (readback, mut end) = (self.readback.clone(), 0);
        for run in words {
            let len = 4 * run.len() as u64;
            self.encoder().copy_buffer_to_buffer(source, 4 * run.start as u64, &readback, end, len);
            end += len;
        }
        self.submit();
        readback.map_async(MapMode::Read, ..end, |_| ());
        self.gpu.wait(None)?;
        let view = readback.get_mapped_range(..end).map_err(|error| self.lost(error))?;
        let taken = take(bytemuck::cast_slice(&view));
        drop(view);
        readback.unmap();
        Ok(taken)
    }

    fn lost(&self, error: impl ToString) -> Error {
        self.gpu.check().err().unwrap_or_else(|| Error::Lost(error.to_string()))
    }
}

/// One core copies more slowly than a bus does.
fn fill(mut view: wgpu::BufferViewMut, bytes: &[u8]) {
    const LEAST_SHARE: usize = 4 << 20;
    if bytes.len() < 2 * LEAST_SHARE {
        return view.copy_from_slice(bytes);
    }
    let threads =
        thread::available_parallelism().map_or(1, usize::from).min(bytes.len() / LEAST_SHARE);
    let mut rest = view.slice(..);
    thread::scope(|scope| {
        for share in bytes.chunks(bytes.len().div_ceil(threads)) {
            let mut own = rest.split_off(..share.len()).expect("the view is as long as the bytes");
            scope.spawn(move || own.copy_from_slice(share));
        }
    });
}
