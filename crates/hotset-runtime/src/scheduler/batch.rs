//! Which jobs are in the next pass: admitting, sharing their starts, bounding memory and retiring.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{Load, shelf::Shelf, ticket::Sender};
use crate::{Engine, Error, Job, MAX_ROWS, Result, Sequence, Task};

/// Past this many, a pass is bound by arithmetic and more only take KV memory.
const MOST_JOBS: usize = 64;
/// Copying fewer positions from another sequence costs more than computing them.
const LEAST_SHARED: usize = 16;

pub(super) struct Arrival {
    pub tokens: Tokens,
    pub task: Task,
    pub sender: Sender,
}

pub(super) enum Tokens {
    Bare(Vec<u32>),
    Lent(Box<Sequence>),
}

/// Where a job's sequence goes at its end.
#[derive(Clone, Copy)]
enum Keeper {
    Caller,
    Shelf { may_recur: bool },
}

pub(super) struct Batch {
    waiting: VecDeque<Arrival>,
    /// Oldest first.
    jobs: Vec<Job>,
    owners: Vec<(Sender, Keeper)>,
    shelf: Shelf,
    kv_bytes: usize,
    token_bytes: usize,
    reused_tokens: u64,
    last_wake: Instant,
}

impl Batch {
    pub fn new(engine: &Engine, kv_bytes: usize) -> Self {
        let token_bytes = engine.plan().total(|worker| worker.token_bytes) as usize;
        Self {
            waiting: VecDeque::new(),
            jobs: Vec::new(),
            owners: Vec::new(),
            shelf: Shelf::new(token_bytes),
            reused_tokens: 0,
            last_wake: Instant::now(),
            kv_bytes,
            token_bytes,
        }
    }

    pub fn load(&self) -> Load {
        let (running, bytes) = self.fitting();
        let waiting = self.waiting.len() + self.jobs.len() - running;
        Load {
            running,
            waiting,
            kv_bytes: bytes + self.shelf.bytes(),
            reused_tokens: self.reused_tokens,
        }
    }

    /// Ends every job, after a panic has left them in doubt.
    pub fn abandon(&mut self) {
        self.jobs.clear();
        self.owners.clear();
    }

    /// Takes in `arrivals`, and lets go of what was cancelled.
    pub fn receive(&mut self, arrivals: &mut VecDeque<Arrival>) {
        self.waiting.append(arrivals);
        for at in (0..self.waiting.len()).rev() {
            if self.waiting[at].sender.is_cancelled()
                && let Some(Arrival { tokens: Tokens::Lent(sequence), mut sender, .. }) =
                    self.waiting.remove(at)
            {
                sender.finish(Err(Error::Cancelled), Some(*sequence));
            }
        }
        for (job, _) in
            self.jobs.iter_mut().zip(&self.owners).filter(|(_, owner)| owner.0.is_cancelled())
        {
            job.end = Some(Err(Error::Cancelled));
        }
        self.retire();
    }

    pub fn advance(&mut self, engine: &mut Engine) {
        self.admit(engine);
        let (running, bytes) = self.fitting();
        self.shelf.trim(self.kv_bytes.saturating_sub(bytes));
        for job in &mut self.jobs[running..] {
            job.end = job.end.take().or(job.sequence.release().err().map(Err));
        }
        engine.advance(&mut self.jobs[..running]);

        // A reader that wakes takes a core from the workers, which on a small model costs several tokens.
        let pause = Duration::from_millis((3 * self.jobs.len() as u64).clamp(10, 50));
        let wake = self.last_wake.elapsed() >= pause;
        if wake {
            self.last_wake = Instant::now();
        }
        self.jobs
            .iter_mut()
            .zip(&mut self.owners)
            .for_each(|(job, owner)| owner.0.send(&mut job.output, wake));
        self.retire();
    }

    /// How many of the oldest jobs fit the KV memory, and what they take.
    fn fitting(&self) -> (usize, usize) {
        let (mut count, mut total) = (0, 0);
        for bytes in self.jobs.iter().map(Job::bytes) {
            if count > 0 && total + bytes > self.kv_bytes {
                break;
            }
            (count, total) = (count + 1, total + bytes);
        }
        (count, total)
    }

