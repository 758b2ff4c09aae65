//! Waiting for another thread's counter: spin, then yield, then sleep.

use std::{
    sync::{PoisonError, atomic::Ordering},
    time::Duration,
};

use super::sync::{
    AtomicU64, AtomicUsize, Condvar, Instant, Mutex, SPINS_PER_CLOCK_READING, fence, spin_loop,
    yield_now,
};

/// Longer than the usual wait for a worker that is running.
pub(super) const SPIN: Duration = Duration::from_micros(30);
/// Waking a sleeper can take as long as several tokens, so for this long a waiter only gives way
/// to whatever else wants its CPU. It outlasts the time slice of a teammate's neighbour: a teammate
/// that had to wake it would yield meanwhile, and so lose its own slice too.
pub(super) const YIELD: Duration = Duration::from_millis(8);

/// Keeps a value out of its neighbours' cache lines, and out of the pairs that prefetchers fetch.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(super) struct Padded<T>(pub T);

/// Where waiters sleep. Whoever raises a counter must call [`Self::wake`] before it next blocks.
#[derive(Debug)]
pub(super) struct Lobby {
    spins: bool,
    sleepers: Padded<AtomicUsize>,
    door: Padded<(Mutex<()>, Condvar)>,
}

impl Lobby {
    /// Without `spins`, waiters sleep at once.
    pub fn new(spins: bool) -> Self {
        Self { spins, sleepers: Padded::default(), door: Padded::default() }
    }

    /// Returns once `counter` reaches `target`. `idle` is called while spinning, and says whether
    /// it found something to do.
    #[inline]
    pub fn wait(&self, counter: &AtomicU64, target: u64, mut idle: impl FnMut() -> bool) {
        let mut first_reading = None;
        loop {
            for _ in 0..SPINS_PER_CLOCK_READING {
                if counter.load(Ordering::Acquire) >= target {
                    return;
                }
                if !idle() {
                    spin_loop();
                }
            }
            let waited = first_reading.get_or_insert_with(Instant::now).elapsed();
            if !self.spins || waited >= YIELD {
                return self.sleep(counter, target);
            }
            if waited >= SPIN {
                // The one that this waits for may be asleep, waiting for this.
                self.wake();
                yield_now();
            }
        }
    }

    #[cold]
    fn sleep(&self, counter: &AtomicU64, target: u64) {
        self.wake();
        let (lock, bell) = &self.door.0;
        let mut guard = lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.0.fetch_add(1, Ordering::Relaxed);
        // With the fence in `wake`: either this thread sees the counter, or the waker sees it.
        fence(Ordering::SeqCst);
        while counter.load(Ordering::Acquire) < target {
            guard = bell.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        self.sleepers.0.fetch_sub(1, Ordering::Relaxed);
    }

    /// Has any sleepers look at their counters again.
    #[inline]
    pub fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.sleepers.0.load(Ordering::Relaxed) > 0 {
            let (lock, bell) = &self.door.0;
            drop(lock.lock());
            bell.notify_all();
        }
    }
}
