//! How closely one set of logits follows another.

use hotset_format::Precision;

use crate::{Engine, Error, Reference, Result, Task};

/// Where the reference's two best logits lie this close, either may come first.
const TIE: f32 = 0.05;

/// The limits that an engine must keep against the f32 reference on the same weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gates {
    /// The largest mean KL divergence.
    pub kl: f64,
    /// The least top-1 agreement.
    pub top1: f64,
    /// The largest relative change in perplexity.
    pub perplexity_delta: f64,
}

impl Gates {
    /// For f32, f16 and bf16 weights.
    pub const FLOAT: Self = Self { kl: 0.0005, top1: 0.99, perplexity_delta: 0.01 };
    /// For block formats, whose activations are rounded to 8 bits.
    pub const BLOCK: Self = Self { kl: 0.005, top1: 0.97, perplexity_delta: 0.01 };
}

/// Sums over the positions of a text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// How many positions were compared.
    pub positions: usize,
    divergence: f64,
    surprise: f64,
    decided: usize,
    agreed: usize,
}

impl Accuracy {
    /// Adds one position, after which the text has token `next`.
    pub fn add(&mut self, reference: &[f32], logits: &[f32], next: u32) {
        let (p, q) = (log_softmax(reference), log_softmax(logits));
        self.positions += 1;
        self.divergence += p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        self.surprise += p[next as usize] - q[next as usize];
        let best = argmax(reference);
        if reference.iter().filter(|&&logit| logit >= reference[best] - TIE).count() == 1 {
            self.decided += 1;
            self.agreed += usize::from(argmax(logits) == best);
        }
    }

    /// The mean KL divergence from the reference.
    pub fn kl(&self) -> f64 {
        (self.divergence / self.positions as f64).max(0.0)
    }

    /// The share of positions with the same best token, near ties left out.
    pub fn top1(&self) -> f64 {
        if self.decided == 0 { 1.0 } else { self.agreed as f64 / self.decided as f64 }
    }

    /// The relative change in perplexity: 0.01 is one percent worse than the reference.
    pub fn perplexity_delta(&self) -> f64 {
        (self.surprise / self.positions as f64).exp_m1()
    }

    /// Whether it is within `gates`.
    pub fn passes(&self, gates: Gates) -> bool {
        self.kl() <= gates.kl
            && self.top1() >= gates.top1
            && self.perplexity_delta().abs() <= gates.perplexity_delta
    }
}

fn argmax(values: &[f32]) -> usize {
    (0..values.len()).rev().max_by(|&a, &b| values[a].total_cmp(&values[b])).unwrap_or(0)
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let peak = f64::from(logits[argmax(logits)]);
    let total = logits.iter().map(|&logit| (f64::from(logit) - peak).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - peak - total).collect()
}

impl Engine {
    /// The gates that apply to this engine's weights.
    pub fn gates(&self) -> Gates {
        let plan = self.plan();
        let mut matrices = plan.steps.iter().flat_map(|step| step.matrices()).chain([&plan.head]);
        if matrices.any(|matrix| matrix.dtype.block_len() > 1) {
            Gates::BLOCK
        } else {
            Gates::FLOAT
        }
    }

    /// Compares this engine, which was planned with `precision`, with the reference on `tokens`.
    pub fn check(&mut self, tokens: &[u32], precision: Precision) -> Result<Accuracy> {
        let [_, next @ ..] = tokens else { return Err(TOO_SHORT) };
        self.shape.check(0, tokens)?;
        if next.is_empty() {
            return Err(TOO_SHORT);
        }
        // The engine follows a few rows behind, so that neither's logits are all kept.
        const ROWS: usize = 64;
        let (checkpoint, inputs) = (self.model.checkpoint.clone(), &tokens[..next.len()]);
        let (mut accuracy, mut expected) = (Accuracy::default(), Vec::new());
        let mut sequence = Some(self.sequence());
        Reference { checkpoint: &checkpoint, precision }.logits(inputs, |logits| {
            expected.push(logits.to_vec());
            let rows = accuracy.positions..accuracy.positions + expected.len();
            let compare = |mut sequence: crate::Sequence| {
                sequence.push(&inputs[rows.clone()])?;
                let (sequence, output) = self.complete(sequence, Task::Logits(rows.clone()))?;
                let found = output.logits.chunks_exact(logits.len()).zip(&next[rows.clone()]);
                expected
                    .iter()
                    .zip(found)
                    .for_each(|(row, (found, &next))| accuracy.add(row, found, next));
                Ok(sequence)
            };
            if rows.len() == ROWS || rows.end == inputs.len() {
                sequence = sequence.take().map(|sequence| sequence.and_then(compare));
                expected.clear();
            }
        });
        sequence.transpose().map(|_| accuracy)
    }
}

const TOO_SHORT: Error = Error::TooFewTokens("a check needs a text of at least two tokens");
