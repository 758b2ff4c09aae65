//! Where a plan's bytes live, and how fast that lets it decode.

use hotset_format::Step;

use crate::{Plan, Sharded};

/// Bytes in each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TierBytes {
    pub gpu: u64,
    pub cache: u64,
    pub ram: u64,
    pub disk: u64,
}

/// How fast a machine is. Rates are in bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// One core reading its caches.
    pub cache: f64,
    /// All the plan's cores reading RAM.
    pub ram: f64,
    /// Reading the model's files.
    pub disk: f64,
    /// A GPU reading its own memory.
    pub gpu: f64,
    /// Copying to it.
    pub bus: f64,
    /// Seconds for the plan's workers to meet.
    pub barrier: f64,
}

/// What one token is expected to take, at the start of a context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forecast {
    /// The bytes that it reads, if all experts are equally likely. Real text favours some, which
    /// are then cached.
    pub reads: TierBytes,
    /// Tokens a second.
    pub rate: f64,
}

impl Rates {
    /// Round figures for a recent machine with an NVMe disk, for planning one that is not at hand.
    pub fn typical(plan: &Plan, machine: &hotset_topology::Machine) -> Self {
        let workers = plan.workers.len() as f64;
        let channels = (machine.cores.len() as f64 * 4e9).clamp(70e9, 500e9);
        let barrier = if workers > 1.0 { 200e-9 + 20e-9 * workers } else { 0.0 };
        Self {
            cache: 100e9,
            ram: (workers * 35e9).min(channels),
            disk: 3e9,
            gpu: 400e9,
            bus: 20e9,
            barrier,
        }
    }
}

impl Plan {
    /// Where the weights live.
    pub fn weights(&self) -> TierBytes {
        self.divide(|worker| worker.weight_bytes, |_, all| all)
    }

    /// The speed of decoding one sequence.
    pub fn forecast(&self, rates: Rates) -> Forecast {
        /// The share of a plain read's rate that the kernels keep up, from cache and from RAM.
        const KEPT_UP: [f64; 2] = [0.6, 0.85];
        /// What a step costs whatever its size: norms, rounding, and attention to a few positions.
        const STEP_SECONDS: f64 = 0.5e-6;
        let reads = self.divide(|worker| worker.token_bytes, |active, _| active);
        let from_ram = match &self.vram {
            Some(vram) if !vram.decodes_on_cpu => rates.bus,
            _ => rates.ram,
        };
        let computing = reads.gpu as f64 / (KEPT_UP[0] * rates.gpu)
            + reads.cache as f64 / (KEPT_UP[0] * rates.cache * self.workers.len() as f64)
            + (reads.ram + reads.disk) as f64 / (KEPT_UP[1] * from_ram)
            + self.steps.len() as f64 * (STEP_SECONDS + 2.0 * rates.barrier);
        let reading = reads.disk as f64 / (KEPT_UP[1] * rates.disk);
        Forecast { reads, rate: 1.0 / computing.max(reading) }
    }

    /// Divides the workers' `bytes`, which count `experts(active, all)` experts of each layer.
    fn divide(
        &self,
        bytes: fn(&crate::Worker) -> u64,
        experts: fn(usize, usize) -> usize,
    ) -> TierBytes {
        let total = self.total(bytes);
        let Some(disk) = &self.tiers.disk else {
            // A cyclic scan of more than a cache holds evicts all of it.
            let cache =
                self.total(|own| if own.weight_bytes <= own.budget { bytes(own) } else { 0 });
            return TierBytes { cache, ram: total - cache, ..TierBytes::default() };
        };
        // Of what a GPU does not hold: the bytes of steps, and of experts.
        let of_experts = |(index, step): (usize, &Step<Sharded, _>)| match step {
            Step::Experts(step) if !self.holds(index) => {
                let all = step.experts.len();
                self.moved_bytes(index) / all as u64 * experts(step.active, all) as u64
            }
            _ => 0,
        };
        let (stream, routed) =
            (&disk.stream, self.steps.iter().enumerate().map(of_experts).sum::<u64>());
        let dense = stream.kept_bytes(stream.order.len());
        let left_out = |slots: usize| {
            routed - routed * slots.min(stream.experts) as u64 / stream.experts.max(1) as u64
        };
        let gpu_slots =
            self.vram.as_ref().filter(|vram| !vram.decodes_on_cpu).map_or(0, |vram| vram.slots);
        let below = self.vram.as_ref().map_or(total, |_| (dense + left_out(gpu_slots)).min(total));
        let disk = (dense - stream.kept_bytes(disk.split.kept)
            + left_out(disk.split.slots.max(gpu_slots)))
        .min(below);
        TierBytes { gpu: total - below, cache: 0, ram: below - disk, disk }
    }
}
