//! Which tokens keep a text within a JSON schema or a regular expression, through llguidance.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use llguidance::{
    ParserFactory,
    api::TopLevelGrammar,
    toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use serde_json::{Value, json};

use crate::{Error, Result, Tokenizer};

/// Far above any schema that a model could follow.
const LONGEST_GRAMMAR: usize = 1 << 20;

/// The form that an output must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grammar {
    /// The text of a JSON schema. The output is on one line, with its keys in the schema's order.
    JsonSchema(Arc<str>),
    /// A regular expression, in the syntax of the `regex` crate, that the whole output matches.
    Regex(Arc<str>),
}

/// Compiles grammars for one vocabulary.
pub struct Grammars {
    factory: ParserFactory,
    /// A batch asks for the same one many times.
    latest: Mutex<Option<(Grammar, llguidance::Matcher)>>,
}

/// A text's way through a grammar.
pub struct Matcher {
    inner: llguidance::Matcher,
    end: u32,
}

struct Vocabulary {
    tokenizer: Tokenizer,
    trie: TokTrie,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encode = |text: &str| self.tokenizer.encode_continuation(text).unwrap_or_default();
        let ids = self.trie.tokenize_with_greedy_fallback(bytes, encode);
        // A normalizer may have changed the text.
        if self.trie.decode_raw(&ids) == bytes { ids } else { self.trie.greedy_tokenize(bytes) }
    }
}

fn failure(cause: impl ToString) -> Error {
    // Other lines draw the grammar that llguidance made of the user's.
    let cause = cause.to_string();
    let (first, rest) = cause.split_once('\n').unwrap_or((&cause, ""));
    let reason = rest.lines().find_map(|line| line.strip_prefix("error:"));
    Error::Grammar(first.replace(" regex parse error:", "") + reason.unwrap_or_default())
}

impl Grammars {
    /// Indexes the vocabulary of `tokenizer`.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        // An id past the vocabulary stands for whichever tokens end a generation.
        let end = tokenizer.vocab_size() as u32;
        let mut words: Vec<_> = (0..end).map(|id| tokenizer.token_bytes(id)).collect();
        words
            .iter_mut()
            .filter(|word| word.contains(&TokTrie::SPECIAL_TOKEN_MARKER))
            .for_each(Vec::clear);
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
        let vocabulary: TokEnv = Arc::new(Vocabulary { tokenizer: tokenizer.clone(), trie });
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(failure)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, latest: Mutex::new(None) })
    }

    /// A matcher at the start of `grammar`.
    pub fn start(&self, grammar: &Grammar) -> Result<Matcher> {
        let end = self.factory.tok_env().eos_token();
        let latest = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, compiled)) = latest().as_ref().filter(|latest| latest.0 == *grammar) {
            return Ok(Matcher { inner: compiled.deep_clone(), end });
        }
        // The compiler recurses along chains of references, of which it allows 50,000.
        const STACK_BYTES: usize = 1 << 30;
        let compile = || {
            Ok(llguidance::Matcher::new(Ok(self
                .factory
                .create_parser(grammar.lower()?)
                .map_err(failure)?)))
        };
        let inner = thread::scope(|scope| {
            let compiling = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, compile)
                .map_err(failure)?;
            compiling.join().unwrap_or_else(|_| Err(failure("the grammar could not be compiled")))
        })?;
        *latest() = Some((grammar.clone(), inner.deep_clone()));
        Ok(Matcher { inner, end })
    }
}

impl Grammar {
    fn lower(&self) -> Result<TopLevelGrammar> {
        let (Self::JsonSchema(text) | Self::Regex(text)) = self;
        if text.len() > LONGEST_GRAMMAR {
            return Err(failure(format!(
                "the grammar is past the limit of {LONGEST_GRAMMAR} bytes"
            )));
        }
        if let Self::Regex(pattern) = self {
            return Ok(TopLevelGrammar::from_regex(pattern));
        }
        let mut schema = match serde_json::from_str(text) {
            Ok(Value::Object(schema)) => schema,
            Ok(Value::Bool(true)) => Default::default(),
            Ok(_) => return Err(failure("a schema must be a JSON object")),
            Err(error) => return Err(failure(format!("the schema is not JSON: {error}"))),
        };
        // Free white space lets a small model write it for ever, and fixed white space is forced.
        let spacing =
            json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
        schema.entry("x-guidance").or_insert(spacing);
        Ok(TopLevelGrammar::from_json_schema(schema.into()))
    }
}

impl Matcher {
    /// Appends a bit for each id that may come next, and says whether the text may end here.
    pub fn allow(&mut self, allowed: &mut Vec<u32>) -> Result<bool> {
        let mut mask = self.inner.compute_mask_or_eos().map_err(failure)?;
        let may_end = mask.is_allowed(self.end);
        mask.disallow_token(self.end);
        allowed.extend(mask.as_slice());
        Ok(may_end)
    }

    /// Moves past `token`.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.inner.consume_token(token).map_err(failure)
    }

    /// Moves past up to `most` tokens that must come next, and returns them.
    pub fn take_forced(&mut self, most: usize) -> Result<Vec<u32>> {
        let mut forced =
            if self.inner.is_stopped() { Vec::new() } else { self.inner.compute_ff_tokens() };
        forced.truncate(most);
        if !forced.is_empty() {
            self.inner.consume_tokens(&forced).map_err(failure)?;
        }
        Ok(forced)
    }

    /// Whether the text matches, and nothing can follow it.
    pub fn is_complete(&self) -> bool {
        self.inner.is_stopped() && !self.inner.is_error()
    }
}
