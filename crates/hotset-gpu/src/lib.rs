//! A model's steps as compute shaders, on Vulkan, Metal or DirectX 12.
//!
//! An [`Executor`] records the [`Step`](hotset_format::Step)s that it is given, on [`Weights`] that
//! hold the CPU's own tiles. It decides nothing about which weights are where: that is the caller's
//! plan. On one adapter, a token's logits do not depend on its batch, nor on the buffer that a weight
//! is in.
//!
//! ```
//! for adapter in hotset_gpu::adapters() {
//!     println!("{} on {}", adapter.name, adapter.backend);
//! }
//! ```

mod commands;
mod device;
mod executor;
mod memory;
mod pages;
mod parameters;
mod pipelines;
mod probe;

pub use device::{Adapter, Gpu, Kind, Tuning, adapters};
pub use executor::{Executor, Matrix, Outcome, Panel, Request, Row, Sizes, Vector};
pub use memory::Weights;
pub use pages::Pages;
pub use probe::Bandwidths;

/// The result of using a GPU.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a GPU could not be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No driver offers a usable adapter.
    #[error("{0}; install a Vulkan, Metal or DirectX 12 driver for the GPU, or use --device cpu")]
    Unavailable(String),
    /// The adapter, or the budget, refused an allocation.
    #[error(
        "the GPU has no room for {0}; lower --ctx, or end sequences or programs that hold its memory"
    )]
    OutOfMemory(&'static str),
    /// The device was reset or removed, or its driver failed.
    #[error("the GPU was lost ({0}); open the model again")]
    Lost(String),
    /// The adapter cannot run this model.
    #[error("the GPU cannot run this model: {0}")]
    Unsupported(String),
}
