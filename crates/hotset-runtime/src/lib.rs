//! Carries a plan out: pinned workers, their arenas, KV caches, scheduling and sampling. It knows
//! no model family, and no text.
//!
//! On one instruction set, a token's logits have the same bits whatever the number of workers,
//! the other sequences in its pass, or the way in which its prompt was split.
//!
//! ```
//! use std::sync::Arc;
//!
//! use hotset_format::Checkpoint;
//! use hotset_kernels::Kernels;
//! use hotset_plan::{Options, Plan};
//! use hotset_runtime::{Engine, Hooks, Settings, Task};
//! use hotset_topology::Machine;
//!
//! let config = r#"{"model_type": "llama", "vocab_size": 300, "hidden_size": 64,
//!     "num_hidden_layers": 2, "num_attention_heads": 2}"#;
//! let checkpoint = Arc::new(Checkpoint::synthetic(config, 0)?);
//! let stored = |weight: &_| checkpoint.tensor(weight).dtype();
//! let plan = Plan::new(checkpoint.spec(), &stored, &Machine::detect(), &Options::default())?;
//! let mut engine = Engine::load(checkpoint.clone(), plan, Kernels::best())?;
//!
//! let mut sequence = engine.sequence()?;
//! sequence.push(&[1, 50, 60])?;
//! let settings = Settings { max_tokens: Some(4), ..Settings::default() };
//! let (_, output) = engine.complete(sequence, Task::Generate(settings, Hooks::default()))?;
//! assert_eq!(output.tokens.len(), 4);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accuracy;
mod bench;
mod buffer;
mod cache;
mod cell;
mod engine;
mod error;
mod generate;
#[cfg(feature = "gpu")]
mod gpu;
mod job;
mod logprobs;
mod lookup;
mod memory;
mod model;
mod packer;
mod pass;
mod pool;
mod profile;
mod ranking;
mod reference;
mod sampling;
mod scheduler;
mod screen;
mod sequence;
mod shard;
mod speculate;
mod stream;
mod table;
mod worker;

pub use accuracy::{Accuracy, Gates};
pub use bench::{DiskTimings, Timings, Workload, measure_barrier};
pub use engine::Engine;
pub use error::{Error, Result};
pub use generate::{Constraint, Hooks, Settings};
use hotset_plan::MAX_ROWS;
pub use job::{Finish, Job, Output, Task};
pub use profile::Phase;
pub use reference::{Product, Reference, Rows, States};
pub use sampling::Sampling;
pub use scheduler::{Load, Scheduler, Ticket, Until};
pub use sequence::Sequence;
pub use speculate::Speculation;
pub use stream::Reads;

/// The most logits that the workers rank among themselves.
const MAX_BEST: usize = 128;
