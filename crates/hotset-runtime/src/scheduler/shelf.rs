//! The sequences of ended jobs, kept for what they have computed and for their warm memory.

use std::collections::VecDeque;

use crate::Sequence;

/// What is kept beside the latest sequence.
const MOST_BYTES: usize = 64 << 20;

pub(super) struct Shelf {
    /// Oldest first, each with whether its tokens are likely to be asked for again.
    sequences: VecDeque<(Sequence, bool)>,
    /// Computing this many tokens again costs less than the page faults of a new cache.
    cheap_tokens: usize,
}

impl Shelf {
    /// For a model that reads `token_bytes` of weights for a token.
    pub fn new(token_bytes: usize) -> Self {
        Self { sequences: VecDeque::new(), cheap_tokens: 2_000_000_000 / token_bytes.max(1) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.iter().map(|kept| &kept.0)
    }

    pub fn bytes(&self) -> usize {
        self.iter().map(Sequence::cache_bytes).sum()
    }

    pub fn put(&mut self, sequence: Sequence, may_recur: bool) {
        self.trim(MOST_BYTES);
        self.sequences.push_back((sequence, may_recur));
    }

    /// Frees the oldest until the rest take at most `bytes`.
    pub fn trim(&mut self, bytes: usize) {
        while self.bytes() > bytes {
            self.sequences.pop_front();
        }
    }

    /// The best to carry on from for a job that starts with `tokens`, unless a new one is better.
    pub fn take(&mut self, tokens: &[u32]) -> Option<Sequence> {
        let spared = |(at, (sequence, may_recur)): (usize, &(Sequence, bool))| {
            let reused = sequence.reusable_len(tokens);
            let lost = if *may_recur { sequence.computed() - reused } else { 0 };
            (lost <= reused.max(self.cheap_tokens)).then_some((reused, at))
        };
        let best = self.sequences.iter().enumerate().filter_map(spared).max().map(|best| best.1);
        let oldest = (self.bytes() > MOST_BYTES).then_some(0);
        self.sequences.remove(best.or(oldest)?).map(|kept| kept.0)
    }
}
