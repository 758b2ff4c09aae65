//! From logits to log-probabilities. Sums go by head panel, so every way here gives the same bits.

use hotset_kernels::Kernels;
use hotset_plan::HEAD_PANEL;

use crate::{Engine, Error, Output, Result, ranking::Ranking};

pub(crate) struct LogSoftmax {
    alternatives: usize,
    ranking: Ranking,
    /// Each panel's largest logit, and its sum of exponentials under that.
    panels: (Vec<f32>, Vec<f32>),
    logits: Vec<f32>,
}

impl LogSoftmax {
    pub fn new(alternatives: usize) -> Self {
        Self {
            alternatives,
            ranking: Ranking::new(),
            panels: Default::default(),
            logits: Vec::new(),
        }
    }

    /// Reports `next` from an output that the workers reduced as they went.
    pub fn report_next(
        &mut self,
        engine: &Engine,
        output: usize,
        next: u32,
        out: &mut Output,
    ) -> Result<()> {
        let (panels, mut logit) = (engine.spec().vocab.div_ceil(HEAD_PANEL), 0.0);
        for (results, tokens) in engine.holders(output) {
            let own = tokens.start.div_ceil(HEAD_PANEL)..tokens.end.div_ceil(HEAD_PANEL);
            self.panels.extend(
                results.exp_sums[output * panels..][own].iter().map(|&[peak, sum]| (peak, sum)),
            );
            if tokens.contains(&(next as usize)) {
                logit = results.next_logits[output];
            }
        }
        if self.alternatives > 0 {
            engine.best(output, self.alternatives, &mut self.ranking)?;
        }
        self.report(engine.model.kernels, logit, out)
    }

    /// Reports `token` from an output that has every logit.
    pub fn report_chosen(
        &mut self,
        engine: &Engine,
        output: usize,
        token: u32,
        out: &mut Output,
    ) -> Result<()> {
        let kernels = engine.model.kernels;
        self.logits.resize(engine.spec().vocab, 0.0);
        engine.gather_logits(output, &mut self.logits)?;
        self.panels.extend(self.logits.chunks(HEAD_PANEL).map(|panel| kernels.exp_sum(panel)));
        if self.alternatives > 0 {
            self.ranking.reset(self.alternatives);
            self.ranking.offer_all(kernels, 0, &self.logits, |_, logit| logit);
        }
        self.report(kernels, self.logits[token as usize], out)
    }

    fn report(&mut self, kernels: Kernels, logit: f32, out: &mut Output) -> Result<()> {
        let (peaks, sums) = &mut self.panels;
        let peak = kernels.largest(peaks);
        kernels.exponentiate(peaks, 1.0);
        let total = kernels.dot(peaks, sums).ln();
        peaks.clear();
        sums.clear();
        let logprob = |logit: f32| logit - peak - total;
        if !logprob(logit).is_finite() {
            return Err(Error::NotFinite);
        }
        out.logprobs.push(logprob(logit));
        if self.alternatives > 0 {
            let best = self.ranking.best().iter();
            out.alternatives.push(best.map(|best| (best.token, logprob(best.logit))).collect());
        }
        Ok(())
    }
}
