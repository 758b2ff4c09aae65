//! Keeping the process within its budget. The streamed weights get what everything else leaves, so
//! they give way as KV caches grow, whoever owns those.

use hotset_plan::{Plan, Vram};
use hotset_topology::os::{self, HUGE_PAGE};

use crate::{Engine, Sequence, pass::Want};

/// What the workers have touched so far, and what others are about to.
#[derive(Debug, Default)]
pub(crate) struct Touched {
    rows: usize,
    logit_rows: usize,
    /// What a draft model may take at its next turn.
    pub set_aside: u64,
}

impl Engine {
    /// Makes room for a pass that computes the requests of `sequences`.
    pub(crate) fn make_room_for<'a>(&mut self, sequences: impl Iterator<Item = &'a Sequence>) {
        let (mut rows, mut logit_rows, mut growth) = (0, 0, 0);
        for sequence in sequences {
            rows += sequence.request.count;
            logit_rows +=
                if sequence.request.want == Want::Logits { sequence.request.outputs } else { 0 };
            growth += sequence.growth(sequence.computed() + sequence.request.count);
        }
        // Each sampler has copies of a row, and the caller may get one.
        let new_logits = 6 * logit_rows.saturating_sub(self.touched.logit_rows) + logit_rows;
        self.make_room(
            growth + self.scratch_growth(rows) + (4 * new_logits * self.spec().vocab) as u64,
        );
        self.touched.logit_rows = self.touched.logit_rows.max(logit_rows);
    }

    /// Fits the streamed weights to what is left once `growth` more bytes have been taken.
    pub(crate) fn make_room(&mut self, growth: u64) {
        let for_driver = self.plan().vram.as_ref().map_or(0, |_| Vram::DRIVER_BYTES);
        let (tiers, set_aside) = (&self.model.plan.tiers, self.touched.set_aside + for_driver);
        let (Some(streamer), Some(ram)) = (&mut self.model.streamer, tiers.ram) else { return };
        streamer.fit(|held| {
            let others = match os::resident_bytes().filter(|_| ram.is_measured) {
                Some(resident) => resident.saturating_sub(held) + ram.slack() + growth + set_aside,
                None => {
                    ram.budget - tiers.disk.as_ref().map_or(0, |disk| disk.stream.bytes(disk.split))
                }
            };
            ram.budget.saturating_sub(others)
        });
    }

    pub(crate) fn note_rows(&mut self, rows: usize) {
        self.touched.rows = self.touched.rows.max(rows);
    }

    fn scratch_growth(&self, rows: usize) -> u64 {
        let Plan { tiers, workers, .. } = self.plan();
        let buffers = if self.touched.rows == 0 { workers.len() * HUGE_PAGE } else { 0 };
        rows.saturating_sub(self.touched.rows) as u64 * tiers.row_bytes + buffers as u64
    }

    /// A bound on what this engine adds to the process by taking `sequence` to position `end`.
    pub(crate) fn growth(&self, sequence: &Sequence, end: usize) -> u64 {
        let rows = end.saturating_sub(sequence.computed()).min(self.plan().tiers.pass_rows);

        let ends = (2 * HUGE_PAGE * self.plan().workers.len()) as u64;
        let head = if self.has_head() { 0 } else { 2 * self.plan().head.total_bytes() + ends };
        sequence.growth(end) + self.scratch_growth(rows) + head
    }
}
