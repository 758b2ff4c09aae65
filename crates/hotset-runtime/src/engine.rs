//! A loaded model, and running passes through it.

use std::{borrow::BorrowMut, sync::Arc, time::Duration};

use hotset_format::{Checkpoint, ModelSpec};
use hotset_kernels::Kernels;
use hotset_plan::{Plan, Sharded};

use crate::{
    Error, MAX_BEST, Phase, Result, Sequence,
    memory::Touched,
    model::Model,
    pass::{Deal, Request, Want},
    pool::{Pool, SharedPool},
    ranking::Ranking,
    sequence::Shape,
    shard::{Matrices, Shard},
    stream::{Catalog, Streamer},
    worker::{self, Pass, Results, Scratch},
};

/// How far the packing of the layers has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layers {
    /// The next pass reads them from their files.
    Deferred,
    /// The next pass packs them.
    Due,
    Ready,
}

/// A model packed into its workers' arenas.
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) pool: SharedPool,
    pub(crate) shape: Shape,
    pub(crate) scratch: Vec<Scratch>,
    pub(crate) deal: Deal,
    #[cfg(feature = "gpu")]
    pub(crate) device: Option<Box<crate::gpu::Device>>,
    /// The screen serves rows that want at most this many logits. It is lowered where the screen
    /// turns out to rule out too little.
    pub(crate) screened_up_to: usize,
    /// What the screen has lately cost beyond the whole head, in readings of that.
    pub(crate) screen_debt: f64,
    /// Whether the next token is chosen straight from the file's head, as the first is: that takes
    /// a fraction of the time that finding memory for a screen or a packed head does.
    pub(crate) reads_stored_head: bool,
    pub(crate) layers: Layers,
    pub(crate) touched: Touched,
    /// Whether the last pass was of [decoding](Sequence::is_decoding) rows.
    pub(crate) is_decoding: bool,
}

impl Engine {
    /// Starts the workers of `plan`, which was made for `checkpoint`, and has each pack its rows.
    pub fn load(checkpoint: Arc<Checkpoint>, plan: Plan, kernels: Kernels) -> Result<Self> {
        Self::on_cpu(Model::new(checkpoint, plan, kernels)?, Layers::Ready)
    }

    /// The same, but where the layers stay in RAM as they are stored, the first pass reads them from
    /// their files and the second packs them. Finding memory takes longer than that pass.
    pub fn load_lazily(checkpoint: Arc<Checkpoint>, plan: Plan, kernels: Kernels) -> Result<Self> {
        let is_plain = |matrix: &Sharded| {
            let stored = checkpoint.tensor(&matrix.weight);
            stored.dtype() == matrix.dtype && stored.sectors().is_some()
        };
        let defers = plan.tiers.disk.is_none()
            && plan.steps.iter().flat_map(|step| step.matrices()).all(is_plain);
        Self::on_cpu(
            Model::new(checkpoint, plan, kernels)?,
            if defers { Layers::Deferred } else { Layers::Ready },
        )
    }

    fn on_cpu(model: Model, layers: Layers) -> Result<Self> {
        if model.plan.vram.is_some() {
            return Err(Error::Invalid("the plan is for a GPU".into()));
        }
        Self::start(model, layers)
    }

