//! Carrying a plan out on a GPU. The weights that it does not hold come from the streamer.

mod outputs;
mod pass;

use std::sync::Arc;

use hotset_format::{Checkpoint, Reader, Step, Tensor, Weight};
use hotset_gpu::{Executor, Gpu, Matrix, Sizes, Vector, Weights};
use hotset_kernels::{Kernels, TILE_ROWS};
use hotset_plan::{HEAD_PANEL, Plan, Sharded, Vram, layout_of};

use crate::{
    Engine, Error, Result,
    model::Model,
    packer::Packer,
    stream::{Catalog, Slots},
};

pub(crate) struct Device {
    executor: Executor,
    steps: Vec<Step<Matrix, Vector>>,
    /// For each step of experts.
    routers: Vec<Option<Weights>>,
    head: (Vector, Matrix, Weights),
    homes: Homes,
    /// The bay that the next step goes to.
    next_bay: usize,
    slots: Slots,
    residual: Vec<f32>,
}

/// The buffers for the layers' matrices.
struct Homes {
    held: Vec<Option<Weights>>,
    bays: [Weights; 2],
    slots: Weights,
}

impl Homes {
    fn new(executor: &Executor, plan: &Plan) -> hotset_gpu::Result<Self> {
        let (vram, room) = (vram(plan), |bytes: u64| executor.weights(bytes as usize));
        let held = |step| plan.holds(step).then(|| room(plan.moved_bytes(step))).transpose();
        Ok(Self {
            bays: [room(vram.bay_bytes)?, room(vram.bay_bytes)?],
            slots: room(vram.slots as u64 * vram.slot_bytes)?,
            held: (0..plan.steps.len()).map(held).collect::<hotset_gpu::Result<_>>()?,
        })
    }
}

fn vram(plan: &Plan) -> &Vram {
    plan.vram.as_ref().expect("the plan is for a GPU")
}

/// The budget to try next, after an allocation has failed.
fn smaller(vram: &Vram) -> u64 {
    vram.bytes() - (vram.bytes() - vram.reserved_bytes).div_ceil(12)
}

impl Engine {
    /// Loads a plan that was made for `gpu`. Where an allocation fails, the GPU holds less, and
    /// [`Self::plan`] says what.
    pub fn load_on(
        gpu: &Gpu,
        checkpoint: Arc<Checkpoint>,
        plan: Plan,
        kernels: Kernels,
    ) -> Result<Self> {
        if plan.vram.is_none() {
            return Err(Error::Invalid("the plan is not for a GPU".into()));
        }
        let mut model = Model::new(checkpoint, plan, kernels)?;
        let device = Device::load(gpu, &mut model)?;
        let mut engine = Self::start(model)?;
        engine.device = Some(Box::new(device));
        Ok(engine)
    }

    /// How many times it has submitted work to its GPU.
    pub fn submissions(&self) -> Option<u64> {
        self.device.as_ref().map(|device| device.executor.submissions())
    }
}

impl Device {
    fn load(gpu: &Gpu, model: &mut Model) -> Result<Self> {
        let catalog = Catalog::new(&model.checkpoint, &model.steps, &model.items);
        let constants = Constants::read(model)?;
        let describe = |item: usize| {
            constants.matrix(model.matrix(item), catalog.place(item).map_or(0, |place| place.1))
        };
        let vector = |item: &usize| constants.vector(model.items[*item].weight().0);
        let steps: Vec<_> =
            model.steps.iter().map(|step| step.map(|&item| describe(item), vector)).collect();
        let (head, final_norm) = (constants.matrix(&model.plan.head, 0), vector(&model.final_norm));

        let tiles =
            steps.iter().flat_map(Step::matrices).chain([&head]).map(|matrix| matrix.tile_bytes);
        let sizes = Sizes {
            rows: model.plan.tiers.pass_rows,
            pages: vram(&model.plan).pages,
            panel: HEAD_PANEL,
            longest_tile: tiles.max().unwrap_or(0),
            stage_bytes: (vram(&model.plan).bytes() as usize / 32).clamp(1 << 20, 32 << 20),
        };
        let executor = Executor::new(gpu, &model.spec, sizes, &constants.values)?;
        let mut loader = Loader {
            executor,
            packer: Packer::new(model.kernels, Reader::default(), 0),
            tiles: Vec::new(),
        };
        let head = (final_norm, head, loader.whole(model, &model.plan.head)?);
        let router = |step: &Step<usize, usize>| match step {
            Step::Experts(step) => loader.whole(model, model.matrix(step.router)).map(Some),
            _ => Ok(None),
        };
        let routers = model.steps.iter().map(router).collect::<Result<_>>()?;

        let homes = loop {
            match Homes::new(&loader.executor, &model.plan) {
                Err(hotset_gpu::Error::OutOfMemory(_))
                    if model.plan.hold(smaller(vram(&model.plan))) =>
                {
                    loader.executor.finish()?
                }
                homes => break homes?,
            }
        };
        for (index, home) in homes.held.iter().enumerate() {
            home.iter().try_for_each(|home| loader.step(model, &catalog, index, home))?;
        }
        loader.executor.finish()?;

        let mut slots = Slots::new(catalog.units());
        slots.resize(vram(&model.plan).slots, |_| ());
        let residual = vec![0.0; sizes.rows * model.spec.width];
        Ok(Self {
            executor: loader.executor,
            next_bay: 0,
            steps,
            routers,
            head,
            homes,
            slots,
            residual,
        })
    }
}

