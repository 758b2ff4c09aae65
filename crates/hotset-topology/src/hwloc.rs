//! A [`Machine`] from hwloc's tree.

use std::{fmt::Display, path::Path};

use hwlocality::{
    Topology,
    cpu::{cpuset::CpuSet, kind::CpuKind},
    object::{TopologyObject, attributes::ObjectAttributes, types::ObjectType},
    topology::builder::TopologyBuilder,
};

use crate::{CacheGroup, Core, Error, Machine};

impl Machine {
    /// An imaginary machine in hwloc's synthetic syntax, such as
    /// `l3:2(size=32MiB) l2:8(size=1MiB) core:1 pu:2`.
    pub fn synthetic(description: &str) -> Result<Self, Error> {
        Self::imagined(Topology::builder().from_synthetic(description).map_err(failed)?)
    }

    /// The machine in a file that `lstopo --of xml` wrote.
    pub fn from_xml(path: &Path) -> Result<Self, Error> {
        Self::imagined(Topology::builder().from_xml_file(path).map_err(failed)?)
    }

    fn imagined(builder: TopologyBuilder) -> Result<Self, Error> {
        describe(&builder.build().map_err(failed)?, None).ok_or_else(|| failed("it has no cores"))
    }
}

fn failed(error: impl Display) -> Error {
    Error::Hwloc(error.to_string())
}

pub(crate) fn detect(allowed: Option<&[usize]>) -> Option<Machine> {
    // The x86 component moves the calling thread to every CPU in turn; Linux knows as much.
    let builder = Topology::builder();
    let linux = cfg!(target_os = "linux");
    let builder = if linux { builder.without_component("x86").ok()? } else { builder };
    describe(&builder.build().ok()?, allowed)
}

fn describe(topology: &Topology, allowed: Option<&[usize]>) -> Option<Machine> {
    let slow = slow_cpus(topology);
    let (mut cores, mut groups, mut group_keys) = (Vec::new(), Vec::new(), Vec::new());
    for core in topology.objects_with_type(ObjectType::Core) {
        let cpuset = core.cpuset()?;
        let mut cpus: Vec<usize> = cpuset.iter_set().map(usize::from).collect();
        cpus.retain(|cpu| allowed.is_none_or(|allowed| allowed.contains(cpu)));
        if cpus.is_empty() {
            continue;
        }

        let l3 = core.first_ancestor_with_type(ObjectType::L3Cache);
        let numa_node = core.nodeset().and_then(|nodes| nodes.first_set()).map_or(0, usize::from);
        let key = l3.map(TopologyObject::logical_index).ok_or(numa_node);
        let group = group_keys.iter().position(|known| *known == key).unwrap_or_else(|| {
            group_keys.push(key);
            groups.push(CacheGroup { l3_bytes: l3.map_or(0, cache_bytes), numa_node });
            groups.len() - 1
        });

        let l2_bytes = core.first_ancestor_with_type(ObjectType::L2Cache).map_or(0, |l2| {
            let sharers = topology.objects_with_type(ObjectType::Core);
            cache_bytes(l2) / sharers.filter(|core| core.is_in_subtree(l2)).count().max(1) as u64
        });
        cores.push(Core { cpus, l2_bytes, group, fast: !slow.intersects(cpuset) });
    }

    let package = topology.objects_with_type(ObjectType::Package).next();
    let name = package.and_then(|package| package.info("CPUModel"));
    let name = name.map_or("unknown CPU".into(), |name| name.to_string_lossy().trim().to_owned());
    let parallelism = cores.iter().map(|core| core.cpus.len()).sum();
    (!cores.is_empty()).then_some(Machine { name, cores, groups, parallelism })
}

fn cache_bytes(cache: &TopologyObject) -> u64 {
    match cache.attributes() {
        Some(ObjectAttributes::Cache(attributes)) => attributes.size().map_or(0, u64::from),
        _ => 0,
    }
}

/// hwloc also tells apart cores that merely boost a little higher, which are not another class.
fn slow_cpus(topology: &Topology) -> CpuSet {
    let kinds: Vec<CpuKind<'_>> = topology.cpu_kinds().into_iter().flatten().collect();
    let info = |kind: &CpuKind<'_>, name: &str| {
        let info = kind.infos.iter().find(|info| info.name().to_bytes() == name.as_bytes());
        info.map(|info| info.value().to_string_lossy().into_owned())
    };
    let megahertz = |kind: &CpuKind<'_>| info(kind, "FrequencyMaxMHz")?.parse::<u32>().ok();
    let fastest = kinds.iter().filter_map(megahertz).max();
    let is_slow = |kind: &&CpuKind<'_>| match (info(kind, "CoreType"), megahertz(kind), fastest) {
        (Some(core_type), ..) => core_type == "IntelAtom",
        (None, Some(own), Some(fastest)) => own * 4 < fastest * 3,
        _ => kind.efficiency == Some(0),
    };
    let slow = kinds.iter().filter(|_| kinds.len() > 1).filter(is_slow);
    slow.fold(CpuSet::new(), |all, kind| all | &kind.cpuset)
}
