//! When to build the screen or the packed head, and when to give the screen up.

use hotset_format::ModelSpec;

use super::{Basis, Screen, ScreenShard};
use crate::{
    Engine, Result,
    pass::{Request, Want},
    shard::{Item, Matrices, Shard},
};

impl Engine {
    /// A generation needs only the screen and scoring only the head, so each is built on demand.
    pub(crate) fn prepare_for(&mut self, want: Want) -> Result<()> {
        if self.plan().vram.is_some() {
            return Ok(());
        }
        let screened = matches!(want, Want::Best { count, .. } if count <= self.screened_up_to);
        if let Some(shape) = self.plan().screen.filter(|_| screened && self.model.screen.is_none())
        {
            let states = self.sample_hidden_states()?;
            let basis = Basis::new(&self.model, shape, states)?;
            let shards =
                self.on_each_worker(|worker| ScreenShard::build(&self.model, &basis, worker))?;
            self.model.screen = Some(Screen::new(&self.model, basis, shards));
        } else if !screened && want != Want::Hidden && self.model.head.is_empty() {
            let head = [Item::Matrix(self.plan().head.clone())];
            self.model.head = self.on_each_worker(|worker| {
                Shard::load(&self.model, &head, Matrices::Packed, worker)
            })?;
        }
        Ok(())
    }

    /// The final states for a run of arbitrary tokens, taken from the frequent ones.
    fn sample_hidden_states(&mut self) -> Result<Vec<Vec<f32>>> {
        let (count, common) = (self.plan().context.min(16), self.spec().vocab.min(2000));
        let mut sequence = self.sequence()?;
        sequence.request = Request { count, outputs: count, want: Want::Hidden };
        let token = |index: usize| ((260 + index * index * 7) % common) as u32;
        sequence.push(&(0..count).map(token).collect::<Vec<_>>())?;
        self.pass(&mut [sequence])?;
        let width = self.spec().width;
        let state = |output| {
            self.scratch[self.deal.workers_of(output).start].results.hidden[output * width..]
                [..width]
                .to_vec()
        };
        Ok((0..count).map(state).collect())
    }

    /// Whether no later pass has the head to prepare.
    pub(crate) fn has_head(&self) -> bool {
        self.model.screen.is_some() || !self.model.head.is_empty() || self.plan().vram.is_some()
    }

    /// Gives the screen up for this many logits, if its exact rows cost more than it saves.
    pub(crate) fn judge_screen(&mut self, outputs: usize, wanted: usize) {
        /// How far the screen may fall behind, in readings of the whole head. That is about what
        /// packing the head would cost.
        const PATIENCE: f64 = 8.0;
        let (Some(screen), ModelSpec { vocab, width, .. }) = (&self.model.screen, self.spec())
        else {
            return;
        };
        let whole = self.model.head_layout().matrix_bytes(*vocab, *width) as f64;
        // In bytes streamed: a gathered row is packed before it is multiplied, and is seldom in cache.
        let stream_speed = if self.plan().cached_positions().is_some() { 3.0 } else { 1.0 };
        let row_cost = stream_speed * (400.0 + 3.0 * whole / *vocab as f64);
        let exact_rows: usize = self.scratch.iter().map(|scratch| scratch.results.exact_rows).sum();
        let cost = (outputs * screen.sketch().bytes(*vocab)) as f64 + exact_rows as f64 * row_cost;
        self.screen_debt = (self.screen_debt + cost / whole - outputs as f64).max(-PATIENCE);
        if self.screen_debt > PATIENCE {
            (self.screened_up_to, self.screen_debt) = (wanted - 1, 0.0);
        }
        if self.screened_up_to == 0 {
            self.model.screen = None;
        }
    }
}
