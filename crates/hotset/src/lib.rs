//! Language model inference that keeps the weights in the fastest memory that can hold them.
//!
//! Each matrix is split by row across pinned cores. A small model then stays in their caches, and
//! a larger one runs from RAM in the same way.
//!
//! ```no_run
//! let model = hotset::Model::open("stories15M.gguf")?;
//! for piece in model.generate("Once upon a time").max_tokens(200).start()? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), hotset::Error>(())
//! ```
//!
//! [`Options`] chooses cores, types and the context. [`Model`] generates, chats and scores, and a
//! [`Sequence`] gives control of one KV cache. The library prints nothing.
#![forbid(unsafe_code)]

mod error;
mod files;
mod generate;
pub mod hardware;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod options;
mod sequence;
mod stream;

pub use error::{Error, Result};
pub use files::{Download, Info};
pub use generate::{Completion, Generate, Prompt};
pub use hotset_format::{DType, FeedForward, Mixer, ModelSpec};
pub use hotset_kernels::Isa;
pub use hotset_plan::{Placement, Plan};
pub use hotset_runtime::{Accuracy, Finish, Gates, Phase, Sampling, Timings, Workload};
pub use hotset_tokenizer::{Message, Tokenizer};
pub use hotset_topology::CpuList;
pub use model::{Model, Score};
pub use options::Options;
pub use sequence::Sequence;
pub use stream::Stream;
