//! Pinned threads that run one job at a time, together with the thread that brings it.
//!
//! The caller is worker 0: on a machine with no spare core, a thread that only waited would take
//! time from one that works.
#![allow(unsafe_code)]

mod seat;
mod signal;

use std::{
    any::Any,
    cell::UnsafeCell,
    io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hotset_topology::os::{self, Region};
use parking_lot::FairMutex;
use seat::Progress;
pub(crate) use seat::Seat;
use signal::{Lobby, Padded};

use crate::cell::SharedRegion;

type Task<'a> = &'a (dyn Fn(u64, usize) + Sync);

struct Shared {
    /// The number of the latest job, and its task; `None` tells the threads to end.
    job: Padded<(AtomicU64, UnsafeCell<Option<Task<'static>>>)>,
    progress: Vec<Progress>,
    lobby: Lobby,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the task is written only between jobs, and read only after the number that announces it.
unsafe impl Sync for Shared {}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    outboxes: Vec<SharedRegion>,
    jobs: u64,
    callers_cpu: Option<usize>,
    last_move: Option<Instant>,
}

/// Locks a mutex whose data stays valid through a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fair, so that one busy model cannot starve another.
pub(crate) type SharedPool = Arc<FairMutex<Pool>>;

impl Pool {
    /// The pool for these CPUs. Models on the same CPUs share one, so that they take turns where
    /// two pools would spin against each other.
    pub fn shared(cpus: &[Option<usize>]) -> io::Result<SharedPool> {
        type Entry = ((u32, Vec<Option<usize>>), Weak<FairMutex<Pool>>);
        static POOLS: FairMutex<Vec<Entry>> = FairMutex::new(Vec::new());
        let new = || Self::new(cpus).map(|pool| Arc::new(FairMutex::new(pool)));
        // A forked child has none of its parent's threads, one of which may have held this lock.
        let Some(mut pools) = POOLS.try_lock_for(Duration::from_secs(1)) else { return new() };
        let key = (std::process::id(), cpus.to_vec());
        pools.retain(|(_, pool)| pool.strong_count() > 0);
        if let Some(pool) =
            pools.iter().filter(|entry| entry.0 == key).find_map(|entry| entry.1.upgrade())
        {
            return Ok(pool);
        }
        new().inspect(|pool| pools.push((key, Arc::downgrade(pool))))
    }

    fn new(cpus: &[Option<usize>]) -> io::Result<Self> {
        // Where workers outnumber the CPUs, a spinner would hold up the one that it waits for.
        let spins = cpus[0].is_some()
            || thread::available_parallelism().is_ok_and(|room| cpus.len() <= room.get());
        let shared = Arc::new(Shared {
            job: Padded::default(),
            progress: cpus.iter().map(|_| Progress::default()).collect(),
            lobby: Lobby::new(spins),
            panic: Mutex::new(None),
        });
        let callers_cpu = cpus[0];
        let (threads, outboxes) = (Vec::new(), Vec::new());
        let mut pool = Self { shared, threads, outboxes, jobs: 0, callers_cpu, last_move: None };
        for (index, &cpu) in cpus.iter().enumerate().skip(1) {
            let (shared, thread) = (pool.shared.clone(), thread::Builder::new());
            pool.threads.push(
                thread.name(format!("hotset-{index}")).spawn(move || shared.serve(index, cpu))?,
            );
        }
        Ok(pool)
    }

    /// Makes room for `words` in each outbox.
    pub fn reserve_outboxes(&mut self, words: usize) -> io::Result<()> {
        let bytes = 2 * (4 * words).next_multiple_of(4096);
        if self.outboxes.first().is_none_or(|outbox| outbox.len() < bytes) {
            let outbox = |_| Region::sparse(bytes).map(SharedRegion::new);
            self.outboxes = self.shared.progress.iter().map(outbox).collect::<io::Result<_>>()?;
        }
        Ok(())
    }

    /// Runs `job` on every worker with that worker's state, in teams of `team_size`.
    pub fn run<S: Send>(
        &mut self,
        states: &mut [S],
        team_size: usize,
        job: impl Fn(&mut Seat<'_>, &mut S) + Sync,
    ) {
        struct States<S>(*mut S);
        // SAFETY: each state goes to one thread.
        unsafe impl<S: Send> Sync for States<S> {}

        assert!(
            states.len() == self.shared.progress.len() && states.len().is_multiple_of(team_size)
        );
        self.move_caller();
        self.jobs += 1;
        let (shared, outboxes, states) =
            (&*self.shared, &self.outboxes[..], States(states.as_mut_ptr()));
        let task = move |number: u64, index: usize| {
            let (states, place) = (&states, (number, index, team_size));
            // SAFETY: each worker calls this once with its own index, after the last job has ended.
            let (mut seat, state) = unsafe {
                (
                    Seat::new(place, &shared.progress, &shared.lobby, outboxes),
                    &mut *states.0.add(index),
                )
            };
            job(&mut seat, state);
        };
        // SAFETY: no worker reads the slot between jobs. The task outlives its use, since `perform`
        // does not unwind and this function returns only when every worker has finished.
        unsafe {
            shared.announce(self.jobs, Some(std::mem::transmute::<Task<'_>, Task<'static>>(&task)))
        };
        shared.perform(&task, self.jobs, 0);
        shared.progress[1..]
            .iter()
            .for_each(|worker| worker.await_finish(self.jobs, &shared.lobby));
        let panic = lock(&shared.panic).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// The caller's thread is not ours to pin, but its shard should stay in one core's cache.
    fn move_caller(&mut self) {
        const PATIENCE: Duration = Duration::from_millis(50);
        if let Some(cpu) = self.callers_cpu
            && os::current_cpu().is_some_and(|current| current != cpu)
            && self.last_move.is_none_or(|last| last.elapsed() > PATIENCE)
        {
            os::move_to(cpu);
            self.last_move = Some(Instant::now());
        }
    }
}

impl Shared {
    /// # Safety
    /// Every worker must have finished the last job, and `task` must outlive this one.
    unsafe fn announce(&self, number: u64, task: Option<Task<'static>>) {
        // SAFETY: the caller's promise.
        unsafe { *self.job.0.1.get() = task };
        self.job.0.0.store(number, Ordering::Release);
        self.lobby.wake();
    }

    fn serve(&self, index: usize, cpu: Option<usize>) {
        cpu.map(os::pin_to);
        for number in 1.. {
            self.lobby.wait(&self.job.0.0, number, || false);
            // SAFETY: the slot was written before the number, and is not written again until this
            // worker has finished.
            let Some(task) = (unsafe { *self.job.0.1.get() }) else { return };
            self.perform(task, number, index);
        }
    }

    fn perform(&self, task: *const (dyn Fn(u64, usize) + Sync + '_), number: u64, index: usize) {
        // SAFETY: the task lives until every worker has finished. It is a pointer since it may be
        // gone before this function returns.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*task)(number, index) })) {
            lock(&self.panic).get_or_insert(panic);
        }
        self.progress[index].finish(number, &self.lobby);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: `run` has returned, so every worker has finished.
        unsafe { self.shared.announce(self.jobs + 1, None) };
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn teammates_read_what_was_written_before_each_exchange() {
        for (workers, team_size) in [(2, 2), (6, 3), (16, 16), (64, 4)] {
            let mut pool = Pool::new(&vec![None; workers]).unwrap();
            pool.reserve_outboxes(1).unwrap();
            let mut sums = vec![0; workers];
            pool.run(&mut sums, team_size, |seat, sum| {
                for round in 0..40 {
                    seat.outbox()[0] = round * 100 + seat.index() as u32;
                    seat.exchange(|| false);
                    for other in seat.team() {
                        assert_eq!(seat.inbox(other)[0], round * 100 + other as u32);
                        *sum += 1;
                    }
                    if round % 7 == 0 {
                        seat.barrier(|| false);
                    }
                }
            });
            assert_eq!(sums, vec![40 * team_size; workers]);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut pool = Pool::new(&[None; 3]).unwrap();
        let failing = |seat: &mut Seat<'_>, _: &mut ()| {
            assert_ne!(seat.index(), 2);
            seat.barrier(|| false);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(&mut [(); 3], 3, failing))).is_err());
        let mut indices = [9; 3];
        pool.run(&mut indices, 3, |seat, index| *index = seat.index());
        assert_eq!(indices, [0, 1, 2]);
    }
}
