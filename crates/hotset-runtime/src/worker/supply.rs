//! A worker's dealings with the streamer. For a resident model, they do nothing.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use super::{Pass, Worker};
use crate::{
    profile::Phase,
    stream::{Shared, Stored},
};

pub(super) struct Supply<'a> {
    pub streamer: Option<&'a Shared>,
    /// The matrices of the current step or expert.
    pub unit: &'a [u8],
    /// Where they lie in it, if they are not packed.
    pub stored: &'a [Stored],
    must_leave: bool,
    /// The last wave of experts that this worker has asked for.
    waves: usize,
}

impl<'a> Supply<'a> {
    pub fn new(pass: &Pass<'a>) -> Self {
        let streamer = pass.model.streamer.as_ref().map(|streamer| &*streamer.shared);
        Self { streamer, unit: &[], stored: &[], must_leave: false, waves: pass.waves }
    }

    #[inline]
    pub fn leave_step(&mut self, step: usize) {
        if let Some(streamer) = self.streamer.filter(|_| std::mem::take(&mut self.must_leave)) {
            (self.unit, self.stored) = (&[], &[]);
            streamer.leave(step);
        }
    }

    /// Asks for the next wave of `step`'s experts, each with its uses, and for some guesses at a
    /// later step's.
    pub fn ask(
        &mut self,
        step: usize,
        experts: impl DoubleEndedIterator<Item = (usize, usize)> + Clone,
        (later_step, guesses): (usize, impl Iterator<Item = usize>),
    ) {
        let Some(streamer) = self.streamer else { return };
        (self.unit, self.waves) = (&[], self.waves + 1);
        let units = experts.map(|(expert, uses)| (streamer.catalog.expert(step, expert), uses));
        streamer.ask(self.waves, units, guesses.map(|at| streamer.catalog.expert(later_step, at)));
    }
}

impl Drop for Supply<'_> {
    fn drop(&mut self) {
        if let Some(streamer) = self.streamer.filter(|_| std::thread::panicking()) {
            streamer.abandon();
        }
    }
}

impl Worker<'_, '_> {
    #[inline]
    pub(super) fn await_step(&mut self, step: usize) {
        let Some(streamer) = self.supply.streamer else { return };
        if self.team.seat.index() == 0 {
            streamer.step.store(step, Ordering::Relaxed);
        }
        if streamer.catalog.bytes(step) > 0 {
            self.begin(Phase::Disk);
            // SAFETY: parts of it do not outlive the step, after which `leave_step` drops it.
            (self.supply.unit, self.supply.must_leave, self.supply.stored) =
                unsafe { streamer.step(step) };
        }
    }

    /// Makes one of `step`'s `experts` current, the first that is in memory, and returns its tag.
    /// They are of the last wave that was asked for.
    pub(super) fn await_expert<T>(
        &mut self,
        step: usize,
        experts: impl Iterator<Item = (T, usize)> + Clone,
    ) -> Option<T> {
        let (first, _) = experts.clone().next()?;
        let Some(streamer) = self.supply.streamer else { return Some(first) };
        let phase = self.team.stopwatch.switch(Some(Phase::Disk));
        let units = experts.map(|(tag, expert)| (tag, streamer.catalog.expert(step, expert)));
        // SAFETY: parts of it do not outlive the wave, and `ask` drops it before the next.
        let (tag, unit) = unsafe { streamer.any(units) };
        self.supply.unit = unit;
        self.team.stopwatch.switch(phase);
        Some(tag)
    }
}
