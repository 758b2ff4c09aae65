//! Logits and log-probabilities for a sequence's own tokens.

use crate::{
    Engine, MAX_ROWS, Result, Sequence,
    pass::{Request, Want},
};

/// Bounds the memory that whole rows of logits take.
const LOGIT_ROWS: usize = 64;

impl Engine {
    /// Computes the pending tokens of `sequence` before position `end`.
    pub fn compute(&mut self, sequence: &mut Sequence, end: usize) -> Result<()> {
        while sequence.computed() < end.min(sequence.tokens().len()) {
            let count = (end - sequence.computed()).min(sequence.pending()).min(MAX_ROWS);
            sequence.request = Request { count, outputs: 0, want: Want::Logits };
            self.pass(&mut [&mut *sequence])?;
        }
        Ok(())
    }

    /// Calls `each` with the logits that follow each token of `sequence` from position `first` on.
    pub fn logits(
        &mut self,
        sequence: &mut Sequence,
        first: usize,
        mut each: impl FnMut(&[f32]),
    ) -> Result<()> {
        sequence.recompute_from(first);
        self.compute(sequence, first)?;
        let mut logits = vec![0.0; self.spec().vocab];
        while sequence.pending() > 0 {
            let count = sequence.pending().min(LOGIT_ROWS);
            sequence.request = Request { count, outputs: count, want: Want::Logits };
            self.pass(&mut [&mut *sequence])?;
            for output in 0..count {
                self.gather_logits(output, &mut logits)?;
                each(&logits);
            }
        }
        Ok(())
    }

    /// For each sequence, the natural log of the probability of each token after its first.
    ///
    /// Short sequences share passes, and no row of logits is ever stored whole.
    pub fn log_probs(&mut self, sequences: &mut [Sequence]) -> Result<Vec<Vec<f32>>> {
        sequences.iter_mut().for_each(|sequence| sequence.recompute_from(0));
        let (mut results, mut scratch) = (vec![Vec::new(); sequences.len()], Default::default());
        loop {
            let mut room = MAX_ROWS;
            for sequence in sequences.iter_mut() {
                let count = sequence.pending().saturating_sub(1).min(room);
                sequence.request = Request { count, outputs: count, want: Want::NextLogProb };
                room -= count;
            }
            if room == MAX_ROWS {
                return Ok(results);
            }
            self.pass(sequences)?;
            let mut outputs = 0..;
            for (sequence, results) in sequences.iter().zip(&mut results) {
                let next = &sequence.tokens().get(results.len() + 1..).unwrap_or_default()
                    [..sequence.request.count];
                for (&next, output) in next.iter().zip(&mut outputs) {
                    results.push(self.log_prob(output, next, &mut scratch)?);
                }
            }
        }
    }
}
