//! Fitting a plan into a GPU's memory. What that cannot hold is left to RAM and the disk.

use hotset_format::{Input, ModelSpec, Role, Step};
use hotset_kernels::KV_PAGE;

use crate::{
    Error, MAX_ROWS, Plan, Sharded,
    plan::Request,
    stream::{Stream, spread},
    tiers::{LEAST_ROWS, USUAL_CONTEXT},
};

/// A GPU's KV cache is reserved at the start, so a longer context than this must be asked for.
const AMPLE_CONTEXT: usize = 16384;

/// What a model needs of a GPU beside its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Activations, whatever the number of tokens.
    pub fixed_bytes: u64,
    /// Activations, for each token of a pass.
    pub row_bytes: u64,
    /// A page of the KV cache.
    pub page_bytes: u64,
    /// The most tokens in a pass that its buffers can hold.
    pub most_rows: usize,
    /// The most pages that they can.
    pub most_pages: usize,
}

/// A GPU to plan for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    /// The bytes of its memory that may be used.
    pub budget: u64,
    /// What the model needs of it.
    pub needs: Footprint,
    /// Whether its memory is the system's, and so counts as the process's.
    pub shares_ram: bool,
    /// Bytes a second across its bus, and at which the CPU reads RAM. Without them, the GPU
    /// computes every step.
    pub bus_and_ram: Option<[f64; 2]>,
}

/// How a plan uses a GPU.
#[derive(Clone, Debug)]
pub struct Vram {
    /// What it was made for.
    pub card: Card,
    /// Pages in the KV cache of all sequences.
    pub pages: usize,
    /// What always stays there: activations, that cache, the head, norms and routers.
    pub reserved_bytes: u64,
    /// For each step, whether its matrices stay there too.
    pub held: Vec<bool>,
    /// The bytes in those.
    pub held_bytes: u64,
    /// The size of each of two buffers that the other steps pass through in turn.
    pub bay_bytes: u64,
    /// Places for the experts of the other steps, which are cached by use.
    pub slots: usize,
    /// The size of each.
    pub slot_bytes: u64,
    /// Whether decoding leaves feed-forward steps that are not held to the CPU, which reads them
    /// faster than the bus carries them.
    pub decodes_on_cpu: bool,
}

impl Vram {
    /// What a driver adds to the process as it compiles shaders, which passes do on demand.
    pub const DRIVER_BYTES: u64 = 48 << 20;

    /// The size of each of the two host buffers that uploads go through.
    pub fn stage_bytes(&self) -> u64 {
        (self.reserved_bytes / 8).clamp(1 << 20, 32 << 20)
    }

    /// All the GPU memory that it takes.
    pub fn bytes(&self) -> u64 {
        self.reserved_bytes
            + self.held_bytes
            + 2 * self.bay_bytes
            + self.slots as u64 * self.slot_bytes
    }
}

/// Whether the CPU can take `step` over: it needs no KV cache.
pub fn is_feed_forward<M, V>(step: &Step<M, V>) -> bool {
    match step {
        Step::Up(_) | Step::Experts(_) => true,
        Step::Project(step) => step.input == Input::Hidden,
        Step::Attention(_) | Step::Convolution(_) => false,
    }
}

pub(crate) fn place(request: Request<'_>, mut plan: Plan, card: Card) -> Result<Plan, Error> {
    // What only the GPU computes is not divided, so its tiles have no gaps.
    let whole = |matrix: &Sharded| {
        let bounds = (0..matrix.bounds.len()).map(|at| at.min(1) * matrix.weight.rows).collect();
        Sharded { bounds, ..matrix.clone() }
    };
    for step in plan.steps.iter_mut().filter(|step| !is_feed_forward(step)) {
        *step = step.map(whole, |vector| *vector);
    }
    (plan.head, plan.kv_bounds) = (whole(&plan.head), None);

    let (stream, needs, named_context) =
        (plan.stream(), card.needs, request.options.context.is_some());
    let pages_of = |positions: usize| positions.div_ceil(KV_PAGE) + 1;
    let least_context = if named_context { plan.context } else { plan.context.min(KV_PAGE) };
    if pages_of(least_context) > needs.most_pages || needs.most_rows < LEAST_ROWS {
        let most = if needs.most_rows < LEAST_ROWS {
            0
        } else {
            needs.most_pages.saturating_sub(1) * KV_PAGE
        };
        return Err(Error::SmallBuffers(most));
    }
    let fixed = needs.fixed_bytes + small_bytes(request.spec, &plan) + plan.head.total_bytes();
    let reserve = |rows: usize, pages: usize| {
        fixed + rows as u64 * needs.row_bytes + pages as u64 * needs.page_bytes
    };
    let least = reserve(LEAST_ROWS, pages_of(least_context)) + stream.least_bytes();
    let Some(spare) = card.budget.checked_sub(least) else {
        let minimum = least.next_multiple_of(1 << 20);
        return Err(Error::TooLittleVram { budget: card.budget, minimum, context: least_context });
    };

    // Weights that fit come first. Otherwise activations and the cache each get a share.
    let all = plan.layer_bytes();
    let beyond_all = spare.saturating_sub(all.saturating_sub(stream.least_bytes()));
    let (share, context) = match beyond_all > spare / 16 {
        true => (beyond_all / 2, AMPLE_CONTEXT),
        // Where little of the model fits, a little less matters little.
        false if all > 8 * spare => (spare / 2, USUAL_CONTEXT),
        false => (spare / 8, USUAL_CONTEXT),
    };
    let rows = (share / 2 / needs.row_bytes).min(MAX_ROWS as u64) as usize + LEAST_ROWS;
    let rows = rows.min(MAX_ROWS).min(needs.most_rows);
    let pages = pages_of(least_context) + (share / needs.page_bytes).min(1 << 16) as usize;
    let pages = pages.min(pages_of(context.max(least_context))).min(needs.most_pages);
    plan.context = plan.context.min((pages - 1) * KV_PAGE);
    plan.tiers.pass_rows = rows;
    plan.vram = Some(Vram {
        reserved_bytes: reserve(rows, pages),
        decodes_on_cpu: card.bus_and_ram.is_some_and(|[bus, ram]| ram > bus),
        held: Vec::new(),
        held_bytes: 0,
        bay_bytes: 0,
        slots: 0,
        slot_bytes: stream.slot_bytes,
        card,
        pages,
    });
    plan.hold(card.budget);
    Ok(plan)
}

