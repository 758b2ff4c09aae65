//! A model's plan, made for this machine and this process's memory.

use std::{path::PathBuf, time::Duration};

use hotset_format::{Checkpoint, DType, Weight};
use hotset_plan::{Forecast, Ram, Rates};
use hotset_topology::{Core, Machine, os, probe};

use crate::{Error, Isa, ModelSpec, Options, Placement, Plan, Result, device::Opened, hardware};

/// A model and its plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// What it computes.
    pub spec: ModelSpec,
    /// How many values it has.
    pub parameters: usize,
    /// Which worker reads what.
    pub plan: Plan,
    /// Where its weights live, in one line.
    pub placement: Placement,
    /// The instruction set that it runs on.
    pub isa: Isa,
    /// The machine that it was planned for.
    pub machine: Machine,
    /// The name of the GPU that it was planned for, if any.
    pub gpu: Option<String>,
    device: Opened,
    is_imagined: bool,
    file: Option<PathBuf>,
}

impl Options {
    /// The budget, and what the process takes of it. Call it before anything else is loaded.
    pub(crate) fn memory(&self) -> Option<Ram> {
        // Rounded, so that a plan is the same from run to run.
        let used = os::resident_bytes().unwrap_or(0).next_multiple_of(4 << 20);
        let spare = || Some(used + os::spare_memory().filter(|_| self.machine.is_none())?);
        Some(Ram { budget: self.ram.or_else(spare)?, used, is_measured: true })
    }
}

impl Info {
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        options: &Options,
        (device, ram): (&Opened, Option<Ram>),
    ) -> Result<Self> {
        // Some matrices can only be read whole, and each of a few threads may hold one.
        let read = |weight: &Weight| checkpoint.tensor(weight).slice(0..1).stored_bytes() as u64;
        let first_layer =
            checkpoint.program().steps.iter().take(4).flat_map(|step| step.matrices());
        let buffers = 8 * first_layer.map(read).max().unwrap_or(0);
        let ram = ram.map(|ram| Ram { used: ram.used + buffers, ..ram });
        let stored = |weight: &_| checkpoint.tensor(weight).dtype();
        let info = Self::of_spec(checkpoint.spec(), &stored, options, (device, ram))?;
        let largest =
            checkpoint.files().iter().max_by_key(|file| file.metadata().map_or(0, |it| it.len()));
        Ok(Self { parameters: checkpoint.parameters(), file: largest.cloned(), ..info })
    }

    pub(crate) fn of_spec(
        spec: &ModelSpec,
        stored: &dyn Fn(&Weight) -> DType,
        options: &Options,
        (device, ram): (&Opened, Option<Ram>),
    ) -> Result<Self> {
        /// What the tokenizer takes for each token, and the engine's tables for each tensor.
        const ENTRY_BYTES: [usize; 2] = [400, 1500];
        options.plan.precision.check()?;
        let (machine, weights) =
            (options.machine.clone().unwrap_or_else(Machine::detect), spec.lower().weights());
        let tables = (ENTRY_BYTES[0] * spec.vocab + ENTRY_BYTES[1] * weights.len()) as u64;
        let ram = ram.map(|ram| Ram { used: ram.used + tables, ..ram });
        let planning = &mut hotset_plan::Options { ram, ..options.plan.clone() };
        let plan = |planning: &_| Ok::<_, Error>(Plan::new(spec, stored, &machine, planning)?);
        let (plan, gpu) = match device {
            Opened::Cpu => (plan(planning)?, None),
            #[cfg(feature = "gpu")]
            Opened::Gpu(gpu) => (
                crate::gpu::plan(gpu, (spec, &machine, options), planning, plan)?,
                Some(gpu.adapter.name.clone()),
            ),
        };
        Ok(Self {
            spec: spec.clone(),
            parameters: spec.lower().parameters() as usize,
            placement: Placement::new(&plan, spec, stored, &machine, planning),
            device: device.clone(),
            gpu,
            isa: options.kernels()?.isa(),
            is_imagined: options.machine.is_some(),
            file: None,
            plan,
            machine,
        })
    }

    /// With the plan that an engine ended up with: a GPU may have had less room than it seemed.
    #[cfg(feature = "gpu")]
    pub(crate) fn with_plan(self, plan: &Plan) -> Self {
        Self {
            placement: Placement::of_gpu(plan).unwrap_or(self.placement),
            plan: plan.clone(),
            ..self
        }
    }

    /// Predicts the speed of decoding from rates that it measures, in under a second. What it cannot
    /// measure, such as a machine from [`Options::machine`], it takes to be [typical](Rates::typical).
    pub fn forecast(&self) -> Result<(Forecast, Rates)> {
        let mut rates = Rates::typical(&self.plan, &self.machine);
        if !self.is_imagined {
            self.measure(&mut rates)?;
        }
        match &self.device {
            Opened::Cpu => {}
            #[cfg(feature = "gpu")]
            Opened::Gpu(gpu) => {
                let measured = crate::gpu::bandwidths(
                    gpu,
                    self.plan.vram.as_ref().map_or(0, |vram| vram.bytes()),
                )?;
                (rates.gpu, rates.bus) = (measured.memory, measured.bus);
            }
        }
        Ok((self.plan.forecast(rates), rates))
    }

    fn measure(&self, rates: &mut Rates) -> hotset_runtime::Result<()> {
        let (cpus, weights) = (cpus_of(&self.plan, &self.machine), self.plan.weights());
        if weights.cache > 0 {
            rates.cache =
                hardware::read_bandwidth(&cpus, weights.cache as usize)? / cpus.len() as f64;
        }
        if weights.ram + weights.disk > 0 {
            rates.ram =
                ram_bandwidth(&self.plan, &cpus, weights.ram + weights.disk)?.unwrap_or(rates.ram);
        }
        if let Some(file) = self.file.as_ref().filter(|_| weights.disk > 0) {
            rates.disk =
                probe::file_bandwidth(file, Duration::from_millis(200)).unwrap_or(rates.disk);
        }
        if cpus.len() > 1 {
            rates.barrier = hardware::measure_barrier(&cpus)?.as_secs_f64();
        }
        Ok(())
    }
}

/// A CPU for each of the plan's workers.
pub(crate) fn cpus_of(plan: &Plan, machine: &Machine) -> Vec<usize> {
    let others = machine.cores.iter().map(Core::cpu).cycle();
    plan.workers.iter().zip(others).map(|(worker, other)| worker.cpu.unwrap_or(other)).collect()
}

/// The rate at which `cpus` scan `bytes`, unless the budget allows too small a sample.
pub(crate) fn ram_bandwidth(
    plan: &Plan,
    cpus: &[usize],
    bytes: u64,
) -> hotset_runtime::Result<Option<f64>> {
    // Past a few times the caches, the size no longer matters.
    let caches = plan.total(|worker| worker.budget).max(16 << 20);
    let spare = plan.tiers.ram.map_or(u64::MAX, |ram| ram.budget - ram.used - ram.slack());
    let sample = bytes.min(8 * caches).min(spare / 4 * 3);
    let is_fair = sample >= bytes.min(2 * caches);
    Ok(is_fair.then(|| hardware::read_bandwidth(cpus, sample as usize)).transpose()?)
}
