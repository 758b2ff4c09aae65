//! Fitting a plan into the memory that the process may take.

use hotset_format::{FeedForward, Mixer, ModelSpec};
use hotset_kernels::KV_PAGE;
use hotset_topology::os::HUGE_PAGE;

use crate::{Error, MAX_ROWS, Plan, Split, Stream, Vram, plan::Request};

/// Weights give way to a context this long, unless the user names one.
pub(crate) const USUAL_CONTEXT: usize = 4096;
/// A pass is never narrower, since it must hold a token and the guesses after it.
pub(crate) const LEAST_ROWS: usize = 16;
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

impl Plan {
    /// What its engine may yet take, once loaded, to answer a short prompt. Another model in the same
    /// process must leave it that.
    pub fn unspent_bytes(&self) -> u64 {
        let weights = match &self.tiers.disk {
            Some(disk) => disk.stream.least_bytes(),
            None => 2 * self.head.total_bytes(),
        };
        let kv = self.total(|worker| worker.kv_bytes) * self.context.min(4 * KV_PAGE) as u64;
        weights + kv + self.tiers.pass_rows as u64 * self.tiers.row_bytes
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
    let most_rows = if plan.vram.is_some() { plan.tiers.pass_rows } else { MAX_ROWS };
    plan.tiers =
        Tiers { pass_rows: most_rows, row_bytes: row_bytes(spec, &plan), ..Tiers::default() };
    // A GPU always takes its weights from the streamer.
    let ample = plan.vram.as_ref().map(|_| Ram { budget: 1 << 50, used: 0, is_measured: false });
    let Some(ram) = request.options.ram.or(ample) else { return Ok(plan) };
    let wanted = if named_context { plan.context } else { plan.context.min(USUAL_CONTEXT) };
    let (kv, row_bytes) = (KvCost::new(spec, &plan), plan.tiers.row_bytes);

    let fits = |plan: &Plan| {
        let least = resident_bytes(spec, plan, ram) + MAX_ROWS as u64 * row_bytes + kv.of(wanted);
        plan.vram.is_none() && least <= ram.budget
    };
    if !fits(&plan) && plan.screen.is_some() {
        plan = Plan { tiers: plan.tiers, ..unscreened()? };
    }
    let (mut fixed, mut least_weights) = (resident_bytes(spec, &plan, ram), 0);
    if !fits(&plan) {
        let (mut stream, loaders) = (plan.stream(), (2 * plan.workers.len()).clamp(4, 16));

        // A worker takes rows apart before it packs them, which needs as much again.
        let buffers = loaders * HUGE_PAGE + plan.workers.len() * 2 * plan.passing_bytes();
        fixed = (fixed + buffers as u64).saturating_sub(plan.layer_bytes());

        let context = if named_context { wanted } else { wanted.min(KV_PAGE) };
        let least = fixed + LEAST_ROWS as u64 * row_bytes + kv.of(context) + stream.least_bytes();
        let Some(spare) = ram.budget.checked_sub(least) else {
            // The slack grows with the budget, and the process differs a little from run to run.
            let minimum = (least + least / 128 + (4 << 20)).next_multiple_of(1 << 20);
            return Err(Error::TooLittleRam { budget: ram.budget, minimum, context });
        };
        plan.tiers.pass_rows = (LEAST_ROWS + (spare / 4 / row_bytes) as usize).min(most_rows);
        let room = spare + stream.least_bytes() + kv.of(context) - kv.of(1);
        stream.widen_ring(spare);
        least_weights = stream.least_bytes();
        plan.tiers.disk = Some(Disk { split: stream.split(room), stream, loaders });
    }

    let left = ram.budget - fixed - plan.tiers.pass_rows as u64 * row_bytes - least_weights;
    plan.tiers.ram = Some(ram);
    plan.tiers.kv_memory = Some(match &plan.vram {
        // One page is kept for guesses.
        Some(vram) => (vram.pages as u64 - 1) * vram.card.needs.page_bytes,
        None => {
            plan.context = plan.context.min(kv.positions_in(left));
            left
        }
    });
    Ok(plan)
}

/// What the process takes whatever the number of tokens, with every layer in RAM.
fn resident_bytes(spec: &ModelSpec, plan: &Plan, ram: Ram) -> u64 {
    // Buffers, a few rows of logits, and the unused ends of huge pages.
    let worker = 2 * HUGE_PAGE + 4 * spec.vocab * if plan.screen.is_some() { 32 } else { 4 };
    let tables = (1 + usize::from(spec.learned_positions)) * ROW_CACHE;
    let (weights, head) = (plan.total(|worker| worker.weight_bytes), plan.head.total_bytes());
    let weights = match &plan.vram {
        Some(vram) => {
            let shared = if vram.card.shares_ram { vram.bytes() } else { 0 };
            weights.saturating_sub(head) + shared + Vram::DRIVER_BYTES + 2 * vram.stage_bytes()
        }
        // Beside a screen are its exact rows, and the whole head if that is asked for too.
        None => weights + if plan.screen.is_some() { 2 * head } else { 0 },
    };
    ram.used + ram.slack() + (plan.workers.len() * worker + tables) as u64 + weights
}

/// A bound on what all the workers touch for one token of a pass.
fn row_bytes(spec: &ModelSpec, plan: &Plan) -> u64 {
    if plan.vram.is_some() {
        return 16 * spec.width as u64;
    }
    let hidden = spec.layers.iter().map(|layer| match layer.feed_forward {
        FeedForward::Dense { hidden } => hidden,
        FeedForward::Experts { hidden, active, shared, .. } => {
            hidden * active + shared.unwrap_or(0)
        }
    });
    let (hidden, mixed) = (hidden.max().unwrap_or(0), (spec.heads * spec.head_dim).max(spec.width));
    let own = 2 * spec.width + 5 * mixed + hidden + spec.vocab / 64;
    let posted = 2 * (3 * mixed).max(hidden);
    4 * (plan.workers.len() * own + posted) as u64
}

/// The memory of one sequence.
struct KvCost {
    fixed: u64,
    position: u64,
}

impl KvCost {
    fn new(spec: &ModelSpec, plan: &Plan) -> Self {
        if plan.vram.is_some() {
            return Self {
                fixed: 0,
                position: 16 + spec.ropes.iter().map(|rope| 8 * rope.dims as u64).sum::<u64>(),
            };
        }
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
