//! Guessing tokens ahead, as far as that is expected to pay.
//!
//! A guess is kept only if sampling gives the same token, so the output never depends on one.

use std::time::{Duration, Instant};

use crate::{
    Result, Sampling, Scheduler, Sequence,
    lookup::{LONGEST_MATCH, Lookup},
    pass::Request,
    sampling::Sampler,
};

/// The most tokens that are guessed at once.
const MAX_GUESS: usize = 11;
/// The share of the time that may be lost to wrong guesses before guessing pauses.
const ALLOWED_LOSS: f32 = 0.015;

/// Where guesses come from.
#[derive(Clone, Default)]
pub enum Speculation {
    /// Nowhere.
    Off,
    /// What followed the last few tokens earlier in the sequence.
    #[default]
    Lookup,
    /// That, or else a smaller model with the same vocabulary. It must not be the model itself.
    Draft(Scheduler),
}

/// A running estimate that follows recent samples.
#[derive(Clone, Copy, Debug)]
struct Average {
    value: f32,
    weight: f32,
}

impl Average {
    fn starting_at(value: f32) -> Self {
        Self { value, weight: 2.0 }
    }

    fn add(&mut self, sample: f32) {
        self.weight = (self.weight + 1.0).min(24.0);
        self.value += (sample - self.value) / self.weight;
    }
}

struct Draft {
    model: Scheduler,
    sequence: Sequence,
    sampler: Sampler,
    /// The time of one of its passes, as a share of one of the model's.
    cost: Average,
}

/// Times are in units of a pass with one row.
pub(crate) struct Speculator {
    lookup: Option<Lookup>,
    draft: Option<Draft>,
    /// How often a guess is right, by the length of the match before it. The first is the draft's.
    right: [Average; LONGEST_MATCH + 1],
    plain_seconds: Option<f32>,
    /// What each further row adds to a pass.
    row_cost: Average,
    /// Time gained so far, plus the loss that is allowed.
    credit: f32,
    /// The latest guess. Its first token is noted even if it is not checked, to learn for free.
    tokens: Vec<u32>,
    checked: usize,
    matched: usize,
    record: (usize, usize),
}

impl Speculator {
    pub fn new(
        speculation: Speculation,
        sampling: Sampling,
        vocab: usize,
        context: usize,
    ) -> Result<Self> {
        let lookup =
            (!matches!(speculation, Speculation::Off)).then(|| Lookup::new(context)).transpose()?;
        let mut draft = None;
        if let Speculation::Draft(model) = speculation {
            let sequence = model.sequence()?;
            let rows = sequence.shape.vocab;
            // With the same seed, the two models tend to draw the same token.
            let sampler = Sampler::new(sampling, vocab.min(rows), rows, false);
            draft = Some(Draft { model, sequence, sampler, cost: Average::starting_at(0.2) });
        }
        Ok(Self {
            right: [0.7, 0.2, 0.4, 0.55, 0.65, 0.75, 0.8, 0.85, 0.9].map(Average::starting_at),
            plain_seconds: None,
            row_cost: Average::starting_at(0.15),
            credit: 0.5,
            tokens: Vec::with_capacity(MAX_GUESS),
            checked: 0,
            matched: 0,
            record: (0, 0),
            lookup,
            draft,
        })
    }

    pub fn is_on(&self) -> bool {
        self.lookup.is_some()
    }

    pub fn record(&self) -> (usize, usize) {
        self.record
    }

    /// The memory that the draft may yet take to guess after `len` tokens.
    pub fn draft_growth(&self, len: usize) -> u64 {
        let growth = |draft: &Draft| {
            Some(draft.model.engine_if_free()?.growth(&draft.sequence, len + MAX_GUESS))
        };
        self.draft.as_ref().and_then(growth).unwrap_or(0)
    }

    /// At most `limit` tokens that may follow `known`.
    pub fn guess(&mut self, known: &[u32], limit: usize) -> Result<&[u32]> {
        self.tokens.clear();
        let Some(lookup) = &mut self.lookup else { return Ok(&[]) };
        let found = lookup.find(known);
        let limit = if self.credit > 0.0 && self.plain_seconds.is_some() {
            limit.min(MAX_GUESS)
        } else {
            0
        };
        let by_lookup =
            found.map_or((0, 1.0), |(_, matched)| self.best_length(matched, 0.0, limit));
        let by_draft = self
            .draft
            .as_ref()
            .map_or((0, 1.0), |draft| self.best_length(0, draft.cost.value, limit));

        (self.checked, self.matched) = (0, 0);
        if by_draft.1 > by_lookup.1 {
            self.run_draft(known, by_draft.0)?;
            self.checked = self.tokens.len();
        } else if let Some((next, matched)) = found {
            // A match that runs into the end of the sequence repeats.
            self.tokens.extend(known[next..].iter().cycle().take(by_lookup.0.max(1)));
            (self.checked, self.matched) = (by_lookup.0, matched);
        }
        self.record.0 += self.checked;
        Ok(&self.tokens[..self.checked])
    }

