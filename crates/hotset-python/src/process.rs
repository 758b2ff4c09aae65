//! Living with Python's signals, and with `fork`.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use hotset::Model;
use pyo3::{exceptions::PyRuntimeError, prelude::*};

/// Looking takes the GIL, which a busy Python thread gives up only every few milliseconds.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What a signal handler raised during a call, and when signals were last looked for.
#[derive(Clone)]
pub struct Interruption(Arc<Mutex<(Option<PyErr>, Instant)>>);

impl Default for Interruption {
    fn default() -> Self {
        Self(Arc::new(Mutex::new((None, Instant::now()))))
    }
}

impl Interruption {
    fn state(&self) -> MutexGuard<'_, (Option<PyErr>, Instant)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `model`, with its calls cancelled once a handler has raised.
    pub fn watch(&self, model: &Model) -> Model {
        let this = self.clone();
        model.cancel_when(move || {
            // The lock is not held meanwhile, since a thread that has the GIL may want it.
            if matches!(&*this.state(), (None, looked) if looked.elapsed() > LOOK_EVERY) {
                let raised = Python::attach(|py| py.check_signals()).err();
                *this.state() = (raised, Instant::now());
            }
            this.state().0.is_some()
        })
    }

    pub fn raise(&self) -> PyResult<()> {
        self.state().0.take().map_or(Ok(()), Err)
    }
}

/// Runs work that cannot be cancelled, such as a download, on a thread that Ctrl-C leaves behind.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    py.detach(move || {
        loop {
            match receiver.recv_timeout(LOOK_EVERY) {
                Err(mpsc::RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                result => return result.map_err(|_| PyRuntimeError::new_err("loading panicked")),
            }
        }
    })
}

/// A value with threads or locks, which a forked child may neither use nor drop.
pub struct OfProcess<T>(Option<T>, u32);

impl<T> OfProcess<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value), std::process::id())
    }

    pub fn get(&self) -> PyResult<&T> {
        let own = self.0.as_ref().filter(|_| self.1 == std::process::id());
        own.ok_or_else(|| {
            PyRuntimeError::new_err("this was started before a fork; start it again in the child")
        })
    }
}

impl<T> Drop for OfProcess<T> {
    fn drop(&mut self) {
        if self.1 != std::process::id() {
            std::mem::forget(self.0.take());
        }
    }
}
