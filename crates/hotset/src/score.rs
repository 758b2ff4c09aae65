//! How likely a model finds a text, or each of several labels.

use std::future::poll_fn;

use hotset_runtime::{Output, Task, Ticket, Until};

use crate::{Error, Model, Prompt, Result, batch::in_order};

/// How likely a model finds a text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The text's tokens.
    pub tokens: Vec<u32>,
    /// The natural log of the probability of each token after the first.
    pub logprobs: Vec<f32>,
    /// If any were asked for, the likeliest tokens in the place of each of those, best first.
    pub alternatives: Vec<Vec<(u32, f32)>>,
}

impl Score {
    /// The natural log of the probability of all that follows the first token.
    pub fn logprob(&self) -> f64 {
        self.logprobs.iter().copied().map(f64::from).sum()
    }

    /// `None` for a text of fewer than two tokens.
    pub fn perplexity(&self) -> Option<f64> {
        (!self.logprobs.is_empty()).then(|| (-self.logprob() / self.logprobs.len() as f64).exp())
    }
}

/// One label's standing.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// Its place among the labels as they were given.
    pub index: usize,
    /// Its text.
    pub label: String,
    /// The natural log of the probability that it follows the prompt.
    pub logprob: f64,
    /// Its share of the probability of all the labels.
    pub probability: f64,
}

/// A score that is being computed. Dropping it cancels.
pub struct Scoring {
    model: Model,
    ticket: Ticket,
    tokens: Vec<u32>,
}

impl Scoring {
    fn start(model: &Model, tokens: Vec<u32>, first: usize, alternatives: usize) -> Result<Self> {
        let ticket =
            model.loaded.scheduler.submit(tokens.clone(), Task::Score { first, alternatives })?;
        Ok(Self { model: model.clone(), ticket, tokens })
    }

    /// Runs to the end.
    pub fn complete(mut self) -> Result<Score> {
        self.model.wait(&mut self.ticket, Until::End);
        self.ticket.end.take().transpose()?;
        let Output { logprobs, alternatives, .. } = std::mem::take(&mut self.ticket.output);
        Ok(Score { tokens: self.tokens, logprobs, alternatives })
    }

    /// The same for async code, on any executor: another thread does the work.
    pub async fn completed(mut self) -> Result<Score> {
        poll_fn(|context| self.ticket.poll(Until::End, context)).await;
        self.complete()
    }
}

impl Model {
    /// The log-probability of each token of `text`.
    pub fn score(&self, text: impl Into<Prompt>) -> Result<Score> {
        self.start_score(text, 0)?.complete()
    }

    /// Starts on the same, with this many of the likeliest tokens in each place.
    pub fn start_score(&self, text: impl Into<Prompt>, alternatives: usize) -> Result<Scoring> {
        Scoring::start(self, text.into().tokens(self)?, 1, alternatives)
    }

    /// Scores any number of texts, in order and in constant memory. Short ones share passes, and
    /// one that fails does not stop the rest.
    pub fn score_all(
        &self,
        texts: impl IntoIterator<Item = impl Into<Prompt>>,
    ) -> impl Iterator<Item = Result<Score>> {
        let started = texts.into_iter().map(|text| self.start_score(text, 0));
        in_order(started, |scoring| scoring.tokens.len(), Scoring::complete)
    }

    /// Ranks `labels` by how likely each is to follow `prompt`, best first. The prompt is computed
    /// once. A label follows it directly, so most need a space at their start.
    ///
    /// ```no_run
    /// # let model = hotset::Model::open("model.gguf")?;
    /// let ranked = model.choose("The capital of France is", &[" Rome", " Paris"])?;
    /// assert_eq!(ranked[0].label, " Paris");
    /// # Ok::<(), hotset::Error>(())
    /// ```
    pub fn choose(
        &self,
        prompt: impl Into<Prompt>,
        labels: &[impl AsRef<str>],
    ) -> Result<Vec<Choice>> {
        let mut prompt = prompt.into();
        // Tokens carry the space before a word, so one that ends the prompt belongs to the label.
        let space = match &mut prompt {
            Prompt::Text(text) => text.split_off(text.trim_end_matches(' ').len()),
            _ => String::new(),
        };
        let encode = |label: &str| match self
            .tokenizer()?
            .encode_continuation(&format!("{space}{label}"))?
        {
            tokens if tokens.is_empty() || label.is_empty() => {
                Err(Error::invalid("a label is empty"))
            }
            tokens => Ok(tokens),
        };
        let endings =
            labels.iter().map(|label| encode(label.as_ref())).collect::<Result<Vec<_>>>()?;
        let start = prompt.start(self)?;
        let started = endings
            .iter()
            .map(|ending| Scoring::start(self, [&start[..], ending].concat(), start.len(), 0));
        let scores = in_order(started, |scoring| scoring.tokens.len(), Scoring::complete);
        let logprobs = scores.map(|score| Ok(score?.logprob())).collect::<Result<Vec<_>>>()?;

        let best = logprobs
            .iter()
            .copied()
            .reduce(f64::max)
            .ok_or_else(|| Error::invalid("there are no labels"))?;
        let total: f64 = logprobs.iter().map(|logprob| (logprob - best).exp()).sum();
        let choice = |(index, logprob): (usize, f64)| Choice {
            label: labels[index].as_ref().to_owned(),
            probability: (logprob - best).exp() / total,
            index,
            logprob,
        };
        let mut choices: Vec<_> = logprobs.into_iter().enumerate().map(choice).collect();
        choices.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        Ok(choices)
    }
}
