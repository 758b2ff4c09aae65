//! Direct control of one KV cache.

use crate::{Model, Result};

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
    pub(crate) model: Model,
    pub(crate) inner: hotset_runtime::Sequence,
}

impl Sequence {
    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        self.inner.tokens()
    }

    /// Appends `tokens`, and runs them through the model.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.inner.push(tokens)?;
        // The last waits for whatever is asked next, which needs its output.
        let end = self.tokens().len().saturating_sub(1);
        Ok(self.model.engine().compute(&mut self.inner, end)?)
    }

    /// The logits for the token that comes next.
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        let empty =
            hotset_runtime::Error::TooFewTokens("an empty sequence has no logits; feed it a token");
        let (last, mut logits) = (self.tokens().len().checked_sub(1).ok_or(empty)?, Vec::new());
        self.model.engine().logits(&mut self.inner, last, |row| logits.extend(row))?;
        Ok(logits)
    }

    /// Appends `tokens`, and calls `each` with the logits that follow each of them. The model is
    /// locked meanwhile, so `each` must not use it.
    pub fn feed_with_logits(&mut self, tokens: &[u32], each: impl FnMut(&[f32])) -> Result<()> {
        let first = self.tokens().len();
        self.inner.push(tokens)?;
        Ok(self.model.engine().logits(&mut self.inner, first, each)?)
    }

    /// Forgets every token after the first `len`.
    pub fn rewind(&mut self, len: usize) {
        self.inner.rewind(len);
    }

    /// An independent copy, which need not compute these tokens again.
    pub fn fork(&self) -> Result<Self> {
        Ok(Self { model: self.model.clone(), inner: self.inner.fork()? })
    }
}
