//! Asking the GPU for no more of each output than its sequence wants.

use hotset_gpu::{Outcome, Request};
use hotset_plan::HEAD_PANEL;

use super::Device;
use crate::{
    Result,
    model::Model,
    pass::{Row, Want},
    ranking::Candidate,
    worker::{Results, Sequences},
};

impl Device {
    /// Leaves every output in `results`, as a worker that owned the whole head would.
    pub(super) fn outputs(
        &mut self,
        model: &Model,
        rows: &[Row],
        sequences: &dyn Sequences,
        results: &mut Results,
    ) -> Result<()> {
        let vocab = model.spec.vocab;
        let request = |row: &Row| {
            let sequence = sequences.get(row.sequence);
            match sequence.request.want {
                Want::Best { count: 1, penalty: 1.0, vocab } if sequence.allowed.is_empty() => {
                    Request::Panels { vocab, token: 0 }
                }
                Want::NextLogProb { alternatives: 0 } => {
                    Request::Panels { vocab, token: sequence.tokens()[row.position + 1] }
                }
                _ => Request::Logits,
            }
        };
        let given = rows.iter().enumerate().filter(|(_, row)| row.output.is_some());
        let outputs: Vec<_> = given.map(|(index, row)| (index, request(row))).collect();
        let ((norm, head, weights), mut copy) = (&self.head, Vec::new());
        Ok(self.executor.head((*norm, *head, weights), &outputs, |output, outcome| {
            let row = rows[outputs[output].0];
            let sequence = sequences.get(row.sequence);
            results.start(output, sequence.request.want);
            match outcome {
                Outcome::Logits(logits) => {
                    logits.clone_into(&mut copy);
                    results.take(model, (row, sequence), 0, &mut copy);
                }
                Outcome::Panels(panels) if matches!(sequence.request.want, Want::Best { .. }) => {
                    let best = panels
                        .iter()
                        .map(|panel| Candidate { token: panel.best, logit: panel.peak });
                    best.for_each(|best| results.best[output].offer(best));
                }
                Outcome::Panels(panels) => {
                    let sums = results.exp_sums[output * vocab.div_ceil(HEAD_PANEL)..].iter_mut();
                    sums.zip(panels).for_each(|(sum, panel)| *sum = [panel.peak, panel.exp_sum]);
                    results.next_logits[output] = panels[0].asked;
                }
            }
        })?)
    }
}
