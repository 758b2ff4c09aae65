//! Which cores to run on.

use std::cmp::Reverse;

use hotset_topology::{Core, Machine};

use crate::{Error, MAX_THREADS, Plan, Worker, plan::Request};

/// Unless the whole context must fit, cores are chosen so that this much of it does.
const USUAL_POSITIONS: usize = 256;

/// A logical CPU and its core.
type Seat<'a> = (usize, &'a Core);

pub(crate) fn choose(
    request: Request<'_>,
    shard: &dyn Fn(Vec<Worker>) -> Plan,
) -> Result<Plan, Error> {
    let Request { machine, options, .. } = request;
    let seats = seats(request)?;
    let plan_on = |count: usize| {
        // Lone workers of many processes would all choose the same core.
        let pinned =
            !options.unpinned && count <= seats.len() && (count > 1 || options.cores.is_some());
        shard(workers(machine, &seats, count, pinned))
    };
    match options.threads {
        Some(count @ 1..=MAX_THREADS) => return Ok(plan_on(count)),
        Some(count) => return Err(Error::Threads(count)),
        None if options.cores.is_some() => {
            return Ok(plan_on(seats.len().min(machine.parallelism)));
        }
        None => {}
    }

    // Every barrier waits for the slowest worker, so leave out slow cores and second threads.
    let first = seats[0].1;
    let usable =
        seats.iter().take_while(|(cpu, core)| core.fast == first.fast && *cpu == core.cpu());
    let all = usable.clone().count().min(machine.parallelism);
    let one_group = usable.take_while(|(_, core)| core.group == first.group).count().min(all);

    let positions = if options.require_cache { usize::MAX } else { USUAL_POSITIONS };
    let mut plan = plan_on(one_group);
    if one_group < all && !plan.caches(positions) {
        plan = plan_on(all);
    }
    let enough = most_useful_workers(&plan);
    if enough < plan.workers.len() {
        let fewer = plan_on(enough);
        if fewer.caches(positions) == plan.caches(positions) {
            return Ok(fewer);
        }
    }
    Ok(plan)
}

/// The CPUs that may be used, best first: one thread of each core, fast before slow, and a whole
/// L3 group before the next, largest first.
fn seats(request: Request<'_>) -> Result<Vec<Seat<'_>>, Error> {
    let machine = request.machine;
    let all = machine.cores.iter().flat_map(|core| core.cpus.iter().map(move |&cpu| (cpu, core)));
    let mut seats: Vec<Seat<'_>> = all.collect();
    if let Some(named) = &request.options.cores {
        let allowed = machine.cpus();
        if let Some(&cpu) = named.as_slice().iter().find(|cpu| !allowed.as_slice().contains(cpu)) {
            return Err(Error::CoreNotAllowed { cpu, allowed });
        }
        seats.retain(|(cpu, _)| named.as_slice().contains(cpu));
    }
    if seats.is_empty() {
        return Err(Error::Threads(0));
    }
    seats.sort_by_key(|(cpu, core)| {
        (*cpu != core.cpu(), !core.fast, Reverse(machine.groups[core.group].l3_bytes), core.group)
    });
    Ok(seats)
}

fn workers(machine: &Machine, seats: &[Seat<'_>], count: usize, pinned: bool) -> Vec<Worker> {
    let taken: Vec<Seat<'_>> = seats.iter().copied().cycle().take(count).collect();
    let worker = |&(cpu, core): &Seat<'_>| {
        let on_core = taken.iter().filter(|(_, other)| std::ptr::eq(*other, core)).count();
        let in_group = taken.iter().filter(|(_, other)| other.group == core.group).count();
        Worker {
            cpu: pinned.then_some(cpu),
            budget: machine.budget(core, in_group.div_ceil(on_core)) / on_core as u64,
            speed: if core.fast { 2 } else { 1 },
            weight_bytes: 0,
            token_bytes: 0,
            kv_bytes: 0,
        }
    };
    taken.iter().map(worker).collect()
}

/// A token takes `bytes / (workers * bandwidth)`, plus a barrier for each step that lengthens with
/// each worker. Past the minimum of that sum, more cores are slower. A lone worker has no barriers.
fn most_useful_workers(plan: &Plan) -> usize {
    const SECONDS_PER_WORKER_AT_A_BARRIER: f64 = 40e-9;
    const SECONDS_TO_CROSS_CORES: f64 = 500e-9;
    let bandwidth = if plan.caches(0) { 80e9 } else { 10e9 };
    let reading = plan.total(|worker| worker.token_bytes) as f64 / bandwidth;
    let meeting = plan.steps.len() as f64 * SECONDS_PER_WORKER_AT_A_BARRIER;
    let best = (reading / meeting).sqrt().round().clamp(1.0, plan.workers.len() as f64);
    let together =
        reading / best + meeting * best + plan.steps.len() as f64 * SECONDS_TO_CROSS_CORES;
    if together < reading { best as usize } else { 1 }
}
