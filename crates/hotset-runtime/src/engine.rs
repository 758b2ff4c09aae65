//! A loaded model, and running passes through it.

use std::{
    borrow::BorrowMut,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use hotset_format::{Checkpoint, ModelSpec};
use hotset_kernels::Kernels;
use hotset_plan::{HEAD_PANEL, Plan};

use crate::{
    Error, MAX_BEST, Phase, Result, Sequence,
    cache::CacheShape,
    model::Model,
    pass::{Deal, Request, Want},
    pool::{Pool, lock},
    ranking::Ranking,
    screen::{Basis, Screen, ScreenShard},
    shard::{Item, Shard},
    worker::{self, Job, Scratch},
};

/// A model packed into its workers' arenas.
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) pool: Arc<Mutex<Pool>>,
    scratch: Vec<Scratch>,
    deal: Deal,
    /// The screen serves rows that want at most this many logits. It is lowered where the screen
    /// turns out to rule out too little.
    screened_up_to: usize,
    /// What the screen has lately cost beyond the whole head, in readings of that.
    screen_debt: f64,
}

impl Engine {
    /// Starts the workers of `plan`, which was made for `checkpoint`, and has each pack its rows.
    pub fn load(checkpoint: Arc<Checkpoint>, plan: Plan, kernels: Kernels) -> Result<Self> {
        let cpus: Vec<_> = plan.workers.iter().map(|worker| worker.cpu).collect();
        let mut engine = Self {
            screened_up_to: plan.screen.map_or(0, |_| MAX_BEST),
            screen_debt: 0.0,
            model: Model::new(checkpoint, plan, kernels)?,
            pool: Pool::shared(&cpus)?,
            scratch: Vec::new(),
            deal: Deal::new(cpus.len()),
        };
        let model = &engine.model;
        let loaded = engine.on_each_worker(|worker| {
            Ok((Shard::load(model, &model.items, worker)?, Scratch::new(model)?))
        })?;
        for (shard, (scratch, outbox_words)) in loaded {
            lock(&engine.pool).reserve_outboxes(outbox_words)?;
            engine.model.shards.push(shard);
            engine.scratch.push(scratch);
        }
        Ok(engine)
    }

    /// What the model computes.
    pub fn spec(&self) -> &ModelSpec {
        &self.model.spec
    }

    /// Where it lives.
    pub fn plan(&self) -> &Plan {
        &self.model.plan
    }

    /// An empty sequence for this engine.
    pub fn sequence(&self) -> Result<Sequence> {
        let (spec, context) = (self.spec(), self.plan().context);
        Sequence::new(CacheShape::new(spec, context), spec.vocab, context, spec.context)
    }

    pub(crate) fn on_each_worker<T: Send>(
        &self,
        make: impl Fn(usize) -> io::Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut made: Vec<_> = self.plan().workers.iter().map(|_| None).collect();
        lock(&self.pool).run(&mut made, 1, |seat, made| *made = Some(make(seat.index())));
        Ok(made.into_iter().flatten().collect::<io::Result<_>>()?)
    }

