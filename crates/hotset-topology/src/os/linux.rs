use std::{fs::File, io, os::unix::fs::OpenOptionsExt, path::Path};

use memmap2::{Advice, MmapMut};
use perf_event::{
    Builder, Counter,
    events::{Hardware, Raw},
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

#[path = "linux_memory.rs"]
mod memory;

pub use memory::{resident_bytes, spare_memory};

use crate::CpuList;

/// The CPUs that the calling thread may run on.
pub fn allowed_cpus() -> Option<Vec<usize>> {
    let mask = sched_getaffinity(None).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

/// The CPU that the calling thread is on. This makes no system call.
pub fn current_cpu() -> Option<usize> {
    Some(sched_getcpu())
}

/// Confines the calling thread to `cpus`, and says whether that worked.
pub fn confine_to(cpus: &[usize]) -> bool {
    let mut mask = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| mask.set(cpu));
    sched_setaffinity(None, &mask).is_ok()
}

/// Moves the calling thread to `cpu`, if its mask allows that, and leaves the mask as it was.
/// The scheduler has no reason to move a busy thread off a core that it has to itself.
pub fn move_to(cpu: usize) {
    if let Ok(mask) = sched_getaffinity(None)
        && cpu < CpuSet::MAX_CPU
        && mask.is_set(cpu)
        && confine_to(&[cpu])
    {
        // This mask was valid a moment ago, and there is no better one to try.
        let _ = sched_setaffinity(None, &mask);
    }
}

/// Opens `path` for reads that bypass the page cache. They must be aligned to pages.
pub fn open_uncached(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32).open(path)
}

pub(super) fn advise_huge_pages(map: &MmapMut) {
    // A kernel without them refuses, and small pages work too.
    let _ = map.advise(Advice::HugePage);
}

/// A hardware count of the bytes that the calling thread has fetched from DRAM.
#[derive(Debug)]
pub struct DramCounter(Counter);

impl DramCounter {
    /// Starts counting, where the CPU and the kernel's settings allow it.
    pub fn start() -> Option<Self> {
        // On AMD the generic event counts L2 misses. This one is any fill from local or remote DRAM.
        const AMD_DRAM_FILLS: u64 = 0x4844;
        let is_amd = std::fs::read_to_string("/proc/cpuinfo").ok()?.contains("AuthenticAMD");
        let mut builder = if is_amd {
            Builder::new(Raw::new(AMD_DRAM_FILLS))
        } else {
            Builder::new(Hardware::CACHE_MISSES)
        };
        builder.enabled(true).build().ok().map(Self)
    }

    /// The bytes so far.
    pub fn bytes(&mut self) -> Option<u64> {
        self.0.read().ok().map(|lines| lines * 64)
    }
}

/// The size of the cache of `level` that `cpu` reads data through, and the CPUs that share it.
pub(crate) fn cache_of(cpu: usize, level: u8) -> Option<(u64, CpuList)> {
    let describe = |index: usize| {
        let read = |name: &str| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/cache/index{index}/{name}");
            std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
        };
        (read("level")?.parse() == Ok(level) && read("type")? != "Instruction").then_some(())?;
        let kibibytes: u64 = read("size")?.strip_suffix('K')?.parse().ok()?;
        Some((kibibytes << 10, read("shared_cpu_list")?.parse().ok()?))
    };
    (0..6).find_map(describe)
}
