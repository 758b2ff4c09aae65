//! What the machine has: cores, caches and allowed CPUs, and how fast they really are.
//!
//! ```
//! let machine = hotset_topology::Machine::detect();
//! for core in &machine.cores {
//!     println!("cpu {}: {} bytes of L2", core.cpu(), core.l2_bytes);
//! }
//! assert!(machine.parallelism >= 1);
//! ```

#[cfg(feature = "hwloc")]
mod hwloc;
mod machine;
pub mod os;
pub mod probe;

pub use machine::{CacheGroup, Core, CpuList, Machine};

/// Why a machine or a list of CPUs could not be described.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text is not a list of CPUs.
    #[error("`{0}` is not a list of CPUs; write it like 0-3,8")]
    CpuList(String),
    /// hwloc did not accept a description.
    #[error("hwloc cannot build that topology: {0}")]
    Hwloc(String),
}
