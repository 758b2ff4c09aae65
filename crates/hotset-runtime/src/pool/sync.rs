//! All that waiting and handing over are made of. `tests/loom.rs` puts a model in its place.

pub(super) use std::{
    hint::spin_loop,
    sync::{
        Condvar, Mutex,
        atomic::{AtomicU64, AtomicUsize, fence},
    },
    thread::yield_now,
    time::Instant,
};

pub(super) const SPINS_PER_CLOCK_READING: usize = 64;

/// A cell whose reads and writes a model can tell apart.
#[derive(Default)]
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}
