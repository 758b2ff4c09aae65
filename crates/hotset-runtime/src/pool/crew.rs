//! How a job reaches every worker, and how its caller learns that it has ended.
#![allow(unsafe_code)]

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::Ordering,
};

use parking_lot::Mutex;

use super::{
    seat::{Progress, Seat},
    signal::{Lobby, Padded},
    sync::{AtomicU64, UnsafeCell},
};
use crate::cell::SharedRegion;

type Task<'a> = &'a (dyn Fn(u64, usize) + Sync);

/// What the workers of a pool share.
pub(super) struct Crew {
    /// The number of the latest job, and its task; `None` tells the threads to end.
    job: Padded<(AtomicU64, UnsafeCell<Option<Task<'static>>>)>,
    progress: Vec<Progress>,
    lobby: Lobby,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the task is written only between jobs, and read only after the number that announces it.
unsafe impl Sync for Crew {}

impl Crew {
    /// Each worker but the first needs one thread that calls [`Self::serve`].
    pub fn new(workers: usize, spins: bool) -> Self {
        let progress = (0..workers).map(|_| Progress::default()).collect();
        Self { job: Padded::default(), progress, lobby: Lobby::new(spins), panic: Mutex::new(None) }
    }

    pub fn workers(&self) -> usize {
        self.progress.len()
    }

    /// Runs `job` on every worker, with the caller as the first.
    ///
    /// # Safety
    /// `number` must count up from 1, and no other job may be running. There must be a state for
    /// each worker, and a whole number of teams.
    pub unsafe fn run<S: Send>(
        &self,
        (number, team_size): (u64, usize),
        outboxes: &[SharedRegion],
        states: &mut [S],
        job: impl Fn(&mut Seat<'_>, &mut S) + Sync,
    ) {
        struct States<S>(*mut S);
        // SAFETY: each state goes to one thread.
        unsafe impl<S: Send> Sync for States<S> {}

        let states = States(states.as_mut_ptr());
        let task = move |number: u64, index: usize| {
            let (states, place) = (&states, (number, index, team_size));
            // SAFETY: each worker calls this once with its own index, after the last job has ended.
            let (mut seat, state) = unsafe {
                (Seat::new(place, &self.progress, &self.lobby, outboxes), &mut *states.0.add(index))
            };
            job(&mut seat, state);
        };
        // SAFETY: no worker reads the slot between jobs. The task outlives its use, since `perform`
        // does not unwind and this function returns only when every worker has finished.
        unsafe {
            self.announce(number, Some(std::mem::transmute::<Task<'_>, Task<'static>>(&task)))
        };
        self.perform(&task, number, 0);
        self.progress[1..].iter().for_each(|worker| worker.await_finish(number, &self.lobby));
        let panic = self.panic.lock().take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// Has every call of [`Self::serve`] return.
    ///
    /// # Safety
    /// No job may be running, and `last` must be the number of the latest.
    pub unsafe fn dismiss(&self, last: u64) {
        // SAFETY: the caller's promise.
        unsafe { self.announce(last + 1, None) }
    }

    /// Performs the part of worker `index` in every job.
    ///
    /// # Safety
    /// It may be called once for each index but the first.
    pub unsafe fn serve(&self, index: usize) {
        for number in 1.. {
            self.lobby.wait(&self.job.0.0, number, || false);
            // SAFETY: the slot was written before the number, and is not written again until this
            // worker has finished.
            let Some(task) = self.job.0.1.with(|slot| unsafe { *slot }) else { return };
            self.perform(task, number, index);
        }
    }

    /// # Safety
    /// Every worker must have finished the last job, and `task` must outlive this one.
    unsafe fn announce(&self, number: u64, task: Option<Task<'static>>) {
        // SAFETY: the caller's promise.
        self.job.0.1.with_mut(|slot| unsafe { *slot = task });
        self.job.0.0.store(number, Ordering::Release);
        self.lobby.wake();
    }

    fn perform(&self, task: *const (dyn Fn(u64, usize) + Sync + '_), number: u64, index: usize) {
        // SAFETY: the task lives until every worker has finished. It is a pointer since it may be
        // gone before this function returns.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*task)(number, index) })) {
            self.panic.lock().get_or_insert(panic);
        }
        self.progress[index].finish(number, &self.lobby);
    }
}