    pub(crate) fn start(model: Model, layers: Layers) -> Result<Self> {
        let (checkpoint, plan, kernels) = (&model.checkpoint, &model.plan, model.kernels);
        let cpus: Vec<_> = plan.workers.iter().map(|worker| worker.cpu).collect();
        let mut engine = Self {
            screened_up_to: plan.screen.map_or(0, |_| MAX_BEST),
            screen_debt: 0.0,
            layers,
            reads_stored_head: plan.tiers.disk.is_none()
                && checkpoint.tensor(&plan.head.weight).dtype() == plan.head.dtype,
            touched: Touched::default(),
            is_decoding: false,
            shape: Shape::new(checkpoint.spec(), plan),
            #[cfg(feature = "gpu")]
            device: None,
            model,
            pool: Pool::shared(&cpus)?,
            scratch: Vec::new(),
            deal: Deal::new(cpus.len()),
        };
        let model = &engine.model;
        let streamed = model.plan.tiers.disk.as_ref().zip(model.plan.tiers.ram);
        let catalog = streamed.map(|_| Catalog::new(&model.checkpoint, &model.steps, &model.items));
        let unstreamed =
            if layers == Layers::Deferred { Matrices::InFile } else { Matrices::Packed };
        let matrices = catalog.as_ref().map_or(unstreamed, Matrices::Streamed);
        let loaded = engine.on_each_worker(|worker| {
            Ok((Shard::load(model, &model.items, matrices, worker)?, Scratch::new(model)?))
        })?;
        if let Some((mut catalog, (disk, ram))) = catalog.zip(streamed) {
            // A GPU is sent tiles.
            if model.plan.vram.is_none() {
                catalog.leave_as_stored(
                    &model.checkpoint,
                    &model.items,
                    disk.stream.ring_bytes as usize,
                );
            }
            let cpus = cpus.into_iter().collect();
            engine.model.streamer =
                Some(Streamer::new(catalog, disk, ram.budget, (cpus, kernels))?);
        }
        for (shard, (scratch, outbox_words)) in loaded {
            engine.pool.lock().reserve_outboxes(outbox_words)?;
            engine.model.shards.push(shard);
            engine.scratch.push(scratch);
        }
        if engine.model.streamer.is_some() {
            // Now, so that the streamed weights never have its room.
            engine.prepare_for(Want::Logits)?;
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
        Sequence::new(self.shape)
    }

    /// The memory that the KV cache of `tokens` positions takes.
    pub fn kv_bytes(&self, tokens: usize) -> usize {
        self.shape.cache.resident_bytes(tokens)
    }

    /// Computes the pending tokens of `sequence` before position `end`.
    pub(crate) fn compute(&mut self, sequence: &mut Sequence, end: usize) -> Result<()> {
        while sequence.computed() < end {
            let count = (end - sequence.computed()).min(self.plan().tiers.pass_rows);
            sequence.request = Request { count, ..Request::NONE };
            self.pass(&mut [&mut *sequence])?;
        }
        Ok(())
    }

    pub(crate) fn on_each_worker<T: Send>(
        &self,
        make: impl Fn(usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut made: Vec<_> = self.plan().workers.iter().map(|_| None).collect();
        self.pool.lock().run(&mut made, 1, |seat, made| *made = Some(make(seat.index())));
        made.into_iter().flatten().collect()
    }

    /// Computes each sequence's request, at most the plan's rows in all. The outputs stay with the
    /// workers until the next pass.
    pub(crate) fn pass<F: BorrowMut<Sequence> + Sync>(
        &mut self,
        sequences: &mut [F],
    ) -> Result<()> {
        if self.layers == Layers::Due {
            let model = &self.model;
            self.model.shards = self.on_each_worker(|worker| {
                Shard::load(model, &model.items, Matrices::Packed, worker)
            })?;
        }
        self.layers = if self.layers == Layers::Deferred { Layers::Due } else { Layers::Ready };
        let (mut end, mut screened, mut most_wanted) = (0, 0, 0);
        let wants = sequences
            .iter()
            .map(|sequence| sequence.borrow().request)
            .filter(|request| request.outputs > 0);
        let from_file = wants.clone().next().is_some()
            && std::mem::take(&mut self.reads_stored_head)
            && wants.clone().all(|request| matches!(request.want, Want::Best { .. }));
        let screened_up_to = if from_file { 0 } else { self.screened_up_to };
        for sequence in sequences.iter().map(F::borrow) {
            let request = sequence.request;
            if sequence.shape != self.shape {
                return Err(Error::Invalid("the sequence belongs to another model".into()));
            }
            if request.outputs > 0 && !from_file {
                self.prepare_for(request.want)?;
            }
            if let Want::Best { count, .. } = request.want
                && count <= screened_up_to
            {
                (screened, most_wanted) = (screened + request.outputs, count.max(most_wanted));
            }
            end = end.max(sequence.computed() + request.count);
        }
        self.model.ropes.iter_mut().for_each(|rope| rope.extend_to(end));
        // Teams that went at their own pace would each read the streamed weights.
        let workers = self.scratch.len();
        let most_teams = if self.model.streamer.is_some() { 1 } else { workers };
        self.deal.deal((workers, most_teams), sequences.iter().map(F::borrow));
        self.model.load_embeddings(&self.deal.rows)?;
        if self.model.streamer.is_some() {
            self.make_room_for(sequences.iter().map(F::borrow));
        }
        self.note_rows(self.deal.rows.len());
        self.model.streamer.iter_mut().for_each(|own| own.begin(self.deal.rows.len(), workers));

        let outcome = self.run(sequences, screened_up_to);
        self.model.streamer.as_mut().map_or(Ok(()), Streamer::end).and(outcome)?;
        let failures =
            self.scratch.iter_mut().filter_map(|scratch| scratch.multiplier.failure.take());
        if let Some(failure) = failures.last() {
            return Err(failure.into());
        }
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

    fn run<F: BorrowMut<Sequence> + Sync>(
        &mut self,
        sequences: &mut [F],
        screened_up_to: usize,
    ) -> Result<()> {
        #[cfg(feature = "gpu")]
        if let Some(mut device) = self.device.take() {
            let outcome = self.run_on_gpu(&mut device, sequences);
            self.device = Some(device);
            return outcome;
        }
        let sequences = &*sequences;
        let pass = Pass::new(&self.model, &self.deal, &sequences, screened_up_to);
        self.pool.lock().run(&mut self.scratch, self.deal.team_size, move |seat, scratch| {
            worker::run(&pass, seat, scratch, |worker| worker.forward())
        });
        Ok(())
    }

    /// Merges the workers' best logits of a [`Want::Best`] output.
    pub(crate) fn best(&self, output: usize, count: usize, into: &mut Ranking) -> Result<()> {
        into.reset(count);
        for scratch in &self.scratch[self.deal.workers_of(output)] {
            let own = &scratch.results.best[output];
            own.best().iter().for_each(|candidate| into.offer(*candidate));
            into.spoiled |= own.spoiled;
        }
        into.check()
    }

    /// The workers that computed `output`, each with its tokens.
    pub(crate) fn holders(
        &self,
        output: usize,
    ) -> impl Iterator<Item = (&Results, std::ops::Range<usize>)> {
        let each = self.scratch.len() / self.deal.team_size;
        let tokens = move |place: usize| self.plan().head.rows(place * each..(place + 1) * each);
        self.scratch[self.deal.workers_of(output)]
            .iter()
            .enumerate()
            .map(move |(place, scratch)| (&scratch.results, tokens(place)))
    }

    /// Gathers the logits of a [`Want::Logits`] output.
    pub(crate) fn gather_logits(&self, output: usize, into: &mut [f32]) -> Result<()> {
        for (results, tokens) in self.holders(output) {
            into[tokens.clone()]
                .copy_from_slice(&results.logits[output * self.spec().vocab..][tokens]);
        }
        if self.model.kernels.dot(into, into).is_finite() { Ok(()) } else { Err(Error::NotFinite) }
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