    fn retire(&mut self) {
        while let Some(at) = self.jobs.iter().position(|job| job.end.is_some()) {
            let (Job { sequence, end, .. }, (mut sender, keeper)) =
                (self.jobs.remove(at), self.owners.remove(at));
            let end = end.unwrap_or(Err(Error::Cancelled));
            match keeper {
                Keeper::Caller => sender.finish(end, Some(sequence)),
                // A failed pass may have left values in it that are not finite.
                _ if end.as_ref().is_err_and(|error| !matches!(error, Error::Cancelled)) => {
                    sender.finish(end, None)
                }
                Keeper::Shelf { may_recur } => {
                    self.shelf.put(sequence, may_recur);
                    sender.finish(end, None);
                }
            }
        }
    }

    fn admit(&mut self, engine: &mut Engine) {
        /// How many arrivals may be passed while they wait for a start that they share.
        const MOST_PASSED: usize = 8;
        let mut at = 0;
        while at < MOST_PASSED
            && self.waiting.get(at).is_some_and(|arrival| self.has_room(engine, arrival))
        {
            if self.should_wait(engine, &self.waiting[at]) {
                at += 1;
            } else if let Some(Arrival { tokens, task, mut sender }) = self.waiting.remove(at) {
                match self.start(engine, tokens, task) {
                    Ok((job, keeper)) => {
                        self.jobs.push(job);
                        self.owners.push((sender, keeper));
                    }
                    Err(error) => sender.finish(Err(error), None),
                }
            }
        }
    }

    fn has_room(&self, engine: &Engine, arrival: &Arrival) -> bool {
        // Someone waits for a generation's first token, but scores only need the passes to be full.
        let at_once = if matches!(arrival.task, Task::Generate(..)) { 4 } else { 1 };
        let prompts = self.jobs.iter().map(Job::rows_wanted).filter(|rows| *rows > 1);
        let passes_are_full =
            prompts.clone().count() >= at_once && prompts.sum::<usize>() >= MAX_ROWS;
        let needed = match &arrival.tokens {
            Tokens::Bare(tokens) => engine.kv_bytes(tokens.len()),
            Tokens::Lent(sequence) => sequence.cache_bytes(),
        };
        let (running, bytes) = self.fitting();
        let fits = running == self.jobs.len() && bytes + needed <= self.kv_bytes;
        self.jobs.is_empty() || (self.jobs.len() < MOST_JOBS && !passes_are_full && fits)
    }

    fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.jobs.iter().map(|job| &job.sequence).chain(self.shelf.iter())
    }

    /// Whether a running job is about to compute the start of `arrival`, or to leave a cache that
    /// holds it and that would take longer to copy than to wait for.
    fn should_wait(&self, engine: &Engine, arrival: &Arrival) -> bool {
        let Tokens::Bare(tokens) = &arrival.tokens else { return false };
        let start = &tokens[..arrival.task.positions(tokens.len()).start];
        let ready =
            self.sequences().map(|sequence| sequence.reusable_len(start)).max().unwrap_or(0);
        let is_brief = !matches!(arrival.task, Task::Generate(..));
        let copy_is_slow = ready >= MAX_ROWS && 4 * engine.kv_bytes(ready) > self.token_bytes;
        self.jobs.iter().any(|job| {
            let common = job.sequence.common_len(start);
            let will_compute = common >= ready.max(job.sequence.computed()) + LEAST_SHARED;
            will_compute || (common >= ready && copy_is_slow && is_brief && !job.generates())
        })
    }

    fn start(&mut self, engine: &mut Engine, tokens: Tokens, task: Task) -> Result<(Job, Keeper)> {
        let tokens = match tokens {
            Tokens::Lent(sequence) => {
                return Ok((Job::new(engine, *sequence, task)?, Keeper::Caller));
            }
            Tokens::Bare(tokens) => tokens,
        };
        let start = &tokens[..task.positions(tokens.len()).start];
        let mut sequence = self.shelf.take(start).map_or_else(|| engine.sequence(), Ok)?;
        sequence.assign(&tokens)?;
        sequence.keep_prompt(start.len());
        let others = self.sequences().map(|other| (other, other.reusable_len(start)));
        if let Some((source, len)) = others.max_by_key(|other| other.1)
            && len >= sequence.computed() + LEAST_SHARED
        {
            engine.make_room(sequence.growth(len));
            sequence.copy_start(source, len);
        }
        self.reused_tokens += sequence.computed() as u64;
        Ok((Job::new(engine, sequence, task)?, Keeper::Shelf { may_recur: !start.is_empty() }))
    }
}
