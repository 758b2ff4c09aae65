//! Dividing the layers' weights between a tier that is too small for them and the one below.

use hotset_format::{Role, Step};
use hotset_kernels::TILE_ROWS;
use hotset_topology::os::SECTOR;

use crate::{Plan, Sharded, layout_of};

/// The sizes of what moves between tiers: a step's matrices together, or one expert's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    /// For each step, the bytes that every token reads. Routers are small, and never move.
    pub step_bytes: Vec<u64>,
    /// The steps in the order in which they earn a fixed place. Any start of it is spread evenly
    /// through the model, so that reading never pauses for long.
    pub order: Vec<usize>,
    /// The buffer that the other steps pass through.
    pub ring_bytes: u64,
    /// The size of the largest expert, and so of a slot for one.
    pub slot_bytes: u64,
    /// The experts of all layers.
    pub experts: usize,
    /// The slots that are needed to run at all.
    pub least_slots: usize,
}

/// What some room holds of a [`Stream`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split {
    /// How many of [`Stream::order`] have a fixed place.
    pub kept: usize,
    /// How many experts it caches.
    pub slots: usize,
}

impl Sharded {
    /// Bytes in all the workers' tiles.
    pub fn total_bytes(&self) -> u64 {
        (0..self.bounds.len() - 1).map(|worker| self.bytes(worker) as u64).sum()
    }
}

impl Plan {
    /// Streamed rows that a worker packs at a time.
    pub const PASSING_ROWS: usize = 2 * TILE_ROWS;

    /// Room for a worker to pack those in.
    pub fn passing_bytes(&self) -> usize {
        let bytes = |matrix: &Sharded| {
            layout_of(matrix.dtype).matrix_bytes(Self::PASSING_ROWS, matrix.weight.cols)
        };
        let dense = self.steps.iter().filter(|step| !matches!(step, Step::Experts(_)));
        dense.flat_map(|step| step.matrices()).map(bytes).max().unwrap_or(0)
    }

    /// The bytes of `step` that can be in one tier or another, which are all but a router's.
    pub fn moved_bytes(&self, step: usize) -> u64 {
        let moved =
            self.steps[step].matrices().into_iter().filter(|own| own.weight.role != Role::Router);
        moved.map(Sharded::total_bytes).sum()
    }

    /// The same for all the steps.
    pub(crate) fn layer_bytes(&self) -> u64 {
        (0..self.steps.len()).map(|step| self.moved_bytes(step)).sum()
    }

    /// The sizes of what no GPU holds, with the smallest ring: one step, and the next as it arrives.
    pub fn stream(&self) -> Stream {
        let steps = &self.steps;
        let (mut step_bytes, mut slot_bytes, mut experts, mut least_slots) = (vec![], 0, 0, 0);
        for (index, step) in steps.iter().enumerate() {
            step_bytes.push(match step {
                _ if self.holds(index) => 0,
                Step::Experts(step) => {
                    slot_bytes = step.experts[0]
                        .iter()
                        .map(Sharded::total_bytes)
                        .sum::<u64>()
                        .max(slot_bytes);
                    experts += step.experts.len();
                    least_slots = (step.active + 2).max(least_slots);
                    0
                }
                _ => self.moved_bytes(index),
            });
        }
        let mut order: Vec<usize> = (0..steps.len()).filter(|&at| step_bytes[at] > 0).collect();
        order.sort_by_key(|&step| spread(step));
        // A step takes whole sectors of the ring.
        let ring_bytes = 2 * step_bytes.iter().max().unwrap_or(&0).next_multiple_of(SECTOR as u64);
        let least_slots = least_slots.min(experts);
        Stream { step_bytes, order, ring_bytes, slot_bytes, experts, least_slots }
    }
}

impl Stream {
    /// Gives the ring some of the `spare` bytes, to ride out uneven steps.
    pub(crate) fn widen_ring(&mut self, spare: u64) {
        let ample = (self.ring_bytes / 2 * 3).max(24 << 20);
        self.ring_bytes = ample.min(self.ring_bytes + spare / 8);
    }

    /// The least room that will do.
    pub fn least_bytes(&self) -> u64 {
        self.ring_bytes.min(self.kept_bytes(self.order.len()))
            + self.least_slots as u64 * self.slot_bytes
    }

    /// Bytes in the first `kept` steps of the order.
    pub fn kept_bytes(&self, kept: usize) -> u64 {
        self.order[..kept].iter().map(|&step| self.step_bytes[step]).sum()
    }

    /// Divides `room`. Steps come before experts, since every token reads them.
    pub fn split(&self, room: u64) -> Split {
        let all = self.kept_bytes(self.order.len());
        let room = room.max(self.least_bytes()) - self.least_slots as u64 * self.slot_bytes;
        if let Some(spare) = room.checked_sub(all) {
            let more = spare.checked_div(self.slot_bytes).unwrap_or(0) as usize;
            let slots = self.least_slots.saturating_add(more).min(self.experts);
            return Split { kept: self.order.len(), slots };
        }
        let mut end = self.ring_bytes;
        let fits = |step: &&usize| {
            end += self.step_bytes[**step];
            end <= room
        };
        Split { kept: self.order.iter().take_while(fits).count(), slots: self.least_slots }
    }

    /// The room that `split` takes.
    pub fn bytes(&self, split: Split) -> u64 {
        let ring = if split.kept < self.order.len() { self.ring_bytes } else { 0 };
        ring + self.kept_bytes(split.kept) + split.slots as u64 * self.slot_bytes
    }
}

/// A key under which any run of the least indices is spread evenly: turns of the golden ratio.
pub(crate) fn spread(index: usize) -> u32 {
    (index as u32).wrapping_mul(0x9e37_79b9)
}
