/// The CPUs that the calling thread may run on.
pub fn allowed_cpus() -> Option<Vec<usize>> {
    None
}

/// The CPU that the calling thread is on.
pub fn current_cpu() -> Option<usize> {
    None
}

/// Confines the calling thread to a CPU, and says whether that worked.
pub fn pin_to(_cpu: usize) -> bool {
    false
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