/// A bound on the norms, biases and routers, with each buffer's rounding.
fn small_bytes(spec: &ModelSpec, plan: &Plan) -> u64 {
    // Where a tensor is split, each buffer holds a tile of the next.
    let mut bytes = 8 * spec.width as u64 + 4096 + plan.total(|worker| worker.weight_bytes) / 512;
    for step in &plan.steps {
        let own = |matrix: &&Sharded| match matrix.weight.role {
            Role::Router => matrix.total_bytes() + 4 * matrix.weight.rows as u64,
            _ if matrix.weight.expert > 0 => 0,
            _ => 4 * matrix.weight.rows as u64,
        };
        bytes += step.matrices().iter().map(own).sum::<u64>();
        step.map(|_| (), |vector| bytes += 8 * (vector.rows * vector.cols) as u64);
    }
    bytes
}

impl Plan {
    /// Chooses anew what its GPU holds, within `budget`, as after an allocation has failed. Where
    /// that is too little, it holds the least that it can.
    pub fn hold(&mut self, budget: u64) {
        let Some(mut vram) = self.vram.take() else { return };
        let (stream, room) = (self.stream(), budget.saturating_sub(vram.reserved_bytes));
        let all = self.layer_bytes();
        (vram.held, vram.held_bytes) = (vec![all <= room; self.steps.len()], all);
        (vram.bay_bytes, vram.slots) = (0, 0);
        if all > room {
            self.hold_part(&mut vram, &stream, room.max(stream.least_bytes()));
        }

        self.vram = Some(vram);
        let stream = self.stream();
        if let Some(disk) = &mut self.tiers.disk {
            let room = disk.stream.bytes(disk.split);
            (disk.split, disk.stream) = (stream.split(room), stream);
        }
    }

    fn hold_part(&self, vram: &mut Vram, stream: &Stream, room: u64) {
        let mut left = room - stream.least_slots as u64 * stream.slot_bytes;
        if stream.kept_bytes(stream.order.len()) > left {
            (vram.bay_bytes, left) = (stream.ring_bytes / 2, left - stream.ring_bytes);
        }
        vram.held_bytes = 0;
        // Where the GPU computes them all, the experts most used serve better than whole layers.
        let is_wanted = |steps: &Vec<usize>| vram.decodes_on_cpu || stream.step_bytes[steps[0]] > 0;
        for steps in self.groups().into_iter().filter(is_wanted) {
            let bytes: u64 = steps.iter().map(|&step| self.moved_bytes(step)).sum();
            if vram.held_bytes + bytes > left {
                break;
            }
            vram.held_bytes += bytes;
            steps.into_iter().for_each(|step| vram.held[step] = true);
        }
        let more = (left - vram.held_bytes).checked_div(stream.slot_bytes).unwrap_or(0);
        vram.slots = (stream.least_slots + more as usize).min(stream.experts);
    }

    /// Each step with the projection that reads its result, in the order in which they are held:
    /// those that only the GPU can compute, then those that every token reads, then experts.
    fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let kind = |steps: &[usize]| match &self.steps[steps[0]] {
            Step::Experts(_) => 2,
            step => usize::from(is_feed_forward(step)),
        };
        for (index, step) in self.steps.iter().enumerate() {
            let is_read = |group: &&mut Vec<usize>| {
                matches!(step, Step::Project(_)) && kind(group) == kind(&[index])
            };
            match groups.iter_mut().rev().find(is_read) {
                Some(group) => group.push(index),
                None => groups.push(vec![index]),
            }
        }
        groups.sort_by_key(|steps| (kind(steps), spread(steps[0])));
        groups
    }

    /// Whether the CPU takes any step of decoding from a GPU.
    pub fn decodes_on_cpu(&self) -> bool {
        let is_left = |(index, step)| is_feed_forward(step) && !self.holds(index);
        self.vram.as_ref().is_some_and(|vram| vram.decodes_on_cpu)
            && self.steps.iter().enumerate().any(is_left)
    }

    /// Whether the matrices of `step` stay on a GPU.
    pub fn holds(&self, step: usize) -> bool {
        self.vram.as_ref().is_some_and(|vram| vram.held[step])
    }
}
