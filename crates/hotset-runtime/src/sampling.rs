//! Choosing a token from logits.

use hotset_format::SamplingDefaults;
use hotset_kernels::Kernels;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::{
    Engine, Error, MAX_BEST, Result, Sequence,
    pass::Want,
    ranking::{Candidate, Ranking, penalize},
};

/// How to choose tokens. The filters apply in the order of the fields, as in `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the positive logits of tokens already in the sequence, and multiplies the negative.
    pub repeat_penalty: f32,
    /// Divides the logits. Zero takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens at least this fraction as likely as the best.
    pub min_p: f32,
    /// With the position, decides each draw.
    pub seed: u64,
}

/// Greedy, with `transformers`' top-k of 50 should a temperature be set.
impl Default for Sampling {
    fn default() -> Self {
        Self { repeat_penalty: 1.0, temperature: 0.0, top_k: 50, top_p: 1.0, min_p: 0.0, seed: 0 }
    }
}

impl From<SamplingDefaults> for Sampling {
    fn from(config: SamplingDefaults) -> Self {
        let usual = Self::default();
        Self {
            repeat_penalty: config.repeat_penalty.unwrap_or(usual.repeat_penalty),
            temperature: config.temperature.unwrap_or(usual.temperature),
            top_k: config.top_k.unwrap_or(usual.top_k),
            top_p: config.top_p.unwrap_or(usual.top_p),
            min_p: config.min_p.unwrap_or(usual.min_p),
            ..usual
        }
    }
}

impl Sampling {
    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("the repeat penalty", self.repeat_penalty, 1e-3..=1e3, "from 0.001 to 1000"),
        ];
        match ranges.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, range)) => {
                Err(Error::Invalid(format!("{name} must be {range}, not {value}")))
            }
            None => Ok(()),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Sampler {
    settings: Sampling,
    /// Tokens from this one on are padding, and are never chosen.
    vocab: usize,
    /// Whether others need every logit too.
    whole: bool,
    ranking: Ranking,
    /// With weights in place of logits.
    candidates: Vec<Candidate>,
    values: Vec<f32>,
}

impl Sampler {
    pub fn new(mut settings: Sampling, vocab: usize, rows: usize, whole: bool) -> Self {
        if settings.temperature < f32::MIN_POSITIVE {
            (settings.temperature, settings.top_k) = (1.0, 1);
        }
        let mut sampler = Self {
            settings,
            vocab,
            whole,
            ranking: Ranking::new(),
            candidates: Vec::new(),
            values: Vec::new(),
        };
        let room = if sampler.want() == Want::Logits { rows } else { MAX_BEST };
        sampler.candidates.reserve(room);
        sampler.values.resize(room, 0.0);
        sampler
    }

    /// Whether the best few tokens are enough, and can be ranked under a penalty that only lowers.
    fn ranks(&self) -> bool {
        (1..=MAX_BEST).contains(&self.settings.top_k) && self.settings.repeat_penalty >= 1.0
    }

    pub fn want(&self) -> Want {
        let Sampling { top_k: count, repeat_penalty: penalty, .. } = self.settings;
        if self.ranks() && !self.whole {
            Want::Best { count, penalty, vocab: self.vocab }
        } else {
            Want::Logits
        }
    }

    /// Chooses the token after `position` from `output` of the engine's last pass.
    ///
    /// A draw depends on the seed and the position alone, so speculation cannot change it.
    pub fn sample(
        &mut self,
        engine: &Engine,
        output: usize,
        sequence: &Sequence,
        position: usize,
    ) -> Result<u32> {
        let (kernels, Sampling { temperature, top_k, repeat_penalty, seed, .. }) =
            (engine.model.kernels, self.settings);
        let draw = || {
            let stream: u64 = Pcg64Mcg::seed_from_u64(seed).random();
            Pcg64Mcg::seed_from_u64(stream ^ position as u64).random::<f32>()
        };
        self.candidates.clear();
        if self.want() == Want::Logits {
            let ranks = self.ranks();
            engine.gather_logits(output, &mut self.values)?;
            for (token, logit) in (0..).zip(&mut self.values).filter(|_| repeat_penalty != 1.0) {
                if sequence.has_seen(token, position) {
                    *logit = penalize(*logit, repeat_penalty);
                }
            }
            let logits = &mut self.values[..self.vocab];
            sequence.mask(0, logits);
            self.ranking.reset(top_k);
            if !ranks {
                let total = kernels.exponentiate(logits, 1.0 / temperature);
                return Ok(self.draw_from_all(kernels, total, draw()));
            }
            self.ranking.offer_all(kernels, 0, logits, |_, logit| logit);
            self.ranking.check()?;
        } else {
            engine.best(output, top_k, &mut self.ranking)?;
        }

        if let [only] = self.ranking.best() {
            return Ok(only.token);
        }
        let weights = &mut self.values[..self.ranking.best().len()];
        weights.iter_mut().zip(self.ranking.best()).for_each(|(weight, best)| *weight = best.logit);
        let total = kernels.exponentiate(weights, 1.0 / temperature);
        self.candidates.extend(
            self.ranking
                .best()
                .iter()
                .zip(weights)
                .map(|(best, weight)| Candidate { logit: *weight, ..*best }),
        );
        Ok(self.draw_from_sorted(total, draw()))
    }

    /// Draws from `values`, which are weights with the best at one. Only as many are sorted as
    /// the filters need.
    fn draw_from_all(&mut self, kernels: Kernels, mut total: f32, draw: f32) -> u32 {
        let (Sampling { top_k, top_p, min_p, .. }, weights) =
            (self.settings, &self.values[..self.vocab]);
        let unfiltered = top_k == 0 && top_p == 1.0;
        for floor in [1e-2f32, 1e-4, 1e-6, 1e-9, f32::MIN_POSITIVE] {
            let floor = if top_k == 0 { floor.max(min_p) } else { floor };
            let (mut at, mut mass) = (0, 0.0);
            self.candidates.clear();
            while let Some(found) = kernels.first_reaching(&weights[at..], floor) {
                at += found + 1;
                mass += weights[at - 1];
                self.candidates.push(Candidate { token: at as u32 - 1, logit: weights[at - 1] });
            }
            let enough = match top_k {
                0 if unfiltered && min_p == 0.0 => mass > draw * total,
                0 => mass >= top_p * total || floor == min_p,
                _ => self.candidates.len() >= top_k,
            };
            if enough {
                break;
            }
        }
        self.candidates
            .sort_unstable_by(|a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token)));
        if unfiltered && min_p == 0.0 {
            return pick(&self.candidates, draw * total);
        }
        if top_k > 0 {
            self.candidates.truncate(top_k);
            total = self.candidates.iter().map(|candidate| candidate.logit).sum();
        }
        self.draw_from_sorted(total, draw)
    }

    /// `total` is the weight that top-p is a share of.
    fn draw_from_sorted(&self, total: f32, draw: f32) -> u32 {
        let Sampling { top_p, min_p, .. } = self.settings;
        let (mut kept, mut mass) = (1, self.candidates[0].logit);
        while let Some(next) =
            self.candidates.get(kept).filter(|next| mass < top_p * total && next.logit >= min_p)
        {
            (kept, mass) = (kept + 1, mass + next.logit);
        }
        pick(&self.candidates[..kept], draw * mass)
    }
}

/// The candidate at which the running weight passes `target`.
fn pick(candidates: &[Candidate], mut target: f32) -> u32 {
    let passes = |candidate: &&Candidate| {
        target -= candidate.logit;
        target < 0.0
    };
    candidates.iter().find(passes).unwrap_or(&candidates[0]).token
}
