use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The CPUs that the calling thread may run on.
pub fn allowed_cpus() -> Option<Vec<usize>> {
    None
}

/// The CPU that the calling thread is on.
pub fn current_cpu() -> Option<usize> {
    None
}

/// Confines the calling thread to some CPUs, and says whether that worked.
pub fn confine_to(_cpus: &[usize]) -> bool {
    false
}

/// The memory that this process holds.
pub fn resident_bytes() -> Option<u64> {
    let (process, mut system) = (sysinfo::get_current_pid().ok()?, System::new());
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process]), false, memory);
    Some(system.process(process)?.memory())
}

/// What this process could add to that, less a reserve for others.
pub fn spare_memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    Some(system.available_memory() / 10 * 9).filter(|bytes| *bytes > 0)
}

/// Moves the calling thread to a CPU.
pub fn move_to(_cpu: usize) {}

/// Opens a file for reads that bypass the page cache.
pub fn open_uncached(_path: &std::path::Path) -> std::io::Result<std::fs::File> {
    Err(std::io::ErrorKind::Unsupported.into())
}

pub(crate) fn cache_of(_cpu: usize, _level: u8) -> Option<(u64, crate::CpuList)> {
    None
}

pub(super) fn advise_huge_pages(_map: &memmap2::MmapMut) {}

/// A hardware count of the bytes that the calling thread has fetched from DRAM.
#[derive(Debug)]
pub struct DramCounter;

impl DramCounter {
    /// Starts counting, where that is possible.
    pub fn start() -> Option<Self> {
        None
    }

    /// The bytes so far.
    pub fn bytes(&mut self) -> Option<u64> {
        None
    }
}
