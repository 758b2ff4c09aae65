//! A sequence and what is asked of it. Jobs of any kind share passes.

use std::{
    borrow::{Borrow, BorrowMut},
    ops::Range,
    time::Instant,
};

use crate::{
    Engine, Error, Hooks, MAX_BEST, Result, Sequence, Settings,
    engine::Layers,
    generate::Generator,
    logprobs::LogSoftmax,
    pass::{Request, Want},
};

/// Rows that each job gets before the oldest takes the rest, so that no prompt holds up another.
const FAIR_ROWS: usize = 16;

/// What to compute for a run of tokens.
pub enum Task {
    /// New tokens.
    Generate(Settings, Hooks),
    /// The log-probability of each token from index `first` on. The very first has none.
    Score {
        /// The first token to score.
        first: usize,
        /// How many of the likeliest tokens to list in each place.
        alternatives: usize,
    },
    /// The logits that follow these positions. All before them are computed too.
    Logits(Range<usize>),
}

impl Task {
    /// Refuses a task that makes no sense for `len` tokens.
    pub(crate) fn check(&self, len: usize) -> Result<()> {
        let alternatives = match self {
            Self::Generate(..) if len == 0 => {
                return Err(Error::TooFewTokens("the prompt is empty"));
            }
            Self::Generate(settings, _) => {
                settings.sampling.check()?;
                settings.logprobs.unwrap_or(0)
            }
            Self::Score { alternatives, .. } => *alternatives,
            Self::Logits(_) => 0,
        };
        if alternatives > MAX_BEST {
            return Err(Error::Invalid(format!(
                "at most {MAX_BEST} alternatives can be listed, not {alternatives}"
            )));
        }
        Ok(())
    }

    /// The positions, of `len`, whose outputs it needs first. Earlier ones may come from a cache.
    pub(crate) fn positions(&self, len: usize) -> Range<usize> {
        let last = len.saturating_sub(1);
        match self {
            Self::Generate(..) => last..len,
            Self::Score { first, .. } => first.saturating_sub(1).min(last)..last,
            Self::Logits(range) => range.start.min(len)..range.end.min(len),
        }
    }
}

/// Why a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model chose an end token, or the output was complete.
    Stop,
    /// The token limit or the context was reached.
    Length,
}

impl Finish {
    /// `stop` or `length`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

/// What a job has computed. A task fills only what it asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// The new tokens, without the end token.
    pub tokens: Vec<u32>,
    /// The natural log of each token's probability, before any penalty, filter or constraint.
    pub logprobs: Vec<f32>,
    /// The likeliest tokens in each token's place, best first, with their log-probabilities.
    pub alternatives: Vec<Vec<(u32, f32)>>,
    /// The end token, if one was chosen. Its log-probabilities follow those of the tokens.
    pub end_token: Option<u32>,
    /// Whole rows of logits, one after another.
    pub logits: Vec<f32>,
    /// How many tokens were guessed ahead, and how many of those were right.
    pub guesses: (usize, usize),
}

impl Output {
    /// Room for `tokens`, so that adding them allocates nothing.
    pub(crate) fn with_capacity(tokens: usize) -> Self {
        Self { tokens: Vec::with_capacity(tokens), ..Self::default() }
    }

    /// Moves in what came after this.
    pub(crate) fn append(&mut self, later: &mut Self) {
        self.tokens.append(&mut later.tokens);
        self.logprobs.append(&mut later.logprobs);
        self.alternatives.append(&mut later.alternatives);
        if self.logits.is_empty() {
            std::mem::swap(&mut self.logits, &mut later.logits);
        }
        self.logits.append(&mut later.logits);
        (self.guesses, self.end_token) = (later.guesses, later.end_token);
    }
}

enum Work {
    Generate(Box<Generator>),
    /// The positions whose outputs are still to come.
    Read(Range<usize>, Want, Box<LogSoftmax>),
}

/// A task under way.
pub struct Job {
    /// The tokens, and their KV cache.
    pub sequence: Sequence,
    /// What it has computed, and no one has taken.
    pub output: Output,
    /// How it ended, once it has.
    pub end: Option<Result<Finish>>,
    work: Work,
}

impl Job {
    /// Starts `task` on the tokens of `sequence`.
    pub fn new(engine: &Engine, mut sequence: Sequence, task: Task) -> Result<Self> {
        task.check(sequence.tokens().len())?;
        let positions = task.positions(sequence.tokens().len());
        sequence.keep_prompt(positions.start);
        sequence.allowed.clear();
        let (mut output, mut end) = (Output::with_capacity(FAIR_ROWS), None);
        let work = match task {
            Task::Generate(settings, hooks) => {
                let mut generator = Generator::new(engine, &sequence, settings, hooks)?;
                sequence.decoded_from = engine.plan().decodes_on_cpu().then_some(positions.end);
                end = generator.steer(&mut sequence, &mut output).transpose();
                Work::Generate(Box::new(generator))
            }
            Task::Score { alternatives, .. } => Work::Read(
                positions,
                Want::NextLogProb { alternatives },
                LogSoftmax::new(alternatives).into(),
            ),
            Task::Logits(_) => Work::Read(positions, Want::Logits, LogSoftmax::new(0).into()),
        };
        let mut job = Self { sequence, output, end, work };
        job.end_if_read();
        Ok(job)
    }

    /// The memory that it takes: its KV cache, and its copies of whole rows of logits.
    pub(crate) fn bytes(&self) -> usize {
        let has_rows = matches!(&self.work, Work::Generate(own) if own.want() == Want::Logits);
        let on_cpu = has_rows && !self.sequence.shape.cache.is_on_gpu();
        self.sequence.cache_bytes() + if on_cpu { 24 * self.sequence.shape.vocab } else { 0 }
    }

