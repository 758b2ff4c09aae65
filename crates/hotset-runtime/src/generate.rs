//! Extending a sequence a token, a verified guess or a forced run at a time.

use std::ops::Range;

use crate::{
    Engine, Finish, Output, Result, Sampling, Sequence,
    logprobs::LogSoftmax,
    pass::Want,
    sampling::Sampler,
    speculate::{Speculation, Speculator},
};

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
    /// Report each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
}

/// What a generation consults that knows about text. It runs between passes, so it must be quick.
#[derive(Default)]
pub struct Hooks {
    /// Limits which tokens may be chosen.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Sees each token, and says whether it is the last.
    pub stop: Option<Box<dyn FnMut(u32) -> bool + Send + Sync>>,
}

/// A rule for which tokens may come next.
pub trait Constraint: Send + Sync {
    /// Fills the empty `allowed` with a bit for each id, and says whether an end token may come too.
    fn allow(&mut self, allowed: &mut Vec<u32>) -> Result<bool>;
    /// Notes that `token` was chosen.
    fn accept(&mut self, token: u32) -> Result<()>;
    /// Accepts and returns up to `most` tokens that must come next.
    fn take_forced(&mut self, most: usize) -> Result<Vec<u32>>;
    /// Whether nothing more can come.
    fn is_complete(&self) -> bool;
}

pub(crate) struct Generator {
    pub speculator: Speculator,
    sampler: Sampler,
    softmax: Option<LogSoftmax>,
    hooks: Hooks,
    end_tokens: Vec<u32>,
    tokens_left: usize,
    /// How many of the sequence's last tokens are guesses.
    guessed: usize,
}

impl Generator {
    pub fn new(
        engine: &Engine,
        sequence: &Sequence,
        settings: Settings,
        hooks: Hooks,
    ) -> Result<Self> {
        let Settings { sampling, max_tokens, end_tokens, vocab, speculation, logprobs } = settings;
        let rows = engine.spec().vocab;
        let vocab = vocab.unwrap_or(rows).clamp(1, rows);
        // Each guess would need a mask of its own, and forced tokens already share a pass.
        let speculation = if hooks.constraint.is_some() { Speculation::Off } else { speculation };
        Ok(Self {
            speculator: Speculator::new(speculation, sampling, vocab, engine.plan().context)?,
            sampler: Sampler::new(sampling, vocab, rows, logprobs.is_some()),
            softmax: logprobs.map(LogSoftmax::new),
            // The last token is never fed, so it needs no position.
            tokens_left: max_tokens.unwrap_or(usize::MAX).min(sequence.room() + 1),
            guessed: 0,
            end_tokens,
            hooks,
        })
    }

    pub fn want(&self) -> Want {
        self.sampler.want()
    }

    /// The position of the last token that is no guess.
    pub fn first_output(&self, sequence: &Sequence) -> usize {
        sequence.tokens().len() - self.guessed - 1
    }

    pub fn guess(&mut self, sequence: &mut Sequence) -> Result<()> {
        if sequence.pending() == 1 && (sequence.decoded_from.is_none() || sequence.is_decoding()) {
            let guess = self.speculator.guess(sequence.tokens(), self.tokens_left - 1)?;
            sequence.push(guess)?;
            self.guessed = guess.len();
        }
        Ok(())
    }

    /// Samples from `outputs`, for as long as the guesses were right.
    pub fn accept(
        &mut self,
        engine: &Engine,
        outputs: Range<usize>,
        sequence: &mut Sequence,
        out: &mut Output,
    ) -> Result<Option<Finish>> {
        let known = sequence.tokens().len() - std::mem::take(&mut self.guessed);
        for (output, next) in outputs.zip(known..) {
            let token = self.sampler.sample(engine, output, sequence, next - 1)?;
            self.speculator.observe(next - known, token);
            out.guesses = self.speculator.record();
            if let Some(softmax) = &mut self.softmax {
                softmax.report_chosen(engine, output, token, out)?;
            }
            if self.end_tokens.contains(&token) {
                out.end_token = Some(token);
                return Ok(Some(Finish::Stop));
            }
            if let Some(constraint) = &mut self.hooks.constraint {
                constraint.accept(token)?;
            }
            if self.deliver(token, out) {
                return Ok(Some(Finish::Stop));
            }
            if sequence.tokens().get(next) != Some(&token) {
                sequence.rewind(next);
                sequence.push(&[token][..self.tokens_left.min(1)])?;
                return self.steer(sequence, out);
            }
        }
        Ok(None)
    }

    /// Returns whether `token` completes a stop.
    fn deliver(&mut self, token: u32, out: &mut Output) -> bool {
        out.tokens.push(token);
        self.tokens_left -= 1;
        self.hooks.stop.as_mut().is_some_and(|stop| stop(token))
    }

    /// Gets ready to choose a token, or says why none will be.
    pub fn steer(&mut self, sequence: &mut Sequence, out: &mut Output) -> Result<Option<Finish>> {
        // A token's log-probability needs its own output, so then forced ones come through masks.
        let forcing = self.hooks.constraint.as_mut().filter(|_| self.softmax.is_none());
        let forced =
            forcing.map(|constraint| constraint.take_forced(self.tokens_left)).transpose()?;
        for token in forced.into_iter().flatten() {
            if self.deliver(token, out) {
                return Ok(Some(Finish::Stop));
            }
            sequence.push(&[token][..self.tokens_left.min(1)])?;
        }
        match &mut self.hooks.constraint {
            Some(constraint) if constraint.is_complete() => return Ok(Some(Finish::Stop)),
            _ if self.tokens_left == 0 => return Ok(Some(Finish::Length)),
            Some(constraint) => {
                sequence.allowed.clear();
                let may_end = constraint.allow(&mut sequence.allowed)?;
                self.end_tokens.iter().for_each(|&token| sequence.set_allowed(token, may_end));
            }
            None => {}
        }
        Ok(None)
    }
}
