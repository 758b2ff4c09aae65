//! Fitting a plan into the memory that the process may take.

use hotset_format::{FeedForward, Mixer, ModelSpec};
use hotset_kernels::KV_PAGE;
use hotset_topology::os::HUGE_PAGE;

use crate::{Error, MAX_ROWS, Plan, Split, Stream, plan::Request};

/// Weights give way to a context this long, unless the user names one.
const USUAL_CONTEXT: usize = 4096;
/// A pass is never narrower, since it must hold a token and the guesses after it.
const LEAST_ROWS: usize = 16;
/// The bytes of an embedding's rows that are kept after they have been looked up.
pub const ROW_CACHE: usize = 4 << 20;

/// A bound on the whole process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    /// The bound.
    pub budget: u64,
    /// What the process takes apart from this model's engine.
    pub used: u64,
    /// Whether the engine goes by the memory that the process really has, as it should. Otherwise
    /// it keeps to the plan's [`Disk::split`].
    pub is_measured: bool,
}

/// How a plan uses RAM.
#[derive(Clone, Debug, Default)]
pub struct Tiers {
    /// What it was made for.
    pub ram: Option<Ram>,
    /// The most tokens in a pass.
    pub pass_rows: usize,
    /// The activations of all workers, for each token of a pass.
    pub row_bytes: u64,
    /// The memory that the process takes, apart from KV caches and streamed weights.
    pub fixed_bytes: u64,
    /// The most that KV caches can take together.
    pub kv_memory: Option<u64>,
    /// Present where the layers' weights come from disk as they are needed.
    pub disk: Option<Disk>,
}

/// The weights that RAM cannot hold.
#[derive(Clone, Debug)]
pub struct Disk {
    /// What moves.
    pub stream: Stream,
    /// What RAM holds of it while the KV caches are small. They take room from it as they grow.
    pub split: Split,
    /// The threads that read.
    pub loaders: usize,
}

impl Ram {
    /// Kept free for page tables, stacks, and what is allocated between two looks at the memory.
    pub fn slack(self) -> u64 {
        (8 << 20) + self.budget / 256
    }
}

/// Keeps `plan` in RAM if it fits, and otherwise streams its layers. `unscreened` plans again for
/// the whole head, which takes less memory than a screen and its exact rows do.
pub(crate) fn place(
    request: Request<'_>,
    mut plan: Plan,
    unscreened: impl FnOnce() -> Result<Plan, Error>,
) -> Result<Plan, Error> {
    let (spec, named_context) = (request.spec, request.options.context.is_some());
    let row_bytes = row_bytes(spec, plan.workers.len());
    plan.tiers = Tiers { pass_rows: MAX_ROWS, row_bytes, ..Tiers::default() };
    let Some(ram) = request.options.ram else { return Ok(plan) };
    let wanted = if named_context { plan.context } else { plan.context.min(USUAL_CONTEXT) };
    let kv = KvCost::new(spec, &plan);

    let resident = |plan: &Plan| {
        let heads = if plan.screen.is_some() { 2 * plan.head.total_bytes() } else { 0 };
        overhead(spec, plan, ram) + heads + plan.total(|worker| worker.weight_bytes)
    };
    let fits =
        |plan: &Plan| resident(plan) + MAX_ROWS as u64 * row_bytes + kv.of(wanted) <= ram.budget;
    if !fits(&plan) && plan.screen.is_some() {
        plan = Plan { tiers: plan.tiers, ..unscreened()? };
    }
    let mut fixed = resident(&plan);
    let (mut rows, mut least_weights, mut disk) = (MAX_ROWS, 0, None);
    if !fits(&plan) {
        let (mut stream, loaders) = (plan.stream(), (2 * plan.workers.len()).clamp(4, 16));
        let moved = plan.steps.iter().flat_map(|step| step.matrices());
        let moved = moved.filter(|matrix| matrix.weight.role != hotset_format::Role::Router);
        fixed += (loaders * HUGE_PAGE) as u64;
        fixed -= moved.map(|matrix| matrix.total_bytes()).sum::<u64>();

        let least_context = if named_context { wanted } else { wanted.min(KV_PAGE) };
        let least =
            fixed + LEAST_ROWS as u64 * row_bytes + kv.of(least_context) + stream.least_bytes();
        let Some(spare) = ram.budget.checked_sub(least) else {
            // The slack grows with the budget, and the process differs a little from run to run.
            let minimum = (least + least / 128 + (2 << 20)).next_multiple_of(1 << 20);
            return Err(Error::TooLittleRam {
                budget: ram.budget,
                minimum,
                context: least_context,
            });
        };
        rows = (LEAST_ROWS + (spare / 4 / row_bytes) as usize).min(MAX_ROWS);
        let room = spare + stream.least_bytes() + kv.of(least_context) - kv.of(1);
        stream.widen_ring(spare);
        least_weights = stream.least_bytes();
        disk = Some(Disk { split: stream.split(room), stream, loaders });
    }

    let kv_memory = ram.budget - fixed - rows as u64 * row_bytes - least_weights;
    let kv_memory = kv_memory.max(kv.of(if named_context { wanted } else { 1 }));
    plan.context = plan.context.min(kv.positions_in(kv_memory));
    plan.tiers = Tiers {
        ram: Some(ram),
        pass_rows: rows,
        fixed_bytes: fixed + rows as u64 * row_bytes,
        kv_memory: Some(kv_memory),
        row_bytes,
        disk,
    };
    Ok(plan)
}

