//! A model's tokenizer.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering},
};

use aho_corasick::AhoCorasick;
use hotset_format::{TextSpec, TokenKind, TokenizerData};

use crate::{
    Error, Result, TextStream,
    bpe::{Bpe, Encoder},
    gguf, json,
};

/// Encoders for this many single texts take about as long to build as one for any text.
const ONE_OFF_TEXTS: usize = 16;

/// Turns text into token ids and back. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub bpe: Bpe,
    /// Without its tokenizer.
    pub text: TextSpec,
    /// Finds the text of special tokens.
    pub special: OnceLock<Result<AhoCorasick>>,
    whole: OnceLock<Result<Arc<Encoder>>>,
    texts_encoded: AtomicUsize,
}

impl Tokenizer {
    /// Reads the tokenizer of `text`.
    pub fn new(mut text: TextSpec) -> Result<Self> {
        let bpe = match text.tokenizer.take().ok_or(Error::Missing)? {
            TokenizerData::Json(json) => json::read(&json)?,
            TokenizerData::Vocabulary(vocabulary) => gguf::read(vocabulary)?,
        };
        Ok(Self(Arc::new(Inner {
            bpe,
            text,
            special: OnceLock::new(),
            whole: OnceLock::new(),
            texts_encoded: 0.into(),
        })))
    }

    /// `text` with its tokenizer in the form that GGUF stores.
    pub fn for_gguf(mut text: TextSpec) -> Result<TextSpec> {
        if let Some(TokenizerData::Json(json)) = &text.tokenizer {
            text.tokenizer = Some(TokenizerData::Vocabulary(gguf::write(&json::read(json)?, json)));
        }
        Ok(text)
    }

    /// The ids of `text`. With `framed`, they include the BOS and EOS that the tokenizer adds.
    ///
    /// As in `transformers`, the text of a special token becomes that token. For text that must
    /// not do so, see [`Self::encode_chat`].
    pub fn encode(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        let [prefix, suffix] =
            self.0.bpe.frame.each_ref().map(|ids| if framed { &ids[..] } else { &[] });
        let mut ids = prefix.to_vec();
        let doubled =
            (self.0.bpe.doubles_first_space && text.starts_with(' ')).then(|| format!(" {text}"));
        let text = doubled.as_deref().unwrap_or(text);
        self.encoder_for(text)?.encode(text, false, &mut ids)?;
        ids.extend(suffix);
        Ok(ids)
    }

    /// The ids of `text` where it follows other text: no space is put before it, and the text of a
    /// special token is ordinary text.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        // The added space goes before a character that merges with nothing.
        let lead = if self.0.bpe.space_prefix { "\u{2}" } else { "" };
        let (led, mut ids) = (format!("{lead}{text}"), Vec::new());
        let encoder = self.encoder_for(&led)?;
        encoder.encode(lead, true, &mut ids)?;
        let lead_len = ids.len();
        encoder.encode(&led, true, &mut ids)?;
        Ok(ids.split_off(ids.len().min(2 * lead_len)))
    }

    /// Builds the tables for any text now, so that no later call waits for them. Otherwise the
    /// first few texts each get small tables, which suits a program that is soon over.
    pub fn prepare(&self) -> Result<()> {
        self.whole_encoder().map(drop)
    }

    fn whole_encoder(&self) -> Result<Arc<Encoder>> {
        self.0.whole.get_or_init(|| self.0.bpe.encoder(None).map(Arc::new)).clone()
    }

    pub(crate) fn encoder_for(&self, text: &str) -> Result<Arc<Encoder>> {
        let Inner { bpe, whole, texts_encoded, .. } = &*self.0;
        if whole.get().is_none() && texts_encoded.fetch_add(1, Ordering::Relaxed) < ONE_OFF_TEXTS {
            return bpe.encoder(Some(text)).map(Arc::new);
        }
        self.whole_encoder()
    }

    /// The bytes that `id` stands for, which may be part of a character. A special token has none.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let (bpe, mut bytes) = (&self.0.bpe, Vec::new());
        bpe.tokens
            .get(id as usize)
            .into_iter()
            .for_each(|token| bpe.alphabet.read(token, &mut bytes));
        bytes
    }

    /// How the vocabulary writes `id`, such as `Ġthe` or `<|im_end|>`.
    pub fn token_name(&self, id: u32) -> Option<&str> {
        self.0.bpe.tokens.get(id as usize).map(|token| token.0.as_str())
    }

    /// The text of `ids`. Special tokens, and ids that the vocabulary lacks, have none.
    pub fn decode(&self, ids: &[u32]) -> String {
        TextStream::new(self, &[], &[]).decode(ids)
    }

    /// The same for ids that start a text only if they start with the tokenizer's BOS. Others
    /// continue one, so the space that they start with is their own.
    pub fn decode_framed(&self, ids: &[u32]) -> String {
        let stream = TextStream::new(self, &[], &[]);
        if ids.starts_with(&self.0.bpe.frame[0]) { stream } else { stream.keeping_first_space() }
            .decode(ids)
    }

    /// How many ids the vocabulary spans. A model's head may have padding rows beyond them.
    pub fn vocab_size(&self) -> usize {
        let tokens = &self.0.bpe.tokens;
        tokens.iter().rposition(|token| token.1 != TokenKind::Unused).map_or(0, |last| last + 1)
    }

    /// The first id that stands for different text in `other`, if there is one.
    pub fn first_difference(&self, other: &Self) -> Option<usize> {
        let differ = |(a, b): (&(String, TokenKind), &(String, TokenKind))| {
            a.0 != b.0 && (a.1 == TokenKind::Normal && b.1 == TokenKind::Normal)
        };
        self.0.bpe.tokens.iter().zip(&other.0.bpe.tokens).position(differ)
    }

    /// The id of the special token that the tokenizer's config calls `name`, such as `eos_token`.
    pub fn named_token(&self, name: &str) -> Option<u32> {
        let text = self.0.text.named_tokens.get(name)?;
        self.0.bpe.tokens.iter().position(|token| token.0 == *text).map(|id| id as u32)
    }
}
