//! What a change costs, measured in the engine.

use std::sync::Arc;

use hotset_format::Checkpoint;
use hotset_runtime::{Accuracy, Engine, Task};

use crate::{Result, Shrinker, text::Texts};

/// The logits after each of `tokens`, one row after another.
pub(crate) fn logits(engine: &mut Engine, tokens: &[u32]) -> Result<Vec<f32>> {
    let mut sequence = engine.sequence()?;
    sequence.push(tokens)?;
    Ok(engine.complete(sequence, Task::Logits(0..tokens.len()))?.1.logits)
}

impl Shrinker<'_> {
    pub(crate) fn compare(&self, model: &Checkpoint, texts: &Texts) -> Result<Accuracy> {
        let (mut original, mut changed) =
            (self.load(self.original.clone())?, self.load(Arc::new(model.clone()))?);
        let (mut accuracy, vocab) = (Accuracy::default(), model.spec().vocab);
        for text in texts.tokens.chunks(texts.len) {
            let (expected, found) = (logits(&mut original, text)?, logits(&mut changed, text)?);
            for ((expected, found), next) in
                expected.chunks(vocab).zip(found.chunks(vocab)).zip(&text[1..])
            {
                accuracy.add(expected, found, *next);
            }
        }
        Ok(accuracy)
    }
}
