//! Where a plan's bytes live, and how fast that lets it decode.

use hotset_format::Step;

use crate::{Plan, Sharded, Split, Stream};

/// Bytes in each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TierBytes {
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
        Self { cache: 100e9, ram: (workers * 35e9).min(channels), disk: 3e9, barrier }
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
        let computing = reads.cache as f64 / (KEPT_UP[0] * rates.cache * self.workers.len() as f64)
            + (reads.ram + reads.disk) as f64 / (KEPT_UP[1] * rates.ram)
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
            return TierBytes { cache, ram: total - cache, disk: 0 };
        };
        let disk = self.left_out(&disk.stream, disk.split, experts).min(total);
        TierBytes { cache: 0, ram: total - disk, disk }
    }

    /// The bytes of `stream` that `split` does not hold.
    fn left_out(&self, stream: &Stream, split: Split, experts: fn(usize, usize) -> usize) -> u64 {
        let of_experts = self.steps.iter().map(|step| match step {
            Step::Experts(step) => {
                let one: u64 = step.experts[0].iter().map(Sharded::total_bytes).sum();
                one * experts(step.active, step.experts.len()) as u64
            }
            _ => 0,
        });
        let missing = 1.0 - split.slots as f64 / stream.experts.max(1) as f64;
        stream.kept_bytes(stream.order.len()) - stream.kept_bytes(split.kept)
            + (of_experts.sum::<u64>() as f64 * missing) as u64
    }
}
