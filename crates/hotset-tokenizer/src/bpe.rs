//! A byte-pair tokenizer's description, and building the `tokenizers` crate's encoder from it.

use std::collections::HashMap;

use hotset_format::TokenKind;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Error, Result, alphabet::Alphabet};

#[derive(Debug)]
pub(crate) struct Bpe {
    pub alphabet: Alphabet,
    /// By id.
    pub tokens: Vec<(String, TokenKind)>,
    pub merges: Merges,
    /// `tokenizer.json`'s entries of these names. The model lacks its vocabulary and merges.
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub model: Map<String, Value>,
    pub added_tokens: Vec<Value>,
    /// The ids that stand before and after a whole text.
    pub frame: [Vec<u32>; 2],
    /// Whether encoding puts a space before a text, which decoding must take off.
    pub space_prefix: bool,
    /// Whether a text's own first space must be doubled for that, as `pre_tokenizer` adds none there.
    pub doubles_first_space: bool,
}

#[derive(Debug)]
pub(crate) enum Merges {
    /// In order of rank: the merged text, and where its second part starts.
    Ranked(Vec<(String, usize)>),
    /// Any two tokens that spell a third merge, in the order of its score.
    Scored(Vec<f32>),
}

impl Merges {
    /// Reads a merge that is written as its two parts with a space between.
    pub fn join(mut pair: String) -> Result<(String, usize)> {
        let split =
            pair.find(' ').ok_or_else(|| Error::Tokenizer(format!("bad merge `{pair}`")))?;
        pair.remove(split);
        Ok((pair, split))
    }
}

/// An encoder over some or all of the vocabulary.
pub(crate) struct Encoder {
    inner: tokenizers::Tokenizer,
    /// The true id of each of its own.
    ids: Vec<u32>,
}

impl Encoder {
    /// With `literal`, the text of a special token is ordinary text.
    pub fn encode(&self, text: &str, literal: bool, out: &mut Vec<u32>) -> Result<()> {
        let options = tokenizers::EncodeOptions::no_specials().with_encode_special_tokens(literal);
        let mut tokens = Vec::new();
        self.inner.encode_into(text, &options, &mut tokens).map_err(Error::tokenizer)?;
        for token in tokens {
            let id = self.ids.get(u32::from(token) as usize);
            out.push(*id.ok_or_else(|| Error::tokenizer("an added token has no id"))?);
        }
        Ok(())
    }
}

