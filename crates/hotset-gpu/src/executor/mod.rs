//! A pass: its inputs, its steps and its outputs.

mod areas;
mod experts;
mod head;
mod mixers;
mod products;

use std::sync::Arc;

pub use areas::Sizes;
use areas::{Area, Areas, HEAD_BATCH};
use bytemuck::cast_slice;
pub use head::{Outcome, Panel, Request};
use hotset_format::{DType, Input, ModelSpec, Project, Step};

use crate::{
    Gpu, Pages, Result, Weights,
    commands::Commands,
    memory::Buffer,
    pages::Pool,
    parameters::{NONE, Product, Rows},
};

/// A matrix within some [`Weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The type of its tiles.
    pub dtype: DType,
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
    /// The byte at which its tiles start.
    pub offset: usize,
    /// The bytes in each.
    pub tile_bytes: usize,
    /// Where its bias starts among the constants.
    pub bias: Option<usize>,
}

/// A norm or another small tensor, among the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector {
    /// Where its values start, row after row.
    pub values: usize,
    /// The values in a row.
    pub cols: usize,
    /// Where its bias starts.
    pub bias: Option<usize>,
}

/// One token of a pass. Those of a sequence stand together, in order.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// Its position.
    pub position: usize,
    /// Its sequence's cache, which has been [reserved](Executor::reserve) past that position.
    pub pages: &'a Pages,
}

/// Records one model's steps. Nothing runs until a result is asked for, or a transfer fills a buffer.
pub struct Executor {
    commands: Commands,
    spec: ModelSpec,
    sizes: Sizes,
    areas: Areas,
    work: Buffer,
    common: wgpu::BindGroup,
    _others: [Buffer; 2],
    pool: Arc<Pool>,
    rows: usize,
}

impl Executor {
    /// Reserves the activations and the KV cache, and uploads `constants`.
    pub fn new(gpu: &Gpu, spec: &ModelSpec, sizes: Sizes, constants: &[f32]) -> Result<Self> {
        let areas = Areas::new(spec, sizes);
        let readback = (HEAD_BATCH * spec.vocab.max(4))
            .max(sizes.rows * spec.width)
            .max((areas.shares - areas.choices) as usize);
        let mut commands = Commands::new(gpu, sizes.stage_bytes, 4 * readback)?;
        let work = gpu.buffer(4 * areas.words, "the activations")?;
        let encoded = gpu.buffer(areas.encoded_bytes, "the activations")?;
        let uploaded = gpu.buffer(4 * constants.len(), "the norms")?;
        commands.write(&uploaded.0, 0, cast_slice(constants))?;
        Ok(Self {
            common: gpu.bind(&commands.pipelines.common, &[&work, &encoded, &uploaded]),
            pool: Pool::new(gpu, &commands.pipelines.cache, &areas::page_bytes(spec), sizes.pages)?,
            _others: [encoded, uploaded],
            spec: spec.clone(),
            rows: 0,
            commands,
            sizes,
            areas,
            work,
        })
    }

    /// Room for `bytes` of tiles.
    pub fn weights(&self, bytes: usize) -> Result<Weights> {
        Weights::new(
            &self.commands.gpu,
            &self.commands.pipelines.weights,
            bytes,
            self.sizes.longest_tile,
        )
    }

    /// Copies `tiles` to `offset` of `weights`, for the steps that are recorded after this.
    pub fn upload(&mut self, weights: &Weights, offset: usize, tiles: &[u8]) -> Result<()> {
        self.commands.write_weights(weights, offset, tiles)
    }

    /// Runs all that has been recorded, and frees what has been dropped.
    pub fn finish(&mut self) -> Result<()> {
        self.commands.submit();
        self.commands.gpu.wait(None)
    }

    /// How many times it has submitted work.
    pub fn submissions(&self) -> u64 {
        self.commands.submissions
    }

    /// Gives `pages` room for `positions`.
    pub fn reserve(&self, pages: &mut Pages, positions: usize) -> Result<()> {
        pages.grow(&self.pool, positions)
    }

