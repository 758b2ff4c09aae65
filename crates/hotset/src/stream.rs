//! A running generation, as text.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use hotset_runtime::{Output, Ticket, Until};
use hotset_tokenizer::TextStream;

use crate::{Error, Finish, Model, Result};

/// A finished generation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, up to any stop string.
    pub text: String,
    /// The new tokens, without the end token.
    pub tokens: Vec<u32>,
    /// With [`crate::Generate::logprobs`], the natural log of each new token's probability.
    pub logprobs: Vec<f32>,
    /// If any were asked for, the likeliest tokens in the place of each, best first.
    pub alternatives: Vec<Vec<(u32, f32)>>,
    /// How many tokens the prompt had.
    pub prompt_tokens: usize,
    /// Why it ended.
    pub finish: Finish,
    /// With [`crate::Generate::logprobs`], the end token if the model chose one.
    pub ending: Option<Ending>,
}

/// The token that ended a generation, which is no part of its text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ending {
    /// Its id.
    pub token: u32,
    /// The natural log of its probability.
    pub logprob: f32,
    /// The likeliest tokens in its place.
    pub alternatives: Vec<(u32, f32)>,
}

/// Yields text as it is generated. Dropping it cancels.
///
/// Reading it does the work, and while other calls keep the model busy it advances with them.
pub struct Stream {
    model: Model,
    ticket: Ticket,
    /// Absent for a model without a tokenizer.
    text: Option<TextStream>,
    piece: String,
    /// How many tokens have been turned into text.
    read: usize,
    prompt_tokens: usize,
    /// Absent after a failure too.
    finish: Option<Finish>,
    has_ended: bool,
}

impl Stream {
    pub(crate) fn new(
        model: Model,
        ticket: Ticket,
        text: Option<TextStream>,
        prompt_tokens: usize,
    ) -> Self {
        Self {
            model,
            ticket,
            text,
            piece: String::with_capacity(256),
            read: 0,
            prompt_tokens,
            finish: None,
            has_ended: false,
        }
    }

    /// Adds to `piece` the text of the next token that has arrived, or at the end what was held
    /// back. Returns false if there is neither.
    fn read_token(&mut self) -> Result<bool> {
        if let Some(&token) = self.ticket.output.tokens.get(self.read) {
            self.piece.extend(self.text.as_mut().map(|text| text.push(token)));
            self.read += 1;
        } else if let Some(end) = self.ticket.end.take() {
            self.has_ended = true;
            self.finish = Some(end?);
            self.piece.extend(self.text.as_mut().map(TextStream::finish));
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// The next piece of text, which is never empty. Unlike the iterator, this allocates nothing.
    pub fn next_piece(&mut self) -> Result<Option<&str>> {
        self.piece.clear();
        while self.piece.is_empty() && !self.has_ended {
            if !self.read_token()? {
                self.model.wait(&mut self.ticket, Until::Token);
            }
        }
        Ok(Some(self.piece.as_str()).filter(|piece| !piece.is_empty()))
    }

    /// For async code, on any executor: all the text that has arrived since the last call, which
    /// may be empty, or `None` after the end. Another thread does the work.
    pub fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<String>>> {
        if self.has_ended {
            return Poll::Ready(Ok(None));
        }
        if self.read == self.ticket.output.tokens.len() && self.ticket.end.is_none() {
            ready!(self.ticket.poll(Until::Token, context));
        }
        self.piece.clear();
        while self.read_token()? {}
        Poll::Ready(Ok(Some(self.piece.clone())))
    }

    /// Runs to the end. The completion's text is what has not been read yet.
    pub fn complete(mut self) -> Result<Completion> {
        self.model.wait(&mut self.ticket, Until::End);
        self.piece.clear();
        while self.read_token()? {}
        let ending = self.ending();
        let Output { mut tokens, mut logprobs, mut alternatives, .. } =
            std::mem::take(&mut self.ticket.output);
        tokens.shrink_to_fit();
        logprobs.truncate(tokens.len());
        alternatives.truncate(tokens.len());
        let (text, prompt_tokens, finish) = (
            self.piece,
            self.prompt_tokens,
            self.finish.ok_or_else(|| Error::invalid("this generation has already failed"))?,
        );
        Ok(Completion { text, tokens, logprobs, alternatives, prompt_tokens, finish, ending })
    }

    /// The same for async code, on any executor: another thread does the work.
    pub async fn completed(mut self) -> Result<Completion> {
        poll_fn(|context| self.ticket.poll(Until::End, context)).await;
        self.complete()
    }

    /// The new tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.ticket.output.tokens[..self.read]
    }

    /// With [`crate::Generate::logprobs`], the natural log of the probability of each of those.
    pub fn logprobs(&self) -> &[f32] {
        self.ticket.output.logprobs.get(..self.read).unwrap_or_default()
    }

    /// If any were asked for, the likeliest tokens in the place of each, best first.
    pub fn alternatives(&self) -> &[Vec<(u32, f32)>] {
        self.ticket.output.alternatives.get(..self.read).unwrap_or_default()
    }

    /// With [`crate::Generate::logprobs`], the end token once the model has chosen one.
    pub fn ending(&self) -> Option<Ending> {
        let Output { end_token, logprobs, alternatives, .. } = &self.ticket.output;
        let (token, &logprob) = self.finish.and(*end_token).zip(logprobs.last())?;
        Some(Ending {
            token,
            logprob,
            alternatives: alternatives.last().cloned().unwrap_or_default(),
        })
    }

    /// How many tokens the prompt has.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// Why it ended, once it has, unless it failed.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// How many tokens were guessed ahead, and how many of those were right.
    pub fn guesses(&self) -> (usize, usize) {
        self.ticket.output.guesses
    }
}

impl Iterator for Stream {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_piece().map(|piece| piece.map(str::to_owned)).transpose()
    }
}
