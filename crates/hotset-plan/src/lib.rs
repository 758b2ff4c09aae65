//! A pure function from a model, a machine and options to a [`Plan`]: which worker owns which rows,
//! and whether they stay in its cache.
//!
//! ```
//! use hotset_format::{DType, ModelSpec};
//! use hotset_plan::{Options, Plan};
//! use hotset_topology::Machine;
//!
//! let spec = ModelSpec::from_config(r#"{"model_type": "llama", "vocab_size": 32000,
//!     "hidden_size": 288, "intermediate_size": 768, "num_hidden_layers": 6,
//!     "num_attention_heads": 6, "tie_word_embeddings": true}"#)?;
//! let machine = Machine::synthetic("l3:2(size=32MiB) l2:8(size=1MiB) core:1 pu:2")?;
//! let plan = Plan::new(&spec, &|_| DType::BF16, &machine, &Options::default())?;
//! assert_eq!(plan.workers.len(), 8);
//! assert!(plan.cached_positions().is_some());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod advice;
mod cores;
mod plan;
mod shard;
mod speed;
mod stream;
mod tiers;
mod vram;

pub use advice::Placement;
use hotset_format::Precision;
use hotset_topology::CpuList;
pub use plan::{Plan, Worker};
pub use shard::{HEAD_PANEL, Sharded, layout_of};
pub use speed::{Forecast, Rates, TierBytes};
pub use stream::{Split, Stream};
pub use tiers::{Disk, ROW_CACHE, Ram, Tiers};
pub use vram::{Card, Footprint, Vram, is_feed_forward};

/// Above any machine's core count.
const MAX_THREADS: usize = 1024;

/// The most tokens in one pass.
pub const MAX_ROWS: usize = 256;

/// What the user asks of a plan.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The logical CPUs to use; by default, the planner's choice of those allowed.
    pub cores: Option<CpuList>,
    /// How many workers to use; by default, one for each core chosen.
    pub threads: Option<usize>,
    /// Let the system place the workers, as suits cores that other processes use too.
    pub unpinned: bool,
    /// The most positions that a sequence may have; by default, the model's own limit.
    pub context: Option<usize>,
    /// The types to convert the weights to.
    pub precision: Precision,
    /// Refuse unless the weights and the KV cache of a whole context fit the caches.
    pub require_cache: bool,
    /// Always read the whole head, as scoring must, and never plan a [screen](Plan::screen).
    pub full_head: bool,
    /// The memory that the process may take; by default, any amount.
    pub ram: Option<Ram>,
    /// A GPU to compute on.
    pub gpu: Option<Card>,
}

/// Why there is no plan.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A named CPU is outside the affinity mask, or does not exist.
    #[error("CPU {cpu} is not available to this process; choose --cores from {allowed}")]
    CoreNotAllowed {
        /// The CPU.
        cpu: usize,
        /// Those that are available.
        allowed: CpuList,
    },
    /// The number of workers is out of range.
    #[error("cannot run on {0} threads; choose from 1 to {MAX_THREADS}")]
    Threads(usize),
    /// The context is zero, or longer than the model's.
    #[error("a context of {asked} tokens is outside this model's range of 1 to {limit}")]
    Context {
        /// The context that was asked for.
        asked: usize,
        /// The model's.
        limit: usize,
    },
    /// [`Options::require_cache`] cannot be met.
    #[error("{0}")]
    OverBudget(String),
    /// [`Options::ram`] is too small even for streaming the weights.
    #[error(
        "{} of memory is too little: with {context} positions this model needs at least {}MiB; raise --ram, or lower --ctx or --head-dtype",
        advice::size(*budget), minimum >> 20
    )]
    TooLittleRam {
        /// The budget.
        budget: u64,
        /// The least that will do.
        minimum: u64,
        /// The context that this is for.
        context: usize,
    },
    /// A GPU's buffers hold no more than this many positions of the model.
    #[error(
        "this GPU's buffers hold at most {0} positions of this model; lower --ctx, or use --device cpu"
    )]
    SmallBuffers(usize),
    /// A GPU's budget is too small even for streaming the weights.
    #[error(
        "{} of GPU memory is too little: with {context} positions this model needs at least {}MiB; raise --vram, or lower --ctx or --head-dtype",
        advice::size(*budget), minimum >> 20
    )]
    #[allow(missing_docs)]
    TooLittleVram { budget: u64, minimum: u64, context: usize },
}
