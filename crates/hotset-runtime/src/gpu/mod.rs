//! Carrying a plan out on a GPU. The weights that it does not hold come from the streamer.

mod load;
mod outputs;
mod pass;

use std::sync::Arc;

use hotset_format::{Checkpoint, Step};
use hotset_gpu::{Executor, Gpu, Matrix, Vector, Weights};
use hotset_kernels::Kernels;
use hotset_plan::{Plan, Vram};

use crate::{Engine, Error, Result, engine::Layers, model::Model, stream::Slots};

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

fn vram(plan: &Plan) -> &Vram {
    plan.vram.as_ref().expect("the plan is for a GPU")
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
        let mut engine = Self::start(model, Layers::Ready)?;
        engine.device = Some(Box::new(device));
        Ok(engine)
    }

    /// How many times it has submitted work to its GPU.
    #[doc(hidden)]
    pub fn submissions(&self) -> Option<u64> {
        self.device.as_ref().map(|device| device.executor.submissions())
    }
}
