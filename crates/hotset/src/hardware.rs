//! What this machine has, and how fast it is.

use std::{io, time::Duration};

#[cfg(feature = "gpu")]
pub use hotset_gpu::{Adapter, Bandwidths, Kind, adapters};
use hotset_kernels::Kernels;
pub use hotset_runtime::measure_barrier;
pub use hotset_topology::{CacheGroup, Core, Machine, probe::disk_bandwidth};

use crate::Isa;

/// The instruction sets that this CPU can run, slowest first.
pub fn instruction_sets() -> Vec<Isa> {
    Kernels::available().map(Kernels::isa).collect()
}

/// The rate, in bytes a second, at which `cpus` together reread a working set of `bytes`.
pub fn read_bandwidth(cpus: &[usize], bytes: usize) -> io::Result<f64> {
    let kernels = Kernels::best();
    hotset_topology::probe::read_bandwidth(cpus, bytes, Duration::from_millis(60), |bytes| {
        kernels.read_through(bytes)
    })
}

/// Measures the memory and the bus of the best of the [`adapters`], with copies of `bytes`.
#[cfg(feature = "gpu")]
pub fn gpu_bandwidths(bytes: u64) -> crate::Result<Bandwidths> {
    Ok(hotset_gpu::Gpu::open()?.bandwidths(bytes)?)
}
