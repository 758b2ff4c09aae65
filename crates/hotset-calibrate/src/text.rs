//! The text that activations are taken from.

use hotset_runtime::{Hooks, Job, Sampling, Settings, Speculation, Task};

use crate::{Progress, Result, Shrinker};

const LONGEST_TEXT: usize = 512;
const HELD_OUT_TOKENS: usize = 2048;
const WRITTEN_AT_ONCE: usize = 16;

/// Where calibration text comes from.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// The user's text. It makes up at most half, since one kind of text alone makes the model worse
    /// at others. The model writes the rest.
    pub tokens: Vec<u32>,
    /// The token that a document starts with, if there is one.
    pub start: Option<u32>,
    /// Ids from this one on are padding.
    pub vocab: usize,
}

/// Texts of one length, one after another.
pub(crate) struct Texts {
    pub tokens: Vec<u32>,
    pub len: usize,
}

impl Shrinker<'_> {
    fn text_len(&self) -> usize {
        self.options.context.unwrap_or(self.original.spec().context).min(LONGEST_TEXT)
    }

    pub(crate) fn held_out_text(&self, source: &Source) -> Result<Texts> {
        let len = self.text_len();
        Ok(Texts { tokens: self.write(source, 1 << 32, HELD_OUT_TOKENS.div_ceil(len))?, len })
    }

    pub(crate) fn calibration_text(&self, source: &Source) -> Result<Texts> {
        // A matrix's statistics need many tokens for each of its columns.
        let widest = self.original.program().weights().iter().map(|weight| weight.cols).max();
        let len = self.text_len();
        let count = (64 * widest.unwrap_or(0)).min(1 << 15).div_ceil(len);
        // The whole of a short text is used, with its end wrapped round to its start.
        let given = source.tokens.len().div_ceil(len).min(count / 2);
        let piece = |index: usize| {
            source
                .tokens
                .iter()
                .copied()
                .cycle()
                .skip(index * source.tokens.len() / given)
                .take(len)
        };
        let mut tokens: Vec<u32> = (0..given).flat_map(piece).collect();
        tokens.extend(self.write(source, 0, count - given)?);
        Ok(Texts { tokens, len })
    }

    /// Has the model write `count` texts from its whole distribution.
    fn write(&self, source: &Source, first_seed: u64, count: usize) -> Result<Vec<u32>> {
        let (mut engine, mut tokens) = (self.load(self.original.clone())?, Vec::new());
        let vocab = source.vocab.clamp(1, engine.spec().vocab);
        for first in (0..count).step_by(WRITTEN_AT_ONCE) {
            (self.report)(Progress { stage: "writing text", done: first, total: count });
            let start = |index: usize| {
                // Most start from some word, as a chat model would otherwise write nothing but chats.
                let seed = first_seed + index as u64;
                let word = (seed.wrapping_add(1).wrapping_mul(0x9e37_79b9) % vocab.min(8000) as u64)
                    as u32;
                let sampling = Sampling { temperature: 1.0, top_k: 0, seed, ..Sampling::default() };
                let (max_tokens, speculation) = (Some(self.text_len() - 1), Speculation::Off);
                let settings = Settings {
                    sampling,
                    max_tokens,
                    speculation,
                    vocab: Some(vocab),
                    ..Settings::default()
                };
                let mut sequence = engine.sequence()?;
                sequence
                    .push(&[source.start.filter(|_| index.is_multiple_of(4)).unwrap_or(word)])?;
                Job::new(&engine, sequence, Task::Generate(settings, Hooks::default()))
            };
            let mut jobs = (first..count.min(first + WRITTEN_AT_ONCE))
                .map(start)
                .collect::<Result<Vec<_>, _>>()?;
            while jobs.iter().any(|job| job.end.is_none()) {
                engine.advance(&mut jobs);
            }
            for job in jobs {
                job.end.transpose()?;
                tokens.extend(job.sequence.tokens()[..1].iter().chain(&job.output.tokens));
            }
        }
        Ok(tokens)
    }
}