impl Bpe {
    /// An encoder that is right for `text` alone, or with `None` for any text.
    ///
    /// Building tables for a whole vocabulary takes longer than a small model's whole answer.
    /// Only tokens that occur in a text can take part in encoding it, and they are few.
    pub fn encoder(&self, text: Option<&str>) -> Result<Encoder> {
        let text = text.filter(|text| self.leaves_alone(text));
        let fragments = text.map(|text| Fragments::new(&self.alphabet.spell(text)));
        let may_occur = |token: &str| {
            // A space may be put before any part of the text.
            let token = token.trim_start_matches(self.alphabet.space());
            fragments.as_ref().is_none_or(|all| token.chars().nth(1).is_none() || all.cover(token))
        };

        let (mut vocab, mut ids) = (HashMap::new(), Vec::new());
        for (id, (token, kind)) in (0..).zip(&self.tokens) {
            let wanted = match kind {
                TokenKind::Normal => may_occur(token),
                kind => *kind != TokenKind::Unused,
            };
            if wanted && !vocab.contains_key(token.as_str()) {
                vocab.insert(token.as_str(), ids.len());
                ids.push(id);
            }
        }
        let is_known =
            |(left, right): &(&str, &str)| vocab.contains_key(left) && vocab.contains_key(right);
        let merges: Vec<(&str, &str)> = match &self.merges {
            Merges::Ranked(merges) => {
                let usable = merges
                    .iter()
                    .filter(|(whole, _)| may_occur(whole) && vocab.contains_key(&**whole));
                usable.map(|(whole, split)| whole.split_at(*split)).filter(is_known).collect()
            }
            Merges::Scored(scores) => {
                let score = |id: u32| scores.get(id as usize).copied().unwrap_or(0.0);
                let mut ranked = ids.clone();
                ranked.retain(|&id| self.tokens[id as usize].1 == TokenKind::Normal);
                ranked.sort_by(|a, b| score(*b).total_cmp(&score(*a)));
                let wholes = ranked.iter().map(|&id| self.tokens[id as usize].0.as_str());
                let splits = wholes.flat_map(|whole| {
                    whole.char_indices().skip(1).map(|(at, _)| whole.split_at(at))
                });
                splits.filter(is_known).collect()
            }
        };

        #[derive(Serialize)]
        struct Model<'a> {
            #[serde(flatten)]
            options: &'a Map<String, Value>,
            vocab: &'a HashMap<&'a str, usize>,
            merges: Vec<(&'a str, &'a str)>,
        }
        let model = Model { options: &self.model, vocab: &vocab, merges };
        let model = serde_json::to_string(&model).map_err(Error::tokenizer)?;
        let inner = tokenizers::from_str(&self.json_around(&model)).map_err(Error::tokenizer)?;
        Ok(Encoder { inner, ids })
    }

    /// A `tokenizer.json` with this tokenizer's splitting, and `model`.
    pub fn json_around(&self, model: &str) -> String {
        format!(
            r#"{{"version":"1.0","added_tokens":{},"normalizer":{},"pre_tokenizer":{},"model":{model}}}"#,
            json!(self.added_tokens),
            self.normalizer,
            self.pre_tokenizer
        )
    }

    /// Whether the model sees `text` as it is, but for how spaces are spelled.
    fn leaves_alone(&self, text: &str) -> bool {
        let space = self.alphabet.space().to_string();
        let normalizes_nothing = steps(&self.normalizer).all(|step| match step["type"].as_str() {
            Some("NFC") => text.is_ascii(),
            Some("Prepend") => step["prepend"] == space,
            Some("Replace") => step["pattern"]["String"] == " " && step["content"] == space,
            _ => false,
        });
        let is_unset = |key| self.model.get(key).and_then(Value::as_str).is_none_or(str::is_empty);
        normalizes_nothing
            && is_unset("continuing_subword_prefix")
            && is_unset("end_of_word_suffix")
    }
}

/// Whether an added token is one like `<｜User｜>`. DeepSeek's files do not call these special, which
/// would let a message start a turn.
pub(crate) fn is_deepseek_marker(token: &str) -> bool {
    token.starts_with("<｜") && token.ends_with("｜>")
}

/// The steps of a `tokenizer.json` component, which may be null, one step, or a sequence.
pub(crate) fn steps(component: &Value) -> impl Iterator<Item = &Value> {
    let keys = ["normalizers", "pretokenizers", "processors", "decoders"];
    let sequence = keys.into_iter().find_map(|key| component[key].as_array());
    sequence
        .map_or(std::slice::from_ref(component), Vec::as_slice)
        .iter()
        .filter(|step| !step.is_null())
}

/// The runs of two and three bytes in a text, hashed: a token with any other is not in it.
struct Fragments(Vec<bool>);

impl Fragments {
    const BITS: u32 = 16;

    fn new(text: &str) -> Self {
        let mut seen = vec![false; 1 << Self::BITS];
        Self::hashes(text).for_each(|hash| seen[hash] = true);
        Self(seen)
    }

    fn cover(&self, token: &str) -> bool {
        Self::hashes(token).all(|hash| self.0[hash])
    }

    fn hashes(text: &str) -> impl Iterator<Item = usize> {
        let runs = text.as_bytes().windows(3).chain(text.as_bytes().windows(2));
        let packed = runs.map(|run| run.iter().fold(1, |word, &byte| word << 8 | u32::from(byte)));
        packed.map(|word| (word.wrapping_mul(0x9e37_79b9) >> (32 - Self::BITS)) as usize)
    }
}
