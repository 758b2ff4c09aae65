//! The pool's own source, on loom's model of weak memory: every interleaving within a bound on
//! preemptions, with every stale value that a load may see. A lost wake-up shows as a deadlock.
#![allow(unsafe_code, dead_code)]

#[path = "../src/pool/crew.rs"]
mod crew;
#[path = "../src/pool/seat.rs"]
mod seat;
#[path = "../src/pool/signal.rs"]
mod signal;

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
};

use cell::SharedRegion;
use crew::Crew;
use loom::cell::Cell;
use seat::Seat;

mod sync {
    use std::time::Duration;

    pub use loom::{
        cell::UnsafeCell,
        sync::{
            Condvar, Mutex,
            atomic::{AtomicU64, AtomicUsize, fence},
        },
    };

    use crate::signal::{SPIN, YIELD};

    pub const SPINS_PER_CLOCK_READING: usize = 1;

    // Loom's own would let the other threads catch up, so that a waiter seldom went to sleep.
    pub fn spin_loop() {}
    pub fn yield_now() {}

    /// A clock on which a waiter yields once, and then sleeps.
    pub struct Instant(Duration);

    impl Instant {
        pub fn now() -> Self {
            Self(SPIN)
        }

        pub fn elapsed(&mut self) -> Duration {
            std::mem::replace(&mut self.0, YIELD)
        }
    }
}

mod cell {
    use std::ops::Range;

    use bytemuck::{bytes_of, bytes_of_mut};

    /// An outbox with a word in each half. Loom sees each borrow begin.
    #[derive(Default)]
    pub struct SharedRegion([loom::cell::UnsafeCell<u32>; 2]);

    // SAFETY: loom runs one thread at a time, and fails on a race.
    unsafe impl Sync for SharedRegion {}

    impl SharedRegion {
        pub fn len(&self) -> usize {
            8
        }

        pub unsafe fn read(&self, half: Range<usize>) -> &[u8] {
            // SAFETY: as for `Sync`.
            self.0[half.start / 4].with(|word| bytes_of(unsafe { &*word }))
        }

        #[allow(clippy::mut_from_ref)]
        pub unsafe fn write(&self, half: Range<usize>) -> &mut [u8] {
            // SAFETY: as for `Sync`.
            self.0[half.start / 4].with_mut(|word| bytes_of_mut(unsafe { &mut *word }))
        }
    }
}

/// A crew, with threads of the model.
struct Pool {
    crew: Arc<Crew>,
    outboxes: Vec<SharedRegion>,
    jobs: u64,
}

impl Pool {
    fn run<S: Send>(
        &mut self,
        states: &mut [S],
        team_size: usize,
        job: impl Fn(&mut Seat<'_>, &mut S) + Sync,
    ) {
        self.jobs += 1;
        // SAFETY: `self` is borrowed exclusively, and counts the jobs.
        unsafe { self.crew.run((self.jobs, team_size), &self.outboxes, states, job) }
    }
}

/// Checks `scenario` from the start of a pool to its end.
fn check(workers: usize, spins: bool, preemptions: usize, scenario: fn(&mut Pool)) {
    let mut model = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` asks for a deeper search.
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        let crew = Arc::new(Crew::new(workers, spins));
        let outboxes = (0..workers).map(|_| SharedRegion::default()).collect();
        let start = |index| {
            let crew = crew.clone();
            // SAFETY: each index gets one thread.
            loom::thread::spawn(move || unsafe { crew.serve(index) })
        };
        let threads: Vec<_> = (1..workers).map(start).collect();
        let mut pool = Pool { crew, outboxes, jobs: 0 };
        scenario(&mut pool);
        // SAFETY: every job has returned.
        unsafe { pool.crew.dismiss(pool.jobs) };
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn exchange(seat: &mut Seat<'_>, round: u32) {
    seat.outbox()[0] = 10 * round + seat.index() as u32;
    seat.exchange(|| false);
    for other in seat.teammates() {
        assert_eq!(seat.inbox(other)[0], 10 * round + other as u32);
    }
}

#[test]
fn states_pass_to_the_workers_and_back_for_each_job() {
    for spins in [false, true] {
        check(2, spins, 2, |pool| {
            let mut counts = [Cell::new(0), Cell::new(0)];
            for done in 1..=2 {
                pool.run(&mut counts, 2, |_, count| count.set(count.get() + 1));
                assert!(counts.iter().all(|count| count.replace(done) == done));
            }
        });
    }
}

#[test]
fn an_outbox_is_read_after_it_is_written_and_before_it_is_written_again() {
    check(2, false, 2, |pool| {
        pool.run(&mut [(); 2], 2, |seat, ()| {
            exchange(seat, 1);
            exchange(seat, 2);
            seat.outbox()[0] = 0;
        });
    });
}

#[test]
fn a_waiter_that_yields_first_misses_no_exchange() {
    check(2, true, 2, |pool| pool.run(&mut [(); 2], 2, |seat, ()| exchange(seat, 1)));
}

#[test]
fn a_barrier_orders_the_workers_of_different_teams() {
    check(3, false, 1, |pool| {
        let words: [SharedRegion; 3] = Default::default();
        pool.run(&mut [(); 3], 1, |seat, ()| {
            // SAFETY: this is what loom checks.
            unsafe { words[seat.index()].write(0..4)[0] = 1 };
            seat.barrier(|| false);
            // SAFETY: and this.
            assert!(words.iter().all(|word| unsafe { word.read(0..4)[0] } == 1));
        });
    });
}

#[test]
fn a_panic_leaves_no_one_waiting() {
    check(2, false, 2, |pool| {
        let failing = |seat: &mut Seat<'_>, passed: &mut bool| {
            if seat.index() == 1 {
                seat.outbox()[0] = 7;
                resume_unwind(Box::new("on purpose"));
            }
            seat.exchange(|| false);
            assert_eq!(seat.inbox(1)[0], 7);
            seat.barrier(|| false);
            *passed = true;
        };
        // Only the first panic is passed on, so a failed check would otherwise go unseen.
        let mut passed = [false; 2];
        let caught = catch_unwind(AssertUnwindSafe(|| pool.run(&mut passed, 2, failing)));
        assert_eq!(caught.unwrap_err().downcast_ref(), Some(&"on purpose"));
        assert_eq!(passed, [true, false]);
    });
}
