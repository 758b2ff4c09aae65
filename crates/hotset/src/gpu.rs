//! Telling the planner of a GPU.

use hotset_format::ModelSpec;
use hotset_gpu::{Bandwidths, Footprint, Gpu, Kind};
use hotset_plan::{Card, HEAD_PANEL, Plan};
use hotset_topology::Machine;

use crate::{Options, Result, hardware};

/// What the driver and the transfer buffers take of the process's memory.
const DRIVER_BYTES: u64 = 56 << 20;

/// Plans with `plan`, a second time if the rates of the bus and of RAM turn out to matter.
pub fn plan(
    gpu: &Gpu,
    (spec, machine, options): (&ModelSpec, &Machine, &Options),
    planning: &mut hotset_plan::Options,
    plan: impl Fn(&hotset_plan::Options) -> Result<Plan>,
) -> Result<Plan> {
    let shares_ram = gpu.adapter.kind != Kind::Discrete;
    let spare = planning.ram.map_or(1 << 50, |ram| ram.budget.saturating_sub(ram.used));
    // Where the size is unknown, an allocation that fails will tell.
    let own = gpu.adapter.memory.map_or(1 << 50, |bytes| bytes / 8 * 7);
    let budget = options.vram.unwrap_or(if shares_ram { spare / 2 } else { own });
    let Footprint { fixed, row, page, most } =
        Footprint::new(spec, HEAD_PANEL, gpu.tuning.binding_bytes);
    let mut card = Card {
        budget,
        fixed_bytes: fixed,
        row_bytes: row,
        page_bytes: page,
        most_rows: most[0],
        most_pages: most[1],
        bus_and_ram: None,
        shares_ram,
    };
    planning.gpu = Some(card);
    planning.ram.iter_mut().for_each(|ram| ram.used += DRIVER_BYTES + (budget / 16).min(64 << 20));
    let first = plan(planning)?;
    if options.gpu_only || (0..first.steps.len()).all(|step| first.holds(step)) {
        return Ok(first);
    }

    let cpus: Vec<usize> =
        machine.cores.iter().map(|core| core.cpu()).take(first.workers.len()).collect();
    let ram = hardware::read_bandwidth(&cpus, (spare / 4).min(256 << 20) as usize);
    card.bus_and_ram =
        Some([bandwidths(gpu, budget.min(spare))?.bus, ram.map_err(hotset_runtime::Error::from)?]);
    planning.gpu = Some(card);
    plan(planning)
}

/// Measured within a small part of `room`.
pub fn bandwidths(gpu: &Gpu, room: u64) -> Result<Bandwidths> {
    Ok(gpu.bandwidths((room / 8).min(128 << 20))?)
}
