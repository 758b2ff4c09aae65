//! Language model inference that keeps the weights in the fastest memory that can hold them.
//!
//! Each matrix is split by row across pinned cores. A small model then stays in their caches, and
//! a larger one runs from RAM in the same way. One that RAM cannot hold is streamed from its files.
//!
//! ```no_run
//! let model = hotset::Model::open("stories15M.gguf")?;
//! for piece in model.generate("Once upon a time").max_tokens(200).start()? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), hotset::Error>(())
//! ```
//!
//! [`Options`] chooses cores, types and the context. A [`Model`] [generates](Model::generate),
//! [chats](Model::chat), [scores](Model::score) and [ranks labels](Model::choose), and a
//! [`Sequence`] gives control of one KV cache and its logits. Calls from any number of threads are
//! batched, and each gets exactly what it would get alone. The library prints nothing.
//!
//! | feature | adds |
//! |---|---|
//! | `hwloc` (default) | core kinds, NUMA nodes, and caches outside Linux, through the system's hwloc |
//! | `gpu` | [`Device::Gpu`], on Vulkan, Metal or DirectX 12 |
//! | `hub` | opening models by their Hugging Face id |
//! | `grammar` | output constrained to a JSON schema or a regular expression |
//! | `calibrate` | exports with calibrated rounding, and to a size |
//! | `train` | training a model from text |
#![forbid(unsafe_code)]

mod batch;
mod device;
mod error;
mod files;
mod generate;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "grammar")]
mod grammar;
pub mod hardware;
#[cfg(feature = "hub")]
mod hub;
mod info;
mod model;
mod options;
mod score;
mod sequence;
#[cfg(feature = "calibrate")]
mod shrink;
mod stream;

pub use device::Device;
pub use error::{Error, Result};
pub use files::{Download, Location};
pub use generate::{Generate, Prompt};
pub use hotset_format::{DType, FeedForward, Mixer, ModelSpec};
pub use hotset_kernels::Isa;
pub use hotset_plan::{Forecast, Placement, Plan, Rates, TierBytes};
pub use hotset_runtime::{
    Accuracy, DiskTimings, Finish, Gates, Load, Phase, Reads, Sampling, Timings, Workload,
};
#[cfg(feature = "grammar")]
pub use hotset_tokenizer::Grammar;
pub use hotset_tokenizer::{Message, Tokenizer};
pub use hotset_topology::CpuList;
#[cfg(feature = "train")]
pub use hotset_train as train;
pub use info::Info;
pub use model::Model;
pub use options::Options;
pub use score::{Choice, Score, Scoring};
pub use sequence::Sequence;
#[cfg(feature = "calibrate")]
pub use shrink::{Budget, Shrink};
pub use stream::{Completion, Ending, Stream};