/// What the process takes whatever the number of tokens, apart from the weights.
fn overhead(spec: &ModelSpec, plan: &Plan, ram: Ram) -> u64 {
    // Buffers, a few rows of logits, and the unused ends of huge pages.
    let worker = 2 * HUGE_PAGE + 4 * spec.vocab * if plan.screen.is_some() { 32 } else { 4 };
    let tables = (1 + usize::from(spec.learned_positions)) * ROW_CACHE;
    ram.used + ram.slack() + (plan.workers.len() * worker + tables) as u64
}

/// A bound on what all the workers touch for one token of a pass.
fn row_bytes(spec: &ModelSpec, workers: usize) -> u64 {
    let hidden = spec.layers.iter().map(|layer| match layer.feed_forward {
        FeedForward::Dense { hidden } => hidden,
        FeedForward::Experts { hidden, active, shared, .. } => {
            hidden * active + shared.unwrap_or(0)
        }
    });
    let (hidden, mixed) = (hidden.max().unwrap_or(0), (spec.heads * spec.head_dim).max(spec.width));
    let own = 2 * spec.width + 5 * mixed + hidden + spec.vocab / 64;
    let posted = 2 * (3 * mixed).max(hidden);
    4 * (workers * own + posted) as u64
}

/// The memory of one sequence.
struct KvCost {
    fixed: u64,
    position: u64,
}

impl KvCost {
    fn new(spec: &ModelSpec, plan: &Plan) -> Self {
        let ring = |layer: &hotset_format::Layer| match layer.mixer {
            Mixer::Convolution { taps } => 4 * (MAX_ROWS + taps) * spec.width,
            Mixer::Attention { .. } => 4 * spec.kv_heads * spec.head_dim,
        };
        let rotations: usize = spec.ropes.iter().map(|rope| 8 * rope.dims).sum();
        Self {
            fixed: (spec.layers.iter().map(ring).sum::<usize>() + HUGE_PAGE) as u64,
            position: plan.total(|worker| worker.kv_bytes) + rotations as u64 + 16,
        }
    }

    fn of(&self, positions: usize) -> u64 {
        self.fixed + self.position * positions.next_multiple_of(KV_PAGE) as u64
    }

    fn positions_in(&self, bytes: u64) -> usize {
        ((bytes - self.fixed) / self.position) as usize / KV_PAGE * KV_PAGE
    }
}
