//! A run of tokens, and the cache of those that have been through the model.

use crate::{
    Error, Result,
    buffer::Buffer,
    cache::{Cache, CacheShape},
    pass::Request,
};

/// Owns one KV cache. Tokens are pushed at once, and computed when an engine next needs them.
#[derive(Debug)]
pub struct Sequence {
    pub(crate) cache: Cache,
    /// What the next pass is to do with it.
    pub(crate) request: Request,
    tokens: Buffer<u32>,
    len: usize,
    computed: usize,
    /// The most that have been computed since the cache was last empty.
    furthest: usize,
    /// For each id, one more than its first position, or zero.
    first_seen: Buffer<u32>,
    /// The model's own context, which may be longer than the plan's.
    limit: usize,
}

impl Sequence {
    pub(crate) fn new(
        shape: CacheShape,
        vocab: usize,
        context: usize,
        limit: usize,
    ) -> Result<Self> {
        let (tokens, first_seen) = (Buffer::new(context)?, Buffer::new(vocab)?);
        Ok(Self {
            cache: Cache::new(shape)?,
            request: Request::NONE,
            tokens,
            len: 0,
            computed: 0,
            furthest: 0,
            first_seen,
            limit,
        })
    }

    /// Every token so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[..self.len]
    }

    /// How many more tokens fit the context.
    pub fn room(&self) -> usize {
        self.tokens.len() - self.len
    }

    /// Appends `tokens`, or on an error leaves the sequence as it was.
    pub fn push(&mut self, tokens: &[u32]) -> Result<()> {
        let (context, vocab) = (self.tokens.len(), self.first_seen.len());
        if tokens.len() > self.room() {
            return Err(Error::ContextExceeded {
                tokens: self.len + tokens.len(),
                context,
                limit: self.limit,
            });
        }
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocab) {
            return Err(Error::UnknownToken { token, vocab });
        }
        for &token in tokens {
            self.tokens[self.len] = token;
            self.len += 1;
            if self.first_seen[token as usize] == 0 {
                self.first_seen[token as usize] = self.len as u32;
            }
        }
        Ok(())
    }

    /// Forgets every token after the first `len`.
    pub fn rewind(&mut self, len: usize) {
        for position in len..self.len {
            let first = &mut self.first_seen[self.tokens[position] as usize];
            if *first as usize > len {
                *first = 0;
            }
        }
        self.len = self.len.min(len);
        self.recompute_from(len);
    }

    /// Makes the tokens `tokens`, keeping the work done on the part that they already start with.
    pub fn assign(&mut self, tokens: &[u32]) -> Result<()> {
        let same = self.tokens().iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.rewind(same);
        self.push(&tokens[same..])
    }

    /// An independent copy.
    pub fn fork(&self) -> Result<Self> {
        let (tokens, first_seen) =
            (Buffer::new(self.tokens.len())?, Buffer::new(self.first_seen.len())?);
        let mut copy =
            Self { cache: self.cache.fork(self.computed)?, tokens, first_seen, len: 0, ..*self };
        copy.push(self.tokens())?;
        Ok(copy)
    }

    /// How many tokens have been through the model.
    pub(crate) fn computed(&self) -> usize {
        self.computed
    }

    pub(crate) fn pending(&self) -> usize {
        self.len - self.computed
    }

    pub(crate) fn advance(&mut self, count: usize) {
        self.computed += count;
        self.furthest = self.furthest.max(self.computed);
    }

    /// Makes `position` pending again. A convolution that has forgotten it starts over.
    pub(crate) fn recompute_from(&mut self, position: usize) {
        self.computed = self.computed.min(position);
        if self.computed == 0 || !self.cache.shape.can_rewind(self.furthest, self.computed) {
            (self.computed, self.furthest) = (0, 0);
        }
    }

    /// Whether `token` occurs at or before `position`.
    #[inline]
    pub(crate) fn has_seen(&self, token: u32, position: usize) -> bool {
        (1..=position + 1).contains(&(self.first_seen[token as usize] as usize))
    }
}