    pub(crate) fn generates(&self) -> bool {
        matches!(self.work, Work::Generate(_))
    }

    /// The rows that it could use in the next pass.
    pub(crate) fn rows_wanted(&self) -> usize {
        match &self.work {
            _ if self.end.is_some() => 0,
            Work::Generate(_) => {
                let prompt = self
                    .sequence
                    .decoded_from
                    .unwrap_or(0)
                    .saturating_sub(self.sequence.computed());
                if prompt > 0 { prompt } else { self.sequence.pending() }
            }
            Work::Read(positions, ..) => positions.end - self.sequence.computed(),
        }
    }

    fn end_if_read(&mut self) {
        if self.rows_wanted() == 0 {
            self.end.get_or_insert(Ok(Finish::Stop));
        }
    }

    fn request(&mut self, count: usize) {
        let (first, want) = match &self.work {
            Work::Generate(generator) => (generator.first_output(&self.sequence), generator.want()),
            Work::Read(positions, want, _) => (positions.start, *want),
        };
        let outputs = (self.sequence.computed() + count).saturating_sub(first).min(count);
        self.sequence.request = Request { count, outputs, want };
    }

    /// Takes its `outputs` of the engine's last pass.
    fn accept(&mut self, engine: &Engine, outputs: Range<usize>) -> Result<Option<Finish>> {
        let Self { sequence, output, work, .. } = self;
        let (positions, want, softmax) = match work {
            Work::Generate(generator) => {
                return generator.accept(engine, outputs, sequence, output);
            }
            Work::Read(positions, want, softmax) => (positions, *want, softmax),
        };
        for (index, position) in outputs.zip(positions) {
            if want == Want::Logits {
                let start = output.logits.len();
                output.logits.resize(start + engine.spec().vocab, 0.0);
                engine.gather_logits(index, &mut output.logits[start..])?;
            } else {
                softmax.report_next(engine, index, sequence.tokens()[position + 1], output)?;
            }
        }
        Ok(None)
    }
}

impl Borrow<Sequence> for Job {
    fn borrow(&self) -> &Sequence {
        &self.sequence
    }
}

impl BorrowMut<Sequence> for Job {
    fn borrow_mut(&mut self) -> &mut Sequence {
        &mut self.sequence
    }
}

impl Engine {
    /// Runs one pass for those of `jobs` that have not ended. Each gets what it would get alone,
    /// and a failure ends only the job that caused it. A long prompt takes several passes.
    pub fn advance(&mut self, jobs: &mut [Job]) {
        let mut start = None;
        // Rows for guesses are cheap only while the weights are read for a single sequence.
        if let [Job { sequence, work: Work::Generate(generator), end: end @ None, .. }] = jobs {
            let draft_growth = |own: &Generator, len| own.speculator.draft_growth(len);
            let (len, is_streamed) = (sequence.tokens().len(), self.model.streamer.is_some());
            if is_streamed && draft_growth(generator, len) > self.touched.set_aside {
                self.touched.set_aside = draft_growth(generator, len);
                self.make_room(0);
            }
            *end = generator.guess(sequence).err().map(Err);
            if is_streamed {
                self.touched.set_aside = draft_growth(generator, len);
            }
            // A pass that still has the head to prepare says nothing about later ones.
            start =
                (self.has_head() && self.layers == Layers::Ready && generator.speculator.is_on())
                    .then(Instant::now);
        }
        // Rows for different devices take turns, so that each goes where it would go alone.
        let is_waiting = |decodes| {
            jobs.iter().any(|job| job.rows_wanted() > 0 && job.sequence.is_decoding() == decodes)
        };
        self.is_decoding = is_waiting(true) && !(self.is_decoding && is_waiting(false));
        if divide_rows(jobs, self.plan().tiers.pass_rows, self.is_decoding) == 0 {
            return;
        }
        match (self.pass(jobs), jobs) {
            (Err(error), [only]) => only.end = Some(Err(error)),
            (Err(_), jobs) => jobs.chunks_mut(1).for_each(|alone| self.advance(alone)),
            (Ok(()), jobs) => {
                let mut first = 0;
                for job in jobs.iter_mut().filter(|job| job.sequence.request.count > 0) {
                    let Request { count, outputs, .. } = job.sequence.request;
                    if let (Some(start), Work::Generate(generator)) =
                        (start.filter(|_| count == outputs), &mut job.work)
                    {
                        generator.speculator.time_pass(count, start.elapsed());
                    }
                    job.end = job.accept(self, first..first + outputs).transpose();
                    job.end_if_read();
                    first += outputs;
                }
            }
        }
    }

    /// Runs `task` by itself to its end.
    pub fn complete(&mut self, sequence: Sequence, task: Task) -> Result<(Sequence, Output)> {
        let mut job = Job::new(self, sequence, task)?;
        while job.end.is_none() {
            self.advance(std::slice::from_mut(&mut job));
        }
        job.end.transpose().map(|_| (job.sequence, job.output))
    }
}

/// Sets each job's request, and returns the rows of them all.
fn divide_rows(jobs: &mut [Job], most: usize, is_decoding: bool) -> usize {
    let wanted =
        |job: &Job| if job.sequence.is_decoding() == is_decoding { job.rows_wanted() } else { 0 };
    let fair = (most / jobs.len().max(1)).clamp(1, FAIR_ROWS);
    let promised: usize = jobs.iter().map(|job| wanted(job).min(fair)).sum();
    let (mut spare, mut rows) = (most.saturating_sub(promised), 0);
    for job in jobs {
        let count = wanted(job).min(fair + spare).min(most - rows);
        job.request(count);
        (spare, rows) = (spare - count.saturating_sub(fair), rows + count);
    }
    rows
}
