//! Showing that a model on disk is being read, until its first result comes.

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use hotset::Model;
use indicatif::ProgressBar;

use crate::output::{note, size};

/// Runs `work`, and says how far it has come if it takes over a second.
pub fn with_progress<T>(model: &Model, work: impl FnOnce() -> T) -> T {
    let Some(before) = model.reads() else { return work() };
    let (running, ended) = mpsc::channel::<()>();
    let report = move || {
        let (start, steps, line) =
            (Instant::now(), model.info().plan.steps.len(), ProgressBar::new_spinner());
        let mut pause = Duration::from_secs(1);
        while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let now = model.reads().unwrap_or(before);
            let (read, seconds) = (size(now.bytes - before.bytes), start.elapsed().as_secs());
            let message = format!(
                "at step {} of {steps}, with {read} read from disk in {seconds} s",
                now.step + 1
            );
            if io::stderr().is_terminal() {
                line.set_message(message);
                pause = Duration::from_millis(200);
            } else {
                note!("{message}");
                pause = (2 * pause).min(Duration::from_secs(30));
            }
        }
        line.finish_and_clear();
    };
    thread::scope(|scope| {
        scope.spawn(report);
        let _running = running;
        work()
    })
}