    /// A generation needs only the screen and scoring only the head, so each is built on demand.
    fn prepare_for(&mut self, want: Want) -> Result<()> {
        let screened = matches!(want, Want::Best { count, .. } if count <= self.screened_up_to);
        if let Some(shape) = self.plan().screen.filter(|_| screened && self.model.screen.is_none())
        {
            let states = self.sample_hidden_states()?;
            let basis = Basis::new(&self.model, shape, states);
            let shards =
                self.on_each_worker(|worker| ScreenShard::build(&self.model, &basis, worker))?;
            self.model.screen = Some(Screen::new(&self.model, basis, shards));
        } else if !screened && want != Want::Hidden && self.model.head.is_empty() {
            let head = [Item::Matrix(self.plan().head.clone())];
            self.model.head =
                self.on_each_worker(|worker| Shard::load(&self.model, &head, worker))?;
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

    /// Computes each sequence's request, at most [`crate::MAX_ROWS`] tokens in all. The outputs stay with the
    /// workers until the next pass.
    pub(crate) fn pass<F: BorrowMut<Sequence> + Sync>(
        &mut self,
        sequences: &mut [F],
    ) -> Result<()> {
        let (mut end, mut screened, mut most_wanted) = (0, 0, 0);
        for sequence in sequences.iter().map(F::borrow) {
            let request = sequence.request;
            if sequence.cache.shape != CacheShape::new(self.spec(), self.plan().context) {
                return Err(Error::Invalid("the sequence belongs to another model".into()));
            }
            if request.outputs > 0 {
                self.prepare_for(request.want)?;
            }
            if let Want::Best { count, .. } = request.want
                && count <= self.screened_up_to
            {
                (screened, most_wanted) = (screened + request.outputs, count.max(most_wanted));
            }
            end = end.max(sequence.computed() + request.count);
        }
        self.model.ropes.iter_mut().for_each(|rope| rope.extend_to(end));
        self.deal.deal(self.scratch.len(), sequences.iter().map(F::borrow));

        let job = Job {
            model: &self.model,
            deal: &self.deal,
            sequences: &&*sequences,
            screened_up_to: self.screened_up_to,
        };
        lock(&self.pool).run(&mut self.scratch, self.deal.team_size, move |seat, scratch| {
            worker::run(&job, seat, scratch)
        });

        if !self.scratch.iter().all(|scratch| scratch.results.all_finite) {
            return Err(Error::NotFinite);
        }
        sequences
            .iter_mut()
            .map(F::borrow_mut)
            .for_each(|sequence| sequence.advance(sequence.request.count));
        if screened > 0 {
            self.judge_screen(screened, most_wanted);
        }
        Ok(())
    }

    /// Gives the screen up for this many logits, if its exact rows cost more than it saves.
    fn judge_screen(&mut self, outputs: usize, wanted: usize) {
        /// How far the screen may fall behind, in readings of the whole head. That is about what
        /// packing the head would cost.
        const PATIENCE: f64 = 8.0;
        let (Some(screen), ModelSpec { vocab, width, .. }) = (self.plan().screen, self.spec())
        else {
            return;
        };
        let whole = self.model.head_layout().matrix_bytes(*vocab, *width) as f64;
        // In bytes streamed: a gathered row is packed before it is multiplied, and is seldom in cache.
        let stream_speed = if self.plan().cached_positions().is_some() { 3.0 } else { 1.0 };
        let row_cost = stream_speed * (600.0 + 4.0 * whole / *vocab as f64);
        let exact_rows: usize = self.scratch.iter().map(|scratch| scratch.results.exact_rows).sum();
        let cost = (outputs * screen.bytes(*vocab, *width)) as f64 + exact_rows as f64 * row_cost;
        self.screen_debt = (self.screen_debt + cost / whole - outputs as f64).max(-PATIENCE);
        if self.screen_debt > PATIENCE {
            (self.screened_up_to, self.screen_debt) = (wanted - 1, 0.0);
        }
        if self.screened_up_to == 0 {
            self.model.screen = None;
        }
    }

    /// Merges the workers' best logits of a [`Want::Best`] output.
    pub(crate) fn best(&self, output: usize, count: usize, into: &mut Ranking) -> Result<()> {
        into.reset(count);
        for scratch in &self.scratch[self.deal.workers_of(output)] {
            let own = &scratch.results.best[output];
            own.best().iter().for_each(|candidate| into.offer(*candidate));
            into.spoiled |= own.spoiled;
        }
        let has_finite = into.best().first().is_some_and(|best| best.logit.is_finite());
        if has_finite && !into.spoiled { Ok(()) } else { Err(Error::NotFinite) }
    }

    /// The workers that computed `output`, each with its tokens.
    fn holders(&self, output: usize) -> impl Iterator<Item = (&Scratch, std::ops::Range<usize>)> {
        let each = self.scratch.len() / self.deal.team_size;
        let tokens = move |place: usize| self.plan().head.rows(place * each..(place + 1) * each);
        self.scratch[self.deal.workers_of(output)]
            .iter()
            .enumerate()
            .map(move |(place, scratch)| (scratch, tokens(place)))
    }

    /// Gathers the logits of a [`Want::Logits`] output.
    pub(crate) fn gather_logits(&self, output: usize, into: &mut [f32]) -> Result<()> {
        for (scratch, tokens) in self.holders(output) {
            into[tokens.clone()]
                .copy_from_slice(&scratch.results.logits[output * self.spec().vocab..][tokens]);
        }
        if self.model.kernels.dot(into, into).is_finite() { Ok(()) } else { Err(Error::NotFinite) }
    }

    /// The result of a [`Want::NextLogProb`] output whose next token is `next`.
    pub(crate) fn log_prob(
        &self,
        output: usize,
        next: u32,
        [peaks, sums]: &mut [Vec<f32>; 2],
    ) -> Result<f32> {
        let (kernels, panels, mut logit) =
            (self.model.kernels, self.spec().vocab.div_ceil(HEAD_PANEL), 0.0);
        peaks.clear();
        sums.clear();
        for (Scratch { results, .. }, tokens) in self.holders(output) {
            let own = &results.exp_sums[output * panels..]
                [tokens.start.div_ceil(HEAD_PANEL)..tokens.end.div_ceil(HEAD_PANEL)];
            peaks.extend(own.iter().map(|panel| panel[0]));
            sums.extend(own.iter().map(|panel| panel[1]));
            if tokens.contains(&(next as usize)) {
                logit = results.next_logits[output];
            }
        }
        let peak = kernels.largest(peaks);
        kernels.exponentiate(peaks, 1.0);
        Some(logit - peak - kernels.dot(peaks, sums).ln())
            .filter(|value| value.is_finite())
            .ok_or(Error::NotFinite)
    }

    /// Starts or stops timing the workers, and returns their mean time in each phase since the last call.
    pub(crate) fn profile(&mut self, on: bool) -> [Duration; Phase::ALL.len()] {
        let (mut totals, workers) = ([Duration::ZERO; Phase::ALL.len()], self.scratch.len() as u32);
        for stopwatch in self.scratch.iter_mut().map(|scratch| &mut scratch.stopwatch) {
            stopwatch.on = on;
            totals
                .iter_mut()
                .zip(std::mem::take(&mut stopwatch.totals))
                .for_each(|(total, own)| *total += own / workers);
        }
        totals
    }
}
