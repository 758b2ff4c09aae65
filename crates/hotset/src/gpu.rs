//! Telling the planner of a GPU.

use hotset_format::ModelSpec;
use hotset_gpu::{Bandwidths, Gpu, Kind};
use hotset_plan::{Card, Error::TooLittleRam, Error::TooLittleVram, Plan, Rates};
use hotset_topology::Machine;

use crate::{
    Error, Options, Result,
    info::{cpus_of, ram_bandwidth},
};

/// Stands for a size that is not known. An allocation that fails will tell.
const AMPLE: u64 = 1 << 50;

/// Plans with `plan`, again for whatever turns out to need it.
pub fn plan(
    gpu: &Gpu,
    (spec, machine, options): (&ModelSpec, &Machine, &Options),
    planning: &mut hotset_plan::Options,
    plan: impl Fn(&hotset_plan::Options) -> Result<Plan>,
) -> Result<Plan> {
    let shares_ram = gpu.adapter.kind != Kind::Discrete;
    let spare = planning.ram.map_or(AMPLE, |ram| ram.budget.saturating_sub(ram.used));
    let own = if shares_ram {
        spare / 2
    } else {
        gpu.adapter.memory.map_or(AMPLE, |bytes| bytes / 8 * 7)
    };
    let card = Card {
        budget: options.vram.unwrap_or(own),
        needs: gpu.footprint(spec),
        bus_and_ram: None,
        shares_ram,
    };
    let mut plan_on = |card| {
        planning.gpu = Some(card);
        plan(planning)
    };
    let first = match plan_on(card) {
        // Its share of the RAM was only a guess, so what counts is the least that it can do with.
        Err(Error::Plan(TooLittleRam { .. } | TooLittleVram { .. }))
            if shares_ram && options.vram.is_none() =>
        {
            match plan_on(Card { budget: 0, ..card }) {
                Err(Error::Plan(TooLittleVram { minimum, .. })) => {
                    plan_on(Card { budget: minimum, ..card })?
                }
                other => other?,
            }
        }
        first => first?,
    };
    let Some(vram) =
        first.vram.as_ref().filter(|vram| !options.gpu_only && vram.held.contains(&false))
    else {
        return Ok(first);
    };

    let typical = Rates::typical(&first, machine);
    let ram = match options.machine {
        None => ram_bandwidth(&first, &cpus_of(&first, machine), u64::MAX)?,
        Some(_) => None,
    };
    let rates = [bandwidths(gpu, vram.bytes().min(spare))?.bus, ram.unwrap_or(typical.ram)];
    plan_on(Card { bus_and_ram: Some(rates), ..vram.card })
}

/// Measured within a small part of `room`.
pub fn bandwidths(gpu: &Gpu, room: u64) -> Result<Bandwidths> {
    Ok(gpu.bandwidths((room / 8).min(128 << 20))?)
}