/// Every norm and bias, one after another.
#[derive(Default)]
struct Constants {
    values: Vec<f32>,
    /// Where each weight starts, and each bias.
    starts: std::collections::HashMap<(Weight, bool), usize>,
}

impl Constants {
    /// In the order of use, so that matrices that follow each other have biases that do.
    fn read(model: &Model) -> Result<Self> {
        let (mut constants, mut reader) = (Self::default(), Reader::default());
        for item in &model.items {
            let (weight, is_vector) = item.weight();
            let bias = model.checkpoint.bias(weight);
            if bias.is_some() && weight.expert > 0 {
                return Err(hotset_gpu::Error::Unsupported("its experts have biases".into()).into());
            }
            for (tensor, is_bias) in
                [(is_vector.then(|| model.checkpoint.tensor(weight)), false), (bias, true)]
            {
                if let Some(tensor) = tensor {
                    constants.starts.insert((*weight, is_bias), constants.values.len());
                    constants.values.extend(tensor.fetch(&mut reader)?.to_values());
                }
            }
        }
        Ok(constants)
    }

    fn matrix(&self, Sharded { weight, dtype, .. }: &Sharded, offset: usize) -> Matrix {
        let (tile_bytes, bias) =
            (layout_of(*dtype).tile_bytes(weight.cols), self.starts.get(&(*weight, true)).copied());
        Matrix { dtype: *dtype, rows: weight.rows, cols: weight.cols, offset, tile_bytes, bias }
    }

    fn vector(&self, weight: &Weight) -> Vector {
        let bias = self.starts.get(&(*weight, true)).copied();
        Vector { values: self.starts[&(*weight, false)], cols: weight.cols, bias }
    }
}

/// Fills the buffers that never change.
struct Loader {
    executor: Executor,
    packer: Packer,
    tiles: Vec<u8>,
}

impl Loader {
    /// A buffer of its own for `matrix`.
    fn whole(&mut self, model: &Model, matrix: &Sharded) -> Result<Weights> {
        let weights = self.executor.weights(matrix.total_bytes() as usize)?;
        self.upload(model.checkpoint.tensor(&matrix.weight), matrix, (&weights, 0))?;
        Ok(weights)
    }

    /// The matrices of step `index`, with any experts one after another.
    fn step(
        &mut self,
        model: &Model,
        catalog: &Catalog,
        index: usize,
        home: &Weights,
    ) -> Result<()> {
        for &item in model.steps[index].matrices() {
            let (Some((unit, offset)), matrix) = (catalog.place(item), model.matrix(item)) else {
                continue;
            };
            let before = unit.saturating_sub(catalog.expert(index, 0)) * catalog.bytes(unit);
            self.upload(model.checkpoint.tensor(&matrix.weight), matrix, (home, before + offset))?;
        }
        Ok(())
    }

    fn upload(
        &mut self,
        tensor: &Tensor,
        matrix: &Sharded,
        (weights, offset): (&Weights, usize),
    ) -> Result<()> {
        let (band, before) = (tensor.band_rows(1 << 20, TILE_ROWS), |row| {
            layout_of(matrix.dtype).matrix_bytes(row, tensor.cols())
        });
        for first in (0..tensor.rows()).step_by(band) {
            let rows = tensor.slice(first..tensor.rows().min(first + band));
            self.tiles.resize(before(rows.rows()), 0);
            self.packer.pack_band(&rows, matrix.dtype, &mut self.tiles, |_| ())?;
            self.executor.upload(weights, offset + before(first), &self.tiles)?;
        }
        Ok(())
    }
}