    /// Starts a pass. For each row, `turns` has a cosine and a sine for each pair of each rope.
    pub fn begin<'a>(&mut self, rows: impl Iterator<Item = Row<'a>>, turns: &[f32]) -> Result<()> {
        let (mut table, mut lists, mut last) =
            (Vec::new(), Vec::<u32>::new(), None::<(&Pages, [u32; 2])>);
        for (index, row) in (0..).zip(rows) {
            let own = last
                .filter(|last| std::ptr::eq(last.0, row.pages))
                .map(|last| last.1)
                .unwrap_or_else(|| {
                    lists.extend(&row.pages.list);
                    let list = self.areas.page_lists + (lists.len() - row.pages.list.len()) as u32;
                    [list, if row.position == 0 { index } else { NONE }]
                });
            table.push([row.position as u32, own[0], own[1]]);
            last = Some((row.pages, own));
        }
        self.rows = table.len();
        assert!(
            self.rows <= self.sizes.rows
                && turns.len() == self.rows * self.areas.turns.stride as usize
        );
        self.write(self.areas.table.start, table.as_flattened())?;
        self.write(self.areas.page_lists, &lists)?;
        self.write(self.areas.turns.start, cast_slice(turns))
    }

    /// Sets the residual stream, row after row.
    pub fn set_residual(&mut self, residual: &[f32]) -> Result<()> {
        self.write(self.areas.residual.start, cast_slice(&residual[..self.rows * self.spec.width]))
    }

    /// Waits for the residual stream.
    pub fn residual(&mut self, out: &mut [f32]) -> Result<()> {
        let (start, len) = (self.areas.residual.start as usize, self.rows * self.spec.width);
        let run = std::iter::once(start..start + len);
        self.commands.read(&self.work.0, run, |words| out[..len].copy_from_slice(cast_slice(words)))
    }

    /// Records `step`, whose matrices are in `weights`. For experts that is only the router; see
    /// [`Self::apply_experts`].
    pub fn step(&mut self, step: &Step<Matrix, Vector>, weights: &Weights) {
        match step {
            Step::Attention(step) => self.attention(step, weights),
            Step::Convolution(step) => self.convolution(step, weights),
            Step::Up(step) => {
                self.encode_residual(step.norm);
                let matrices = [step.gate.unwrap_or(step.up), step.up];
                self.multiply_all(
                    &matrices[usize::from(step.gate.is_none())..],
                    weights,
                    self.areas.hidden,
                    self.plain(),
                );
            }
            Step::Project(step) => self.project(step, weights),
            Step::Experts(step) => self.route(step, weights),
        }
        // A whole prompt at once could outlast the driver's watchdog.
        if self.rows > HEAD_BATCH {
            self.commands.submit();
        }
    }

    fn project(&mut self, step: &Project<Matrix, Vector>, weights: &Weights) {
        let (matrix, Areas { residual, projected, mixed, hidden, .. }) = (step.matrix, &self.areas);
        let (residual, projected, scale) = (*residual, *projected, self.spec.residual_scale);
        let input = match step.input {
            Input::Mixed => {
                self.rows_of(Area { stride: matrix.cols as u32, ..*mixed }, matrix.cols)
            }
            Input::Hidden => self.activated(*hidden, matrix.cols),
        };
        self.transform(input, self.rows);
        let Some(norm) = step.post_norm else {
            return self.multiply_all(
                &[matrix],
                weights,
                residual,
                Product { adds: 1, scale, ..self.plain() },
            );
        };
        self.multiply_all(&[matrix], weights, projected, self.plain());
        let added = Rows {
            out: residual.start,
            out_stride: residual.stride,
            adds: 1,
            scale,
            ..self.normalized(projected, norm)
        };
        self.transform(added, self.rows);
    }

    fn write(&mut self, start: u32, words: &[u32]) -> Result<()> {
        self.commands.write(&self.work.0, 4 * start as usize, cast_slice(words))
    }
}
