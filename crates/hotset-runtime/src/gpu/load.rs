//! Finding room on a GPU, and filling the buffers that never change.

use std::collections::HashMap;

use hotset_format::{Reader, Step, Tensor, Weight};
use hotset_gpu::{Executor, Gpu, Matrix, Sizes, Vector, Weights};
use hotset_plan::{Plan, Sharded, Vram, layout_of};

use super::{Device, Homes, vram};
use crate::{
    Result,
    model::Model,
    packer::{Packer, bands},
    stream::{Catalog, Slots},
};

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

impl Device {
    pub(super) fn load(gpu: &Gpu, model: &mut Model) -> Result<Self> {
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

            longest_tile: tiles.max().unwrap_or(0),
            stage_bytes: vram(&model.plan).stage_bytes() as usize,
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
            let Vram { reserved_bytes, .. } = *vram(&model.plan);
            let (tried, homes) =
                (vram(&model.plan).bytes(), Homes::new(&loader.executor, &model.plan));
            if matches!(homes, Err(hotset_gpu::Error::OutOfMemory(_))) {
                loader.executor.finish()?;
                model.plan.hold(tried - (tried - reserved_bytes).div_ceil(12));
            }
            if vram(&model.plan).bytes() >= tried {
                break homes?;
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
    starts: HashMap<(Weight, bool), usize>,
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
        for (rows, tiles) in bands(tensor, matrix.dtype) {
            self.tiles.resize(tiles.len(), 0);
            self.packer.pack_band(&rows, matrix.dtype, &mut self.tiles, |_| ())?;
            self.executor.upload(weights, offset + tiles.start, &self.tiles)?;
        }
        Ok(())
    }
}