    /// The number of guesses that gives the most tokens for the time, and that rate.
    fn best_length(&self, matched: usize, guess_cost: f32, limit: usize) -> (usize, f32) {
        const WORTH_THE_RISK: f32 = 1.05;
        let (mut best, mut chance, mut expected) = ((0, 1.0), 1.0, 1.0);
        for length in 1..=limit {
            chance *= self.right[Self::bucket(matched, length - 1)].value;
            expected += chance;
            let rate = expected / (1.0 + length as f32 * (self.row_cost.value + guess_cost));
            if rate <= best.1 {
                break;
            }
            best = (length, rate);
        }
        if best.1 >= WORTH_THE_RISK { best } else { (0, 1.0) }
    }

    /// A right guess lengthens the match for the next.
    fn bucket(matched: usize, index: usize) -> usize {
        if matched == 0 { 0 } else { (matched + index).min(LONGEST_MATCH) }
    }

    fn run_draft(&mut self, known: &[u32], count: usize) -> Result<()> {
        let Some(Draft { model, sequence, sampler, cost }) = &mut self.draft else {
            return Ok(());
        };
        // The draft's context or vocabulary may be the smaller; the model then goes on alone.
        if sequence.assign(known).is_err() || sequence.room() < count {
            self.draft = None;
            return Ok(());
        }
        let Some(mut engine) = model.engine_if_free() else { return Ok(()) };
        let plain = self.plain_seconds.unwrap_or(f32::MAX);
        sequence.recompute_from(known.len() - 1);
        let start = Instant::now();
        engine.compute(sequence, known.len().saturating_sub(2))?;
        for position in (known.len() - 1..).take(count) {
            let pass_start = Instant::now();
            sequence.request =
                Request { count: sequence.pending(), outputs: 1, want: sampler.want() };
            engine.pass(&mut [&mut *sequence])?;
            let token = sampler.sample(&engine, 0, sequence, position)?;
            sequence.push(&[token])?;
            self.tokens.push(token);
            cost.add((pass_start.elapsed().as_secs_f32() / plain).min(3.0 * cost.value));
        }
        // Reading the prompt is a price for having a draft at all, not a sign that it guesses badly.
        self.credit -= (start.elapsed().as_secs_f32() / plain).min(2.0 * count as f32 * cost.value);
        Ok(())
    }

    /// Notes how long a pass with `rows` rows took.
    pub fn time_pass(&mut self, rows: usize, time: Duration) {
        let seconds = time.as_secs_f32();
        match &mut self.plain_seconds {
            // An interruption only ever adds time, so follow a fall faster than a rise.
            Some(plain) if rows == 1 && seconds < *plain => *plain += (seconds - *plain) / 2.0,
            Some(plain) if rows == 1 => *plain += (seconds.min(1.5 * *plain) - *plain) / 4.0,
            Some(plain) => {
                let extra = (seconds / *plain - 1.0).clamp(0.0, (rows - 1) as f32);
                self.row_cost.add((extra / (rows - 1) as f32).max(0.02));
                self.credit -= extra;
            }
            None => self.plain_seconds = (rows == 1).then_some(seconds),
        }
    }

    /// Notes that `token` was sampled where guess `index` stood.
    pub fn observe(&mut self, index: usize, token: u32) {
        const MOST_CREDIT: f32 = 8.0;
        self.credit = (self.credit + ALLOWED_LOSS).min(MOST_CREDIT);
        // Estimates that have stopped all guessing get no new samples, so they drift back.
        self.row_cost.value *= 0.998;
        self.right[0].value += 0.002 * (1.0 - self.right[0].value);
        if let Some(&guess) = self.tokens.get(index) {
            self.right[Self::bucket(self.matched, index)].add(f32::from(guess == token));
            if guess == token && index < self.checked {
                self.credit += 1.0;
                self.record.1 += 1;
            }
        }
    }
}
