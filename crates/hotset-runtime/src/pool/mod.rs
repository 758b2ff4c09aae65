//! Pinned threads that run one job at a time, together with the thread that brings it.
//!
//! The caller is worker 0: on a machine with no spare core, a thread that only waited would take
//! time from one that works.
#![allow(unsafe_code)]

mod crew;
mod seat;
mod signal;
mod sync;

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crew::Crew;
use hotset_topology::os::{self, Region};
use parking_lot::FairMutex;
pub(crate) use seat::Seat;

use crate::cell::SharedRegion;

pub(crate) struct Pool {
    crew: Arc<Crew>,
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
        Self::start(cpus, spins)
    }

    fn start(cpus: &[Option<usize>], spins: bool) -> io::Result<Self> {
        let (crew, callers_cpu) = (Arc::new(Crew::new(cpus.len(), spins)), cpus[0]);
        let (threads, outboxes) = (Vec::new(), Vec::new());
        let mut pool = Self { crew, threads, outboxes, jobs: 0, callers_cpu, last_move: None };
        for (index, &cpu) in cpus.iter().enumerate().skip(1) {
            let crew = pool.crew.clone();
            let serve = move || {
                cpu.map(os::pin_to);
                // SAFETY: each index gets one thread.
                unsafe { crew.serve(index) }
            };
            pool.threads.push(thread::Builder::new().name(format!("hotset-{index}")).spawn(serve)?);
        }
        Ok(pool)
    }

    /// Makes room for `words` in each outbox.
    pub fn reserve_outboxes(&mut self, words: usize) -> io::Result<()> {
        let bytes = 2 * (4 * words).next_multiple_of(4096);
        if self.outboxes.first().is_none_or(|outbox| outbox.len() < bytes) {
            let outbox = |_| Region::sparse(bytes).map(SharedRegion::new);
            self.outboxes = (0..self.crew.workers()).map(outbox).collect::<io::Result<_>>()?;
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
        assert!(states.len() == self.crew.workers() && states.len().is_multiple_of(team_size));
        self.move_caller();
        self.jobs += 1;
        // SAFETY: `self` is borrowed exclusively, and counts the jobs. The sizes were checked.
        unsafe { self.crew.run((self.jobs, team_size), &self.outboxes, states, job) }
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

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: `run` has returned, so every worker has finished.
        unsafe { self.crew.dismiss(self.jobs) };
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

#[cfg(test)]
mod tests {
    use std::{
        panic::{AssertUnwindSafe, catch_unwind},
        sync::atomic::{AtomicU32, Ordering},
    };

    use super::*;

    #[test]
    fn meetings_hold_with_many_workers_of_which_some_are_late() {
        for (workers, spins) in [2, 6, 16, 64].into_iter().flat_map(|n| [(n, false), (n, true)]) {
            let mut pool = Pool::start(&vec![None; workers], spins).unwrap();
            pool.reserve_outboxes(1).unwrap();
            for team_size in [workers, workers / 2, 2] {
                let (mut sums, arrivals) = (vec![0; workers], AtomicU32::new(0));
                pool.run(&mut sums, team_size, |seat, sum| {
                    for round in 0..60 {
                        // Late enough that those who wait go from yielding to sleep.
                        if round % 10 == 3 && seat.index() == round as usize * 7 % workers {
                            thread::sleep(Duration::from_millis(2));
                        }
                        seat.outbox()[0] = round * 100 + seat.index() as u32;
                        seat.exchange(|| false);
                        for other in seat.team() {
                            assert_eq!(seat.inbox(other)[0], round * 100 + other as u32);
                            *sum += 1;
                        }
                        if round % 7 == 0 {
                            arrivals.fetch_add(1, Ordering::Relaxed);
                            seat.barrier(|| false);
                            assert!(arrivals.load(Ordering::Relaxed) / workers as u32 > round / 7);
                        }
                    }
                });
                assert_eq!(sums, vec![60 * team_size; workers]);
            }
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
