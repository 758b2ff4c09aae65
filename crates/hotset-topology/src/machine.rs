//! The description of a machine that the planner works from.

use std::{fmt, str::FromStr};

use crate::{Error, os};

/// One physical core.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Core {
    /// Its allowed logical CPUs, as the operating system numbers them. Never empty.
    pub cpus: Vec<usize>,
    /// Its share of its L2 cache.
    pub l2_bytes: u64,
    /// Index into [`Machine::groups`].
    pub group: usize,
    /// False for the efficiency cores of a hybrid CPU.
    pub fast: bool,
}

impl Core {
    /// The logical CPU that a worker on this core is pinned to.
    pub fn cpu(&self) -> usize {
        self.cpus[0]
    }
}

/// Cores that share an L3 cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    /// Zero where there is no L3.
    pub l3_bytes: u64,
    /// The NUMA node that is nearest.
    pub numa_node: usize,
}

/// The part of a machine that this process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// The CPU's model name.
    pub name: String,
    /// The cores within the affinity mask. Never empty.
    pub cores: Vec<Core>,
    /// The L3 groups.
    pub groups: Vec<CacheGroup>,
    /// How many threads can run at once, given the affinity mask and the CPU quota.
    pub parallelism: usize,
}

impl Machine {
    /// Describes this machine. Without hwloc's help, all cores count as fast and as of one NUMA node,
    /// and only Linux tells of their caches.
    pub fn detect() -> Self {
        // The standard library reads the cgroup's quota as well as the mask.
        let parallelism = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed = os::allowed_cpus();
        #[cfg(feature = "hwloc")]
        if let Some(machine) = crate::hwloc::detect(allowed.as_deref()) {
            return Self { parallelism, ..machine };
        }
        Self::from_caches(
            allowed.unwrap_or_else(|| (0..parallelism).collect()),
            parallelism,
            os::cache_of,
        )
    }

    /// CPUs that share their first cache are threads of one core.
    fn from_caches(
        cpus: Vec<usize>,
        parallelism: usize,
        cache_of: impl Fn(usize, u8) -> Option<(u64, CpuList)>,
    ) -> Self {
        let (mut cores, mut l3s) = (Vec::<Core>::new(), Vec::new());
        for cpu in cpus {
            let [(_, threads), (l2_bytes, l2_sharers), l3] =
                [1, 2, 3].map(|level| cache_of(cpu, level).unwrap_or_default());
            if let Some(core) = cores.iter_mut().find(|core| threads.0.contains(&core.cpu())) {
                core.cpus.push(cpu);
                continue;
            }
            let group = l3s.iter().position(|known| *known == l3).unwrap_or(l3s.len());
            l3s.extend((group == l3s.len()).then_some(l3));
            let l2_bytes = l2_bytes * threads.0.len() as u64 / l2_sharers.0.len().max(1) as u64;
            cores.push(Core { cpus: vec![cpu], l2_bytes, group, fast: true });
        }
        let groups = l3s.iter().map(|l3| CacheGroup { l3_bytes: l3.0, numa_node: 0 }).collect();
        Self { name: std::env::consts::ARCH.to_owned(), cores, groups, parallelism }
    }

    /// Whether any cache size is known.
    pub fn knows_caches(&self) -> bool {
        self.cores.iter().any(|core| core.l2_bytes + self.groups[core.group].l3_bytes > 0)
    }

    /// Every allowed logical CPU.
    pub fn cpus(&self) -> CpuList {
        self.cores.iter().flat_map(|core| &core.cpus).copied().collect()
    }

    /// The bytes that `core` can keep in cache while `sharers` workers divide its L3.
    ///
    /// A fifth is left for activations, code and the rest of the program.
    pub fn budget(&self, core: &Core, sharers: usize) -> u64 {
        (core.l2_bytes + self.groups[core.group].l3_bytes / sharers.max(1) as u64) * 4 / 5
    }
}

/// A set of logical CPUs, written like `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(Vec<usize>);

impl CpuList {
    /// Above any real machine, so that a mistyped range is refused before it is expanded.
    const LARGEST: usize = 1 << 16;

    /// The CPUs in ascending order.
    pub fn as_slice(&self) -> &[usize] {
        &self.0
    }
}

impl FromIterator<usize> for CpuList {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect())
    }
}

impl FromStr for CpuList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last <= Self::LARGEST).then_some(first..=last)
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        Ok(ranges.ok_or_else(|| Error::CpuList(text.to_owned()))?.into_iter().flatten().collect())
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(all(test, feature = "hwloc"))]
mod tests {
    use super::*;

    #[test]
    fn the_caches_alone_give_the_cores_that_hwloc_finds() {
        let expected = Machine::synthetic("l3:2(size=32MiB) l2:2(size=2MiB) core:2 pu:2").unwrap();
        let cache_of = |cpu: usize, level: u8| {
            let (bytes, sharers) = [(1 << 15, 2), (2 << 20, 4), (32 << 20, 8)][level as usize - 1];
            Some((bytes, (cpu - cpu % sharers..).take(sharers).collect()))
        };
        let found = Machine::from_caches((0..16).collect(), 16, cache_of);
        assert_eq!((found.cores, found.groups), (expected.cores, expected.groups));
    }
}
