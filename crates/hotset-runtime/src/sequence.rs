//! A run of tokens, and the cache of those that have been through the model.

use hotset_format::ModelSpec;
use hotset_plan::Plan;

use crate::{
    Error, Result,
    buffer::Buffer,
    cache::{Cache, CacheShape},
    pass::{Request, Want},
    ranking::penalize,
};

/// What all of one engine's sequences have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub cache: CacheShape,
    pub vocab: usize,
    context: usize,
    /// The model's own context, which may be longer than the plan's.
    limit: usize,
}

impl Shape {
    pub fn new(spec: &ModelSpec, plan: &Plan) -> Self {
        Self {
            cache: CacheShape::new(spec, plan),
            vocab: spec.vocab,
            context: plan.context,
            limit: spec.context,
        }
    }

    /// Refuses a sequence of `len` tokens, if that is past the context.
    pub fn check_len(&self, len: usize) -> Result<()> {
        let Self { context, limit, .. } = *self;
        if len > context {
            Err(Error::ContextExceeded { tokens: len, context, limit })
        } else {
            Ok(())
        }
    }

    /// Refuses `tokens` that cannot follow `before` others.
    pub fn check(&self, before: usize, tokens: &[u32]) -> Result<()> {
        self.check_len(before + tokens.len())?;
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(&token) => Err(Error::UnknownToken { token, vocab: self.vocab }),
            None => Ok(()),
        }
    }
}

/// Owns one KV cache. Tokens are pushed at once, and computed when an engine next needs them.
#[derive(Debug)]
pub struct Sequence {
    pub(crate) shape: Shape,
    pub(crate) cache: Cache,
    /// What the next pass is to do with it.
    pub(crate) request: Request,
    /// A bit for each id that may come next; empty if any may.
    pub(crate) allowed: Vec<u32>,
    /// The first position that was computed as decoding, which the CPU may take from a GPU. Their
    /// roundings differ, so a prompt never carries on from there.
    pub(crate) decoded_from: Option<usize>,
    tokens: Buffer<u32>,
    len: usize,
    computed: usize,
    /// The most that have been computed since the cache was last empty.
    furthest: usize,
    /// The most that ever were, whose memory it still has.
    touched: usize,
    /// For each id, one more than its first position, or zero.
    first_seen: Buffer<u32>,
}

