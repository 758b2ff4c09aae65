//! Extending sequences a token, or a verified guess, at a time.

use std::{
    borrow::{Borrow, BorrowMut},
    collections::VecDeque,
    time::Instant,
};

use crate::{
    Engine, Error, MAX_ROWS, Result, Sampling, Sequence,
    pass::Request,
    sampling::Sampler,
    speculate::{MAX_GUESS, Speculation, Speculator},
};

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model chose an end token.
    Stop,
    /// The token limit or the context was reached.
    Length,
}

/// What to generate.
#[derive(Clone, Default)]
pub struct Settings {
    /// How to choose each token.
    pub sampling: Sampling,
    /// The most new tokens; `None` runs to the end of the context.
    pub max_tokens: Option<usize>,
    /// Tokens that end the generation. They are not delivered.
    pub end_tokens: Vec<u32>,
    /// Ids from this one on are padding, and are never chosen; `None` if there are none.
    pub vocab: Option<usize>,
    /// How to guess ahead. It changes the speed, and never the tokens.
    pub speculation: Speculation,
}

/// One sequence being extended.
pub struct Generation {
    sequence: Sequence,
    sampler: Sampler,
    speculator: Speculator,
    end_tokens: Vec<u32>,
    tokens_left: usize,
    /// How many of the sequence's last tokens are guesses.
    guessed: usize,
    /// The length of the prompt and of the tokens that were taken.
    taken: usize,
    ready: VecDeque<u32>,
    finish: Option<Finish>,
}

impl Generation {
    /// Continues `sequence`, which holds the prompt.
    pub fn new(engine: &Engine, mut sequence: Sequence, settings: Settings) -> Result<Self> {
        let Settings { sampling, max_tokens, end_tokens, vocab, speculation } = settings;
        sampling.check()?;
        let last = sequence
            .tokens()
            .len()
            .checked_sub(1)
            .ok_or(Error::TooFewTokens("the prompt is empty"))?;
        sequence.recompute_from(last);
        let rows = engine.spec().vocab;
        let vocab = vocab.unwrap_or(rows).clamp(1, rows);
        // The last token is never fed, so it needs no position.
        let tokens_left = max_tokens.unwrap_or(usize::MAX).min(sequence.room() + 1);
        Ok(Self {
            speculator: Speculator::new(speculation, sampling, vocab, engine.plan().context)?,
            sampler: Sampler::new(sampling, vocab, rows),
            finish: (tokens_left == 0).then_some(Finish::Length),
            ready: VecDeque::with_capacity(MAX_GUESS + 1),
            guessed: 0,
            taken: last + 1,
            sequence,
            end_tokens,
            tokens_left,
        })
    }

    /// Takes the next token that has been computed and not yet taken.
    pub fn take_token(&mut self) -> Option<u32> {
        self.ready.pop_front().inspect(|_| self.taken += 1)
    }

    /// The most tokens that may still be computed.
    pub fn tokens_left(&self) -> usize {
        self.tokens_left
    }

    /// Why no more tokens will be computed, once that is so.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// How many guesses were checked, and how many of them were right.
    pub fn guesses(&self) -> (usize, usize) {
        self.speculator.record()
    }

    /// The prompt and the tokens that were taken, as far as they fit the context.
    pub fn into_sequence(mut self) -> Sequence {
        self.sequence.rewind(self.taken);
        self.sequence
    }

    /// Asks for at most `room` rows of the next pass.
    fn request(&mut self, room: usize, may_guess: bool) -> Result<()> {
        let want = self.sampler.want();
        let room = if self.finish.is_some() || !self.ready.is_empty() { 0 } else { room };
        if may_guess && self.sequence.pending() == 1 && room > MAX_GUESS {
            let guess = self.speculator.guess(self.sequence.tokens(), self.tokens_left - 1)?;
            self.sequence.push(guess)?;
            self.guessed = guess.len();
        }
        let count = self.sequence.pending().min(room);
        let outputs =
            if count == self.sequence.pending() && count > 0 { self.guessed + 1 } else { 0 };
        self.sequence.request = Request { count, outputs, want };
        Ok(())
    }

    /// Samples from the outputs that start at `first`, for as long as the guesses were right.
    fn accept(&mut self, engine: &Engine, first: usize) -> Result<()> {
        let known = self.sequence.tokens().len() - std::mem::take(&mut self.guessed);
        for (output, next) in (first..first + self.sequence.request.outputs).zip(known..) {
            let token = self.sampler.sample(engine, output, &self.sequence, next - 1);
            let token = token.inspect_err(|_| self.sequence.rewind(next))?;
            let was_guessed = self.sequence.tokens().get(next) == Some(&token);
            self.speculator.observe(next - known, token);
            if self.end_tokens.contains(&token) {
                self.finish = Some(Finish::Stop);
                self.sequence.rewind(next);
                break;
            }
            self.ready.push_back(token);
            self.tokens_left -= 1;
            self.finish = (self.tokens_left == 0).then_some(Finish::Length);
            if !was_guessed {
                self.sequence.rewind(next);
                return if self.sequence.room() > 0 {
                    self.sequence.push(&[token])
                } else {
                    Ok(())
                };
            }
        }
        Ok(())
    }
}

impl Borrow<Sequence> for Generation {
    fn borrow(&self) -> &Sequence {
        &self.sequence
    }
}

impl BorrowMut<Sequence> for Generation {
    fn borrow_mut(&mut self) -> &mut Sequence {
        &mut self.sequence
    }
}

impl Engine {
    /// Runs one pass for all of `generations` that are waiting for a token. Each gets the tokens
    /// that it would get alone. A long prompt takes several passes before its first token.
    pub fn advance(&mut self, generations: &mut [Generation]) -> Result<()> {
        // Rows for guesses are cheap only while the weights are read for a single sequence.
        let (alone, mut room) = (generations.len() == 1, MAX_ROWS);
        for generation in generations.iter_mut() {
            generation.request(room, alone)?;
            room -= generation.sequence.request.count;
        }
        if room == MAX_ROWS {
            return Ok(());
        }
        let start = (alone && generations[0].speculator.is_on()).then(Instant::now);
        if let Err(error) = self.pass(generations) {
            for Generation { sequence, guessed, .. } in generations {
                sequence.rewind(sequence.tokens().len() - std::mem::take(guessed));
            }
            return Err(error);
        }
        let mut first = 0;
        for generation in generations.iter_mut() {
            let Request { count, outputs, .. } = generation.sequence.request;
            if let Some(start) = start.filter(|_| count == outputs) {
                generation.speculator.time_pass(count, start.elapsed());
            }
            generation.accept(self, first)?;
            first += outputs;
        }
        Ok(())
    }
}
