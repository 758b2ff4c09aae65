use anyhow::Result;
use hotset::{
    CpuList,
    hardware::{Core, Machine, disk_bandwidth, instruction_sets, measure_barrier, read_bandwidth},
};
use serde_json::{Value, json};

use crate::output::{show, size};

#[derive(clap::Args)]
pub struct Args {
    /// Also measure bandwidth by working-set size, the cost of a barrier, and the disk
    #[arg(long)]
    probe: bool,
}

struct Probe {
    /// Bytes in the working set, and bytes a second.
    bandwidths: Vec<(usize, f64)>,
    barrier_ns: Option<u128>,
    /// Absent where the folder is not writable, or cannot be read past the page cache.
    disk: Option<f64>,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let (machine, sets) = (Machine::detect(), instruction_sets());
    let sets: Vec<&str> = sets.iter().rev().map(|isa| isa.name()).collect();
    let budget = |core: &Core| {
        machine.budget(core, machine.cores.iter().filter(|other| other.group == core.group).count())
    };
    let gpus = gpus();
    let probe = args.probe.then(|| probe(&machine)).transpose()?;
    if json {
        let core = |core: &Core| {
            json!({
                "cpus": core.cpus, "fast": core.fast, "l2_bytes": core.l2_bytes, "l3_group": core.group, "budget_bytes": budget(core),
            })
        };
        let groups = machine
            .groups
            .iter()
            .map(|group| json!({"l3_bytes": group.l3_bytes, "numa_node": group.numa_node}));
        let probe = probe.map(|Probe { bandwidths, barrier_ns, disk }| json!({
            "bandwidth": bandwidths.iter().map(|(bytes, rate)| json!({"bytes": bytes, "gb_s": rate / 1e9})).collect::<Value>(),
            "barrier_ns": barrier_ns, "disk_gb_s": disk.map(|rate| rate / 1e9),
        }));
        return Ok(show!(
            "{}",
            json!({
                "cpu": machine.name, "isa": sets[0], "isas": sets, "parallelism": machine.parallelism,
                "cores": machine.cores.iter().map(core).collect::<Value>(), "l3_groups": groups.collect::<Value>(), "gpus": gpus, "probe": probe,
            })
        )?);
    }

    show!(
        "{}: {} cores, CPUs {}, {} threads at once",
        machine.name,
        machine.cores.len(),
        machine.cpus(),
        machine.parallelism
    )?;
    show!("instruction sets, best first: {}\n", sets.join(", "))?;
    show!(
        "{:<10} {:<5} {:>10} {:>9} {:>10} {:>5} {:>10}",
        "cpus",
        "kind",
        "L2",
        "L3 group",
        "its L3",
        "node",
        "budget"
    )?;
    for core in &machine.cores {
        let (cpus, group) =
            (core.cpus.iter().copied().collect::<CpuList>(), &machine.groups[core.group]);
        let (kind, l2, l3) =
            (if core.fast { "fast" } else { "slow" }, size(core.l2_bytes), size(group.l3_bytes));
        show!(
            "{cpus:<10} {kind:<5} {l2:>10} {:>9} {l3:>10} {:>5} {:>10}",
            core.group,
            group.numa_node,
            size(budget(core))
        )?;
    }
    show!("\ncache budget: {}", size(machine.cores.iter().map(budget).sum()))?;
    for gpu in &gpus {
        let [name, backend, kind] =
            ["name", "backend", "kind"].map(|key| gpu[key].as_str().unwrap_or_default());
        let memory = gpu["memory_bytes"].as_u64().map(|bytes| format!(", {}", size(bytes)));
        show!("GPU: {name}, {kind}{}, through {backend}", memory.unwrap_or_default())?;
    }
    if gpus.is_empty() {
        show!("GPU: none")?;
    }
    probe.map_or(Ok(()), |probe| show_probe(&probe))
}

fn gpus() -> Vec<Value> {
    #[cfg(not(feature = "gpu"))]
    return Vec::new();
    #[cfg(feature = "gpu")]
    Vec::from_iter(hotset::hardware::adapters().into_iter().map(|gpu| {
        let kind = format!("{:?}", gpu.kind).to_lowercase();
        json!({"name": gpu.name, "backend": gpu.backend, "kind": kind, "memory_bytes": gpu.memory})
    }))
}

fn probe(machine: &Machine) -> Result<Probe> {
    let cpus: Vec<usize> = machine.cores.iter().map(Core::cpu).take(machine.parallelism).collect();
    let largest = (8 * machine.groups.iter().map(|group| group.l3_bytes as usize).sum::<usize>())
        .clamp(128 << 20, 4 << 30);
    let doubling = (0..).map(|power| (cpus.len() * (128 << 10)) << power);
    let sizes = doubling
        .flat_map(|bytes: usize| [bytes, bytes + bytes / 2])
        .take_while(|bytes| *bytes <= largest);
    Ok(Probe {
        bandwidths: sizes
            .map(|bytes| Ok((bytes, read_bandwidth(&cpus, bytes)?)))
            .collect::<Result<_>>()?,
        barrier_ns: (cpus.len() > 1)
            .then(|| measure_barrier(&cpus))
            .transpose()?
            .map(|time| time.as_nanos()),
        disk: disk_bandwidth(&std::env::temp_dir()).ok(),
    })
}

fn show_probe(probe: &Probe) -> Result<()> {
    const LONGEST_BAR: f64 = 50.0;
    let fastest = probe.bandwidths.iter().map(|point| point.1).fold(1.0, f64::max);
    show!("\nread bandwidth of all cores, by working set:")?;
    for &(bytes, rate) in &probe.bandwidths {
        let bar = "█".repeat((LONGEST_BAR * rate / fastest).ceil() as usize);
        show!("{:>10} {:>6.0} GB/s {bar}", size(bytes as u64), rate / 1e9)?;
    }
    show!()?;
    if let Some(nanoseconds) = probe.barrier_ns {
        show!("barrier: {nanoseconds} ns")?;
    }
    let disk = probe.disk.map_or("not measurable".into(), |rate| format!("{:.1} GB/s", rate / 1e9));
    Ok(show!("direct reads in the temporary folder: {disk}")?)
}
