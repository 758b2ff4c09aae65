//! The best few of many logits.

use hotset_kernels::Kernels;

use crate::{Error, MAX_BEST, Result};

/// A token and its logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// Higher logits first, and of equal ones the lower token, so that the order of offers is moot.
    pub fn precedes(&self, other: &Self) -> bool {
        self.logit > other.logit || (self.logit == other.logit && self.token < other.token)
    }
}

#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Ranking {
    wanted: usize,
    /// Whether a NaN or a positive infinity was offered.
    pub spoiled: bool,
    best: Vec<Candidate>,
}

impl Ranking {
    /// Extra places that a screen may ask for.
    pub const SLACK: usize = 16;

    pub fn new() -> Self {
        Self { wanted: 0, spoiled: false, best: Vec::with_capacity(MAX_BEST + Self::SLACK) }
    }

    pub fn reset(&mut self, wanted: usize) {
        self.best.clear();
        (self.wanted, self.spoiled) = (wanted, false);
    }

    /// Refuses logits of which none is finite, or one is spoiled.
    pub fn check(&self) -> Result<()> {
        let has_finite = self.best.first().is_some_and(|best| best.logit.is_finite());
        if has_finite && !self.spoiled { Ok(()) } else { Err(Error::NotFinite) }
    }

    /// Best first.
    pub fn best(&self) -> &[Candidate] {
        &self.best
    }

    /// A logit below this cannot get in. It is finite, so a masked one never does.
    #[inline]
    pub fn threshold(&self) -> f32 {
        self.best.get(self.wanted - 1).map_or(f32::MIN, |last| last.logit)
    }

    #[inline]
    pub fn offer(&mut self, candidate: Candidate) {
        self.spoiled |= candidate.logit.is_nan() || candidate.logit == f32::INFINITY;
        if self.best.len() == self.wanted
            && self.best.pop_if(|last| candidate.precedes(last)).is_none()
        {
            return;
        }
        self.best.insert(self.best.partition_point(|other| other.precedes(&candidate)), candidate);
    }

    /// Offers the tokens from `first` on, with `adjust` applied; it may only lower a logit.
    #[inline]
    pub fn offer_all(
        &mut self,
        kernels: Kernels,
        first: usize,
        logits: &[f32],
        adjust: impl Fn(u32, f32) -> f32,
    ) {
        self.offer_above(kernels, f32::MIN, (first, logits), adjust);
    }

    /// The same for only those that reach `floor` before they are adjusted.
    #[inline]
    pub fn offer_above(
        &mut self,
        kernels: Kernels,
        floor: f32,
        (first, logits): (usize, &[f32]),
        adjust: impl Fn(u32, f32) -> f32,
    ) {
        let mut at = 0;
        while let Some(found) = kernels.first_reaching(&logits[at..], self.threshold().max(floor)) {
            let token = (first + at + found) as u32;
            self.offer(Candidate { token, logit: adjust(token, logits[at + found]) });
            at += found + 1;
        }
    }
}

/// `transformers`' repeat penalty.
#[inline]
pub(crate) fn penalize(logit: f32, penalty: f32) -> f32 {
    if logit < 0.0 { logit * penalty } else { logit / penalty }
}
