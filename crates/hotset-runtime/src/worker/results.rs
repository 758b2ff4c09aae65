//! What a pass leaves for each output, without storing logits that none wants.

use std::io;

use hotset_format::ModelSpec;
use hotset_plan::HEAD_PANEL;

use crate::{
    MAX_ROWS, Sequence,
    buffer::Buffer,
    model::Model,
    pass::{Row, Want},
    ranking::Ranking,
};

/// A worker's part of each output.
pub(crate) struct Results {
    pub best: Vec<Ranking>,
    /// A whole vocabulary for each output, of which the worker's rows are filled.
    pub logits: Buffer<f32>,
    /// For each output and head panel, the largest logit and the sum of exponentials under it.
    pub exp_sums: Buffer<[f32; 2]>,
    /// The logit of each output's next token, where the worker owns it.
    pub next_logits: Vec<f32>,
    pub hidden: Buffer<f32>,
    pub all_finite: bool,
    /// How many rows of the head the screen failed to rule out in the last pass.
    pub exact_rows: usize,
}

impl Results {
    pub fn new(spec: &ModelSpec) -> io::Result<Self> {
        Ok(Self {
            best: (0..MAX_ROWS).map(|_| Ranking::new()).collect(),
            logits: Buffer::new(MAX_ROWS * spec.vocab)?,
            exp_sums: Buffer::new(MAX_ROWS * spec.vocab.div_ceil(HEAD_PANEL))?,
            next_logits: vec![0.0; MAX_ROWS],
            hidden: Buffer::new(MAX_ROWS * spec.width)?,
            all_finite: true,

            exact_rows: 0,
        })
    }

    #[inline]
    pub fn start(&mut self, output: usize, want: Want) {
        if let Want::Best { count, .. } | Want::NextLogProb { alternatives: count } = want {
            self.best[output].reset(count);
        }
    }

    /// Takes what `row` wants of the logits from token `first` on, which starts a panel.
    pub fn take(
        &mut self,
        model: &Model,
        (row, sequence): (Row, &Sequence),
        first: usize,
        logits: &mut [f32],
    ) {
        let (kernels, vocab, output) = (model.kernels, model.spec.vocab, row.output_index());
        match sequence.request.want {
            Want::Best { vocab, .. } => {
                sequence.mask(first, logits);
                let real = &logits[..vocab.saturating_sub(first).min(logits.len())];
                self.best[output].offer_all(
                    kernels,
                    first,
                    real,
                    sequence.penalty_at(row.position),
                );
            }
            Want::NextLogProb { alternatives } => {
                if alternatives > 0 {
                    self.best[output].offer_all(kernels, first, logits, |_, logit| logit);
                }
                let sums =
                    &mut self.exp_sums[output * vocab.div_ceil(HEAD_PANEL) + first / HEAD_PANEL..];
                for (sum, panel) in sums.iter_mut().zip(logits.chunks(HEAD_PANEL)) {
                    *sum = kernels.exp_sum(panel).into();
                }
                let next = (sequence.tokens()[row.position + 1] as usize).wrapping_sub(first);
                logits.get(next).inspect(|logit| self.next_logits[output] = **logit);
            }
            Want::Logits | Want::Hidden => {
                self.logits[output * vocab + first..][..logits.len()].copy_from_slice(logits)
            }
        }
    }
}
