//! Where the workers' time goes.

use std::time::{Duration, Instant};

/// A kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Phase {
    Embed,
    Qkv,
    Attention,
    Convolution,
    Up,
    Project,
    Experts,
    Head,
    /// The exact rows that a screen could not rule out.
    Exact,
    /// Waiting for other workers, and taking their results.
    Wait,
    /// Waiting for weights to be read.
    Disk,
}

impl Phase {
    /// Every phase, in order.
    pub const ALL: [Self; 11] = [
        Self::Embed,
        Self::Qkv,
        Self::Attention,
        Self::Convolution,
        Self::Up,
        Self::Project,
        Self::Experts,
        Self::Head,
        Self::Exact,
        Self::Wait,
        Self::Disk,
    ];
}

/// One worker's stopwatch. Unless it is on, it never reads the clock.
#[derive(Debug, Default)]
pub(crate) struct Stopwatch {
    pub on: bool,
    running: Option<(Phase, Instant)>,
    pub totals: [Duration; Phase::ALL.len()],
}

impl Stopwatch {
    /// Charges the time from now on to `phase`, or to nothing, and returns the phase that ends.
    #[inline]
    pub fn switch(&mut self, phase: Option<Phase>) -> Option<Phase> {
        if !self.on {
            return None;
        }
        let now = Instant::now();
        let (ended, start) = std::mem::replace(&mut self.running, phase.map(|phase| (phase, now)))?;
        self.totals[ended as usize] += now - start;
        Some(ended)
    }
}
