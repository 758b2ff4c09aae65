//! A running generation, as text.

use std::sync::Arc;

use hotset_runtime::Generation;
use hotset_tokenizer::TextStream;

use crate::{Completion, Error, Finish, Model, Result, Sequence};

/// Yields text as it is generated. The work happens on the thread that reads it, so dropping it
/// cancels.
pub struct Stream {
    model: Model,
    generation: Generation,
    reader: Reader,
    piece: String,
}

/// Turns one generation's tokens into text.
struct Reader {
    /// Absent for a model without a tokenizer.
    text: Option<TextStream>,
    tokens: Vec<u32>,
    prompt_tokens: usize,
    finish: Option<Finish>,
}

impl Reader {
    /// Appends to `out` the text of the next computed token, or at the end what was held back.
    /// Returns false if there is nothing to do until more is computed.
    fn read(&mut self, generation: &mut Generation, out: &mut String) -> bool {
        if self.finish.is_some() {
            return false;
        }
        let Some(token) = generation.take_token() else {
            self.finish = generation.finish();
            out.extend(
                self.text.as_mut().filter(|_| self.finish.is_some()).map(TextStream::finish),
            );
            return self.finish.is_some();
        };
        self.tokens.push(token);
        if let Some(text) = &mut self.text {
            out.push_str(text.push(token));
            self.finish = text.stopped().then_some(Finish::Stop);
        }
        true
    }
}

impl Stream {
    pub(crate) fn new(
        model: Model,
        generation: Generation,
        text: Option<TextStream>,
        prompt_tokens: usize,
    ) -> Self {
        let tokens = Vec::with_capacity(generation.tokens_left().min(1 << 16));
        let reader = Reader { text, tokens, prompt_tokens, finish: None };
        Self { model, generation, reader, piece: String::with_capacity(256) }
    }

    /// The next piece of text, which is never empty. Unlike the iterator, this allocates nothing.
    pub fn next_piece(&mut self) -> Result<Option<&str>> {
        self.piece.clear();
        while self.piece.is_empty() && self.reader.finish.is_none() {
            if !self.reader.read(&mut self.generation, &mut self.piece) {
                let advanced =
                    self.model.engine().advance(std::slice::from_mut(&mut self.generation));
                advanced.inspect_err(|_| self.reader.finish = Some(Finish::Stop))?;
            }
        }
        Ok(Some(self.piece.as_str()).filter(|piece| !piece.is_empty()))
    }

    /// The new tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.reader.tokens
    }

    /// How many tokens the prompt has.
    pub fn prompt_tokens(&self) -> usize {
        self.reader.prompt_tokens
    }

    /// Why it ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.reader.finish
    }

    /// How many tokens were guessed ahead, and how many of those were right.
    pub fn guesses(&self) -> (usize, usize) {
        self.generation.guesses()
    }

    /// The prompt and the new tokens with their KV cache, for [`crate::Generate::reuse`].
    pub fn into_sequence(self) -> Sequence {
        Sequence { model: self.model, inner: self.generation.into_sequence() }
    }
}

impl Iterator for Stream {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_piece().map(|piece| piece.map(str::to_owned)).transpose()
    }
}

/// Runs `streams` in a batch, starting another whenever one ends.
pub(crate) fn complete_all(
    mut streams: impl Iterator<Item = Result<Stream>>,
) -> Result<Vec<Completion>> {
    /// Past this many, a pass is bound by arithmetic and more only take KV memory.
    const AT_ONCE: usize = 32;
    let (mut generations, mut readers, mut completions) = (Vec::new(), Vec::new(), Vec::new());
    let mut shared: Option<Model> = None;
    loop {
        for stream in streams.by_ref().take(AT_ONCE - generations.len()) {
            let Stream { model, generation, reader, .. } = stream?;
            if !Arc::ptr_eq(&shared.get_or_insert_with(|| model.clone()).0, &model.0) {
                return Err(Error::invalid("generations that run together must be of one model"));
            }
            let (text, tokens, prompt_tokens) = (String::new(), Vec::new(), reader.prompt_tokens);
            generations.push(generation);
            readers.push((completions.len(), reader));
            completions.push(Completion { text, tokens, prompt_tokens, finish: Finish::Length });
        }
        let Some(model) = shared.as_ref().filter(|_| !generations.is_empty()) else {
            return Ok(completions);
        };
        model.engine().advance(&mut generations)?;
        for at in (0..generations.len()).rev() {
            let (index, reader) = &mut readers[at];
            let completion = &mut completions[*index];
            while reader.read(&mut generations[at], &mut completion.text) {}
            if let Some(finish) = reader.finish {
                (completion.tokens, completion.finish) = (readers.remove(at).1.tokens, finish);
                generations.remove(at);
            }
        }
    }
}
