//! How workers meet during a job, and hand each other their results.
#![allow(unsafe_code)]

use std::{ops::Range, sync::atomic::Ordering};

use super::{
    signal::{Lobby, Padded},
    sync::AtomicU64,
};
use crate::cell::SharedRegion;

/// How far one worker has come: the job's number in the upper bits, then a count of meetings.
/// Only that worker writes here, so meeting takes no read-modify-write.
#[derive(Debug, Default)]
pub(super) struct Progress {
    exchanges: Padded<AtomicU64>,
    barriers: Padded<AtomicU64>,
}

const COUNT_BITS: u32 = 24;

impl Progress {
    fn finished(job: u64) -> u64 {
        ((job + 1) << COUNT_BITS) - 1
    }

    /// Lets everyone pass every later meeting of this job, so that a panic cannot hang them.
    pub fn finish(&self, job: u64, lobby: &Lobby) {
        self.exchanges.0.store(Self::finished(job), Ordering::Release);
        self.barriers.0.store(Self::finished(job), Ordering::Release);
        lobby.wake();
    }

    pub fn await_finish(&self, job: u64, lobby: &Lobby) {
        lobby.wait(&self.barriers.0, Self::finished(job), || false);
    }
}

/// One worker's place in one job.
///
/// Workers are divided into equal teams. Each has two outboxes and writes them in turn: it can
/// return to one only after an exchange that its readers have reached too, and a reader's borrow
/// cannot outlive its own next exchange.
pub(crate) struct Seat<'a> {
    index: usize,
    team: Range<usize>,
    exchanges: u64,
    barriers: u64,
    progress: &'a [Progress],
    lobby: &'a Lobby,
    outboxes: &'a [SharedRegion],
}

impl<'a> Seat<'a> {
    /// # Safety
    /// The seats of one job must have different indices and the same `team_size`, and no seat of
    /// an earlier job may still exist.
    pub(super) unsafe fn new(
        (job, index, team_size): (u64, usize, usize),
        progress: &'a [Progress],
        lobby: &'a Lobby,
        outboxes: &'a [SharedRegion],
    ) -> Self {
        let (first, start) = (index - index % team_size, job << COUNT_BITS);
        let team = first..first + team_size;
        Self { index, team, exchanges: start, barriers: start, progress, lobby, outboxes }
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// The workers of this one's team, itself included.
    pub fn team(&self) -> Range<usize> {
        self.team.clone()
    }

    pub fn teammates(&self) -> impl Iterator<Item = usize> + use<> {
        (self.index + 1..self.team.end).chain(self.team.start..self.index)
    }

    fn half(&self, worker: usize, exchange: u64) -> Range<usize> {
        let len = self.outboxes[worker].len() / 2;
        let start = (exchange % 2) as usize * len;
        start..start + len
    }

    /// What teammates will read after the next exchange.
    #[inline]
    pub fn outbox(&mut self) -> &mut [u32] {
        // SAFETY: its last readers have since reached an exchange, and the next must wait for ours.
        let bytes =
            unsafe { self.outboxes[self.index].write(self.half(self.index, self.exchanges)) };
        bytemuck::cast_slice_mut(bytes)
    }

    /// What a teammate wrote before the last exchange.
    #[inline]
    pub fn inbox(&self, teammate: usize) -> &[u32] {
        assert!(self.team.contains(&teammate));
        // SAFETY: the teammate writes this half again only after our next exchange.
        let bytes =
            unsafe { self.outboxes[teammate].read(self.half(teammate, self.exchanges + 1)) };
        bytemuck::cast_slice(bytes)
    }

    /// Waits for the team, and makes each outbox an inbox.
    #[inline]
    pub fn exchange(&mut self, idle: impl FnMut() -> bool) {
        self.exchanges += 1;
        self.meet(self.teammates(), |progress| &progress.exchanges.0, self.exchanges, idle);
    }

    /// Waits for every worker of every team.
    #[inline]
    pub fn barrier(&mut self, idle: impl FnMut() -> bool) {
        self.barriers += 1;
        let others = (self.index + 1..self.progress.len()).chain(0..self.index);
        self.meet(others, |progress| &progress.barriers.0, self.barriers, idle);
    }

    #[inline]
    fn meet(
        &self,
        others: impl Iterator<Item = usize>,
        counter: impl Fn(&Progress) -> &AtomicU64,
        count: u64,
        mut idle: impl FnMut() -> bool,
    ) {
        counter(&self.progress[self.index]).store(count, Ordering::Release);
        for other in others {
            self.lobby.wait(counter(&self.progress[other]), count, &mut idle);
        }
        // After the wait, since by then the store has left and the fence is cheap.
        self.lobby.wake();
    }
}