impl Sequence {
    pub(crate) fn new(shape: Shape) -> Result<Self> {
        Ok(Self {
            cache: Cache::new(shape.cache)?,
            request: Request::NONE,
            allowed: Vec::new(),
            decoded_from: None,
            tokens: Buffer::new(shape.context)?,
            len: 0,
            computed: 0,
            furthest: 0,
            touched: 0,
            first_seen: Buffer::new(shape.vocab)?,
            shape,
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
        self.shape.check(self.len, tokens)?;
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
        let same = self.common_len(tokens);
        self.rewind(same);
        self.push(&tokens[same..])
    }

    /// An independent copy.
    pub fn fork(&self) -> Result<Self> {
        let mut copy = Self::new(self.shape)?;
        copy.push(self.tokens())?;
        copy.copy_start(self, self.computed);
        copy.decoded_from = self.decoded_from;
        Ok(copy)
    }

    /// How many of `tokens` it starts with.
    pub(crate) fn common_len(&self, tokens: &[u32]) -> usize {
        self.tokens().iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }

    /// How many of `tokens` it has computed, and can carry on from.
    pub(crate) fn reusable_len(&self, tokens: &[u32]) -> usize {
        let len =
            self.common_len(tokens).min(self.computed).min(self.decoded_from.unwrap_or(usize::MAX));
        if self.shape.cache.can_rewind(self.furthest, len) { len } else { 0 }
    }

    /// Takes the work on its first `len` tokens from `source`, which can reuse that many of them.
    /// Where a GPU has no room for that now, they stay pending.
    pub(crate) fn copy_start(&mut self, source: &Self, len: usize) {
        if self.cache.copy_from(&source.cache, len) {
            (self.computed, self.furthest, self.touched) =
                (len, source.furthest, self.touched.max(len));
        }
    }

    /// The memory that its cache takes once its tokens are computed.
    pub(crate) fn cache_bytes(&self) -> usize {
        self.shape.cache.resident_bytes(self.touched.max(self.len))
    }

    /// What its cache's memory grows by on the way to position `end`.
    pub(crate) fn growth(&self, end: usize) -> u64 {
        let bytes = |positions| self.shape.cache.ram_bytes(positions);
        bytes(end).saturating_sub(if self.touched > 0 { bytes(self.touched) } else { 0 }) as u64
    }

    /// Gives its cache's memory back, and makes every token pending again.
    pub(crate) fn release(&mut self) -> Result<()> {
        if self.touched > 0 {
            self.cache = Cache::new(self.shape.cache)?;
            (self.computed, self.furthest, self.touched) = (0, 0, 0);
        }
        Ok(())
    }

    pub(crate) fn set_allowed(&mut self, token: u32, allowed: bool) {
        let (word, bit) = (token as usize / 32, token % 32);
        self.allowed.resize(self.shape.vocab.div_ceil(32), 0);
        if let Some(word) = self.allowed.get_mut(word) {
            *word = *word & !(1 << bit) | u32::from(allowed) << bit;
        }
    }

    /// Whether only some tokens are allowed next.
    #[inline]
    pub(crate) fn is_masked(&self) -> bool {
        !self.allowed.is_empty()
    }

    /// Sets to minus infinity the logits, from tile-aligned id `first` on, that are not allowed.
    #[inline]
    pub(crate) fn mask(&self, first: usize, logits: &mut [f32]) {
        if !self.is_masked() {
            return;
        }
        for (start, logits) in (first..).step_by(16).zip(logits.chunks_mut(16)) {
            let bits = self.allowed.get(start / 32).map_or(0, |word| (word >> (start % 32)) as u16);
            if bits == 0 {
                logits.fill(f32::NEG_INFINITY);
                continue;
            }
            let mut barred = !bits;
            while let Some(logit) = logits.get_mut(barred.trailing_zeros() as usize) {
                *logit = f32::NEG_INFINITY;
                barred &= barred - 1;
            }
        }
    }

    /// How many tokens have been through the model.
    pub(crate) fn computed(&self) -> usize {
        self.computed
    }

    /// Whether its next position is one that the CPU takes from a GPU.
    pub(crate) fn is_decoding(&self) -> bool {
        self.decoded_from.is_some_and(|first| self.computed >= first)
    }

    pub(crate) fn pending(&self) -> usize {
        self.len - self.computed
    }

    pub(crate) fn advance(&mut self, count: usize) {
        self.computed += count;
        self.furthest = self.furthest.max(self.computed);
        self.touched = self.touched.max(self.computed);
    }

    /// Keeps the work on its first `len` positions, as far as a prompt can carry on from it.
    pub(crate) fn keep_prompt(&mut self, len: usize) {
        let decoded_from = self.decoded_from.take();
        self.recompute_from(len.min(decoded_from.unwrap_or(len)));
    }

    /// Makes `position` pending again. A convolution that has forgotten it starts over.
    pub(crate) fn recompute_from(&mut self, position: usize) {
        self.computed = self.computed.min(position);
        if self.computed == 0 || !self.cache.shape.can_rewind(self.furthest, self.computed) {
            (self.computed, self.furthest) = (0, 0);
        }
    }

    /// Applies any repeat penalty of its request to a logit that follows `position`.
    #[inline]
    pub(crate) fn penalty_at(&self, position: usize) -> impl Fn(u32, f32) -> f32 {
        move |token, logit| match self.request.want {
            Want::Best { penalty, .. } if penalty != 1.0 && self.has_seen(token, position) => {
                penalize(logit, penalty)
            }
            _ => logit,
        }
    }

    /// Whether `token` occurs at or before `position`.
    #[inline]
    pub(crate) fn has_seen(&self, token: u32, position: usize) -> bool {
        (1..=position + 1).contains(&(self.first_seen[token as usize] as usize))
    }
}
