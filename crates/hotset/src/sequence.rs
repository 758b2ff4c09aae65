//! Direct control of one KV cache.

use std::ops::Range;

use hotset_runtime::{Task, Until};

use crate::{Error, Model, Result};

/// Bounds the memory that whole rows of logits take.
const LOGIT_ROWS: usize = 64;

/// A run of tokens with its KV cache. It can be fed, forked and rewound.
///
/// ```no_run
/// # let model = hotset::Model::open("model.gguf")?;
/// let mut shared = model.sequence()?;
/// shared.feed(&model.encode("The capital of France is")?)?;
/// let mut branch = shared.fork()?;
/// branch.feed(&[7042])?;
/// let logits = branch.logits()?;
/// # Ok::<(), hotset::Error>(())
/// ```
pub struct Sequence {
    model: Model,
    /// With the scheduler during a call.
    inner: Option<hotset_runtime::Sequence>,
}

fn lost() -> Error {
    Error::invalid("this sequence was lost in a failed call; start another")
}

impl Sequence {
    pub(crate) fn new(model: &Model) -> Result<Self> {
        Ok(Self { model: model.clone(), inner: Some(model.loaded.scheduler.sequence()?) })
    }

    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        self.inner.as_ref().map_or(&[], |inner| inner.tokens())
    }

    /// Appends `tokens`, and runs them through the model. After an error it is as it was.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let added = self.push(tokens)?;
        // The last waits for whatever is asked next, which needs its output.
        let last = added.end.saturating_sub(1);
        self.compute(last..last).map(drop).inspect_err(|_| self.rewind(added.start))
    }

    /// The logits for the token that comes next.
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        match self.tokens().len() {
            0 => Err(Error::invalid("an empty sequence has no logits; feed it a token")),
            len => self.compute(len - 1..len),
        }
    }

    /// Appends `tokens`, and calls `each` with the logits that follow each of them.
    pub fn feed_with_logits(&mut self, tokens: &[u32], mut each: impl FnMut(&[f32])) -> Result<()> {
        let added = self.push(tokens)?;
        for first in added.clone().step_by(LOGIT_ROWS) {
            let logits = self
                .compute(first..first + LOGIT_ROWS)
                .inspect_err(|_| self.rewind(added.start))?;
            logits.chunks_exact(self.model.info().spec.vocab).for_each(&mut each);
        }
        Ok(())
    }

    /// Forgets every token after the first `len`.
    pub fn rewind(&mut self, len: usize) {
        self.inner.iter_mut().for_each(|inner| inner.rewind(len));
    }

    /// An independent copy, which need not compute these tokens again.
    pub fn fork(&self) -> Result<Self> {
        Ok(Self {
            model: self.model.clone(),
            inner: Some(self.model.loaded.scheduler.fork(self.inner.as_ref().ok_or_else(lost)?)?),
        })
    }

    fn push(&mut self, tokens: &[u32]) -> Result<Range<usize>> {
        let first = self.tokens().len();
        self.inner.as_mut().ok_or_else(lost)?.push(tokens)?;
        Ok(first..first + tokens.len())
    }

    fn compute(&mut self, positions: Range<usize>) -> Result<Vec<f32>> {
        let inner = self.inner.take().ok_or_else(lost)?;
        let mut ticket = self.model.loaded.scheduler.lend(inner, Task::Logits(positions));
        self.model.wait(&mut ticket, Until::End);
        self.inner = ticket.sequence.take();
        ticket.end.take().transpose()?;
        Ok(std::mem::take(&mut ticket.output.logits))
    }
}
