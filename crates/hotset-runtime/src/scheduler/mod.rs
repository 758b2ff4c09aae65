//! Batching the jobs of any number of callers into one engine's passes.
//!
//! A lone caller runs the passes itself, so it pays for no hand-over. As soon as a second has to
//! wait, or one cannot block, a thread takes over until there is no more to do.

mod batch;
mod shelf;
mod ticket;

use std::{
    collections::VecDeque,
    ops::DerefMut,
    sync::{Arc, Mutex},
    thread,
};

use batch::{Arrival, Batch, Tokens};
use parking_lot::FairMutex;
pub use ticket::{Ticket, Until};

use crate::{Engine, Reads, Result, Sequence, Task, pool::lock, sequence::Shape, stream};

/// An engine that many threads can use at once. Clones share it.
#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    engine: FairMutex<Engine>,
    shape: Shape,
    kv_bytes: usize,
    streamer: Option<Arc<stream::Shared>>,
    desk: Mutex<Desk>,
    /// Locked only by whoever has the turn.
    batch: Mutex<Batch>,
}

#[derive(Default)]
struct Desk {
    arrivals: VecDeque<Arrival>,
    turn_is_taken: bool,
    /// Whether someone relies on others to run the passes.
    is_awaited: bool,
    load: Load,
}

/// How busy a scheduler was after its last pass.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Load {
    /// Jobs that share the passes.
    pub running: usize,
    /// Jobs that wait for a place, or for memory.
    pub waiting: usize,
    /// The memory of their KV caches, and of those kept for reuse.
    pub kv_bytes: usize,
    /// Tokens so far that were not computed, because an earlier job had the same start.
    pub reused_tokens: u64,
}

impl Scheduler {
    /// Past `kv_bytes` of KV cache, newer jobs wait and compute their tokens again later. The
    /// oldest job always runs.
    pub fn new(engine: Engine, kv_bytes: usize) -> Self {
        let (shape, batch) = (engine.shape, Mutex::new(Batch::new(&engine, kv_bytes)));
        Self(Arc::new(Shared {
            streamer: engine.model.streamer.as_ref().map(|streamer| streamer.shared.clone()),
            engine: FairMutex::new(engine),
            shape,
            kv_bytes,
            desk: Mutex::default(),
            batch,
        }))
    }

    /// The engine itself. Every job waits while this is held.
    pub fn engine(&self) -> impl DerefMut<Target = Engine> {
        self.0.engine.lock()
    }

    /// The same, unless it is busy: two models that draft for each other would wait for ever.
    pub(crate) fn engine_if_free(&self) -> Option<impl DerefMut<Target = Engine>> {
        self.0.engine.try_lock()
    }

    /// An empty sequence.
    pub fn sequence(&self) -> Result<Sequence> {
        Sequence::new(self.0.shape)
    }

    /// An independent copy of `sequence`. Streamed weights give way to it first.
    pub fn fork(&self, sequence: &Sequence) -> Result<Sequence> {
        if self.0.streamer.is_some() {
            self.engine().make_room(self.0.shape.cache.ram_bytes(sequence.computed()) as u64);
        }
        sequence.fork()
    }

    /// Whether a sequence of `tokens` stays within its KV memory.
    pub fn fits(&self, tokens: usize) -> bool {
        self.0.shape.cache.resident_bytes(tokens) <= self.0.kv_bytes
    }

    /// How busy it is.
    pub fn load(&self) -> Load {
        let desk = lock(&self.0.desk);
        Load { waiting: desk.load.waiting + desk.arrivals.len(), ..desk.load }
    }

    /// What it has read from disk, if its weights are streamed. This does not wait for a pass.
    pub fn reads(&self) -> Option<Reads> {
        self.0.streamer.as_ref().map(|streamer| streamer.reads())
    }

    /// Queues `task` for `tokens`. What other jobs have computed of their start is reused.
    pub fn submit(&self, tokens: Vec<u32>, task: Task) -> Result<Ticket> {
        self.0.shape.check(0, &tokens)?;
        task.check(tokens.len())?;
        Ok(self.queue(Tokens::Bare(tokens), task))
    }

    /// Queues `task` for a sequence that the ticket gives back at the end. Any fault is reported there.
    pub fn lend(&self, sequence: Sequence, task: Task) -> Ticket {
        self.queue(Tokens::Lent(Box::new(sequence)), task)
    }

    fn queue(&self, tokens: Tokens, task: Task) -> Ticket {
        let (ticket, sender) = Ticket::new(self.clone(), &task);
        lock(&self.0.desk).arrivals.push_back(Arrival { tokens, task, sender });
        ticket
    }

    /// The right to run passes, unless another has it. With `awaiting`, that other then sees to it
    /// that they go on.
    fn take_turn(&self, awaiting: bool) -> Option<Turn> {
        let mut desk = lock(&self.0.desk);
        desk.is_awaited |= awaiting && desk.turn_is_taken;
        let was_taken = std::mem::replace(&mut desk.turn_is_taken, true);
        (!was_taken).then(|| Turn(Some(self.clone())))
    }
}

struct Turn(Option<Scheduler>);

impl Turn {
    /// Retires the cancelled jobs, and with `compute` runs a pass. Where nothing is left to do,
    /// it gives the turn up and returns false.
    fn step(&mut self, compute: bool) -> bool {
        let Some(Scheduler(shared)) = &self.0 else { return false };
        let mut batch = lock(&shared.batch);
        batch.receive(&mut lock(&shared.desk).arrivals);
        if compute {
            batch.advance(&mut shared.engine.lock());
        }
        let mut desk = lock(&shared.desk);
        desk.load = batch.load();
        if desk.load.running + desk.load.waiting + desk.arrivals.len() > 0 {
            return true;
        }
        (desk.turn_is_taken, desk.is_awaited) = (false, false);
        drop((desk, batch));
        self.0 = None;
        false
    }

    /// Has a new thread run every job to its end.
    fn hand_over(&mut self) {
        let Some(scheduler) = self.0.take() else { return };
        let run = |scheduler| {
            let mut turn = Turn(Some(scheduler));
            while turn.step(true) {}
        };
        let for_thread = scheduler.clone();
        let spawned = thread::Builder::new().name("hotset-0".into()).spawn(move || {
            for_thread.engine().plan().workers[0].cpu.map(hotset_topology::os::pin_to);
            run(for_thread);
        });
        if spawned.is_err() {
            run(scheduler);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(Scheduler(shared)) = &self.0 else { return };
        // Only a panic within a step counts: a caller that unwinds comes here too.
        if shared.batch.is_poisoned() {
            lock(&shared.batch).abandon();
            shared.batch.clear_poison();
        }
        let mut desk = lock(&shared.desk);
        desk.turn_is_taken = desk.is_awaited;
        if desk.is_awaited {
            drop(desk);
            self.hand_over();
        }
    }
}
