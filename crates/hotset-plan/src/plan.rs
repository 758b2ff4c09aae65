//! The plan, and what follows from it.

use hotset_format::{DType, ModelSpec, Step, Weight};
use hotset_kernels::Sketch;
use hotset_topology::Machine;

use crate::{Error, Options, Sharded, Tiers, Vram, advice, cores, shard::shard, tiers, vram};

/// A model placed on a machine.
#[derive(Clone, Debug)]
pub struct Plan {
    /// In the order of [`Sharded::bounds`].
    pub workers: Vec<Worker>,
    /// The model's steps, with each matrix divided among the workers.
    pub steps: Vec<Step<Sharded, Weight>>,
    /// The head, divided at multiples of [`crate::HEAD_PANEL`].
    pub head: Sharded,
    /// The type that the embedding's rows are rounded to as they are looked up.
    pub embedding_dtype: DType,
    /// The largest shape of an exact screen, where reading such a copy of the head first saves enough.
    /// It has a side column for each direction that is corrected exactly, and one for the bound.
    pub screen: Option<Sketch>,
    /// Where KV heads divide evenly, the first that each worker owns, and then their number.
    /// Attention then needs no barrier between its projections and its output.
    pub kv_bounds: Option<Vec<usize>>,
    /// The most positions that a sequence may have.
    pub context: usize,
    /// How it uses RAM, and what it reads from disk.
    pub tiers: Tiers,
    /// Present where a GPU computes it.
    pub vram: Option<Vram>,
}

/// One thread's part in a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worker {
    /// The CPU to pin it to; `None` leaves its place to the system.
    pub cpu: Option<usize>,
    /// The bytes that it can keep in cache.
    pub budget: u64,
    /// The bytes of weights that it reads from, a screen counted in place of the head.
    pub weight_bytes: u64,
    /// Those that it reads for one token: fewer, where there are experts.
    pub token_bytes: u64,
    /// The bytes of KV cache that it reads for each position.
    pub kv_bytes: u64,
    /// Its speed relative to the others.
    pub(crate) speed: u64,
}

/// What is being planned.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub spec: &'a ModelSpec,
    pub stored: &'a dyn Fn(&Weight) -> DType,
    pub machine: &'a Machine,
    pub options: &'a Options,
}

impl Request<'_> {
    /// The best plan, whether or not it fits.
    pub fn plan(self) -> Result<Plan, Error> {
        let limit = self.spec.context;
        let context = self.options.context.unwrap_or(limit);
        if !(1..=limit).contains(&context) {
            return Err(Error::Context { asked: context, limit });
        }
        let on_cores =
            |request| cores::choose(request, &|workers| shard(request, workers, context));
        let unscreened = Options { full_head: true, ..self.options.clone() };
        let unscreened = || on_cores(Request { options: &unscreened, ..self });
        match self.options.gpu {
            Some(card) => tiers::place(self, vram::place(self, unscreened()?, card)?, unscreened),
            None => tiers::place(self, on_cores(self)?, unscreened),
        }
    }
}

impl Plan {
    /// Plans `spec` on `machine`. `stored` gives the type that each weight is stored in.
    pub fn new(
        spec: &ModelSpec,
        stored: &dyn Fn(&Weight) -> DType,
        machine: &Machine,
        options: &Options,
    ) -> Result<Self, Error> {
        let request = Request { spec, stored, machine, options };
        let plan = request.plan()?;
        if options.require_cache && !plan.caches(plan.context) {
            return Err(Error::OverBudget(advice::refusal(request, &plan)));
        }
        Ok(plan)
    }

    /// Up to which position the weights and one KV cache stay in cache; `None` if the weights
    /// alone overflow it.
    pub fn cached_positions(&self) -> Option<usize> {
        self.tiers.disk.is_none().then_some(())?;
        self.workers.iter().try_fold(self.context, |least, worker| {
            let spare = worker.budget.checked_sub(worker.weight_bytes)?;
            Some(spare.checked_div(worker.kv_bytes).map_or(least, |own| least.min(own as usize)))
        })
    }

    pub(crate) fn caches(&self, positions: usize) -> bool {
        self.cached_positions().is_some_and(|cached| cached >= positions.min(self.context))
    }

    /// The sum over the workers of one of their figures.
    pub fn total(&self, figure: impl Fn(&Worker) -> u64) -> u64 {
        self.workers.iter().map(figure).sum()
    }
}
