//! GGUF's vocabularies, which name their splitting where `tokenizer.json` spells it out.

use std::collections::HashMap;

use hotset_format::{TokenKind, TokenizerJson, Vocabulary, VocabularyKind, limits};
use serde_json::{Map, Value, json};

use crate::{
    Error, Result,
    alphabet::Alphabet,
    bpe::{Bpe, Merges},
};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// How a byte-level family splits text before merging.
struct Splitting {
    /// llama.cpp's names for it. The first is the one that is written.
    names: &'static [&'static str],
    pattern: &'static str,
    lone_digits: bool,
    composes: bool,
    /// Whether a word that is a token is taken whole, without merging.
    whole_words: bool,
}

const fn splitting(names: &'static [&'static str], pattern: &'static str) -> Splitting {
    Splitting { names, pattern, lone_digits: false, composes: false, whole_words: false }
}

const SPLITTINGS: [Splitting; 8] = [
    splitting(&["gpt-2", "phi-2", "granite-docling"], GPT2),
    Splitting { composes: true, ..splitting(&["olmo", "mpt"], GPT2) },
    Splitting { lone_digits: true, ..splitting(&["smollm", "starcoder", "refact"], GPT2) },
    Splitting {
        whole_words: true,
        ..splitting(&["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"], LLAMA3)
    },
    splitting(&["dbrx", "smaug-bpe"], LLAMA3),
    Splitting { composes: true, ..splitting(&["qwen2", "deepseek-r1-qwen"], QWEN2) },
    Splitting { whole_words: true, ..splitting(&["tekken"], TEKKEN) },
    splitting(&["gpt-4o"], GPT4O),
];

impl Splitting {
    fn apply(&self, bpe: &mut Bpe) {
        let bytes = |regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": regex});
        let digits = self.lone_digits.then(|| json!({"type": "Digits", "individual_digits": true}));
        let split = (self.pattern != GPT2).then(|| {
            json!({"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": false})
        });
        bpe.pre_tokenizer = match digits.or(split) {
            Some(first) => {
                json!({"type": "Sequence", "pretokenizers": [first, bytes(self.pattern == GPT2)]})
            }
            None => bytes(true),
        };
        bpe.normalizer = if self.composes { json!({"type": "NFC"}) } else { Value::Null };
        bpe.model.insert("ignore_merges".into(), self.whole_words.into());
    }
}

fn blank(alphabet: Alphabet) -> Bpe {
    Bpe {
        alphabet,
        tokens: Vec::new(),
        merges: Merges::Ranked(Vec::new()),
        normalizer: Value::Null,
        pre_tokenizer: Value::Null,
        model: Map::from_iter([("type".into(), "BPE".into())]),
        added_tokens: Vec::new(),
        frame: Default::default(),
        space_prefix: false,
        doubles_first_space: false,
    }
}

pub(crate) fn read(vocabulary: Vocabulary) -> Result<Bpe> {
    let Vocabulary { kind, tokens, prefix, suffix, json } = vocabulary;
    if let Some(json) = json {
        return crate::json::read(&json);
    }
    let takes_spaces =
        matches!(kind, VocabularyKind::SentencePiece { markers_take_spaces: true, .. });
    let mut bpe = blank(Alphabet::Bytes);
    match kind {
        VocabularyKind::BytePair { merges, pre_tokenizer } => {
            let named =
                SPLITTINGS.iter().find(|known| known.names.contains(&pre_tokenizer.as_str()));
            let unknown = || {
                Error::Tokenizer(format!(
                    "its pre-tokenizer, `{pre_tokenizer}`, is not supported; use the model's checkpoint"
                ))
            };
            named.ok_or_else(unknown)?.apply(&mut bpe);
            bpe.merges =
                Merges::Ranked(merges.into_iter().map(Merges::join).collect::<Result<_>>()?);
        }
        VocabularyKind::SentencePiece { scores, space_prefix, .. } => {
            if tokens.iter().any(|token| token.0.len() > limits::PIECE_BYTES) {
                return Err(Error::Tokenizer(format!(
                    "a token is past the limit of {} bytes",
                    limits::PIECE_BYTES
                )));
            }
            let prepend = space_prefix.then(|| json!({"type": "Prepend", "prepend": "\u{2581}"}));
            let replace =
                json!({"type": "Replace", "pattern": {"String": " "}, "content": "\u{2581}"});
            let normalizers: Vec<Value> = prepend.into_iter().chain([replace]).collect();
            let unknown = tokens.iter().find(|token| token.1 == TokenKind::Unknown);
            let bytes = tokens.iter().filter(|token| token.1 == TokenKind::Byte).count();
            bpe.normalizer = json!({"type": "Sequence", "normalizers": normalizers});
            bpe.model.insert("byte_fallback".into(), (bytes == 256).into());
            bpe.model.insert("unk_token".into(), json!(unknown.map(|token| &token.0)));
            (bpe.alphabet, bpe.merges) = (Alphabet::Pieces, Merges::Scored(scores));
            bpe.space_prefix = space_prefix;
        }
    }
    for (id, (token, kind)) in tokens.iter().enumerate() {
        if matches!(kind, TokenKind::Control | TokenKind::Unknown | TokenKind::UserDefined) {
            let rstrip = takes_spaces && !matches!(&**token, "<unk>" | "<s>" | "<|endoftext|>");
            bpe.added_tokens.push(json!({
                "id": id, "content": token, "special": *kind != TokenKind::UserDefined,
                "single_word": false, "lstrip": false, "rstrip": rstrip, "normalized": false,
            }));
        }
    }
    Ok(Bpe { tokens, frame: [prefix, suffix].map(Vec::from_iter), ..bpe })
}

/// The nearest that GGUF has to a tokenizer that was read from `json`. Where that is not exact,
/// the JSON goes with it.
pub(crate) fn write(bpe: &Bpe, json: &TokenizerJson) -> Vocabulary {
    let merges = match &bpe.merges {
        Merges::Ranked(merges) => merges.as_slice(),
        Merges::Scored(_) => &[],
    };
    let named = SPLITTINGS.iter().find(|known| {
        let mut candidate = blank(Alphabet::Bytes);
        known.apply(&mut candidate);
        behaviour(&candidate) == behaviour(bpe)
    });
    let kind = match bpe.alphabet {
        Alphabet::Bytes => VocabularyKind::BytePair {
            merges: merges
                .iter()
                .map(|(whole, at)| format!("{} {}", &whole[..*at], &whole[*at..]))
                .collect(),
            pre_tokenizer: named.unwrap_or(&SPLITTINGS[0]).names[0].to_owned(),
        },
        Alphabet::Pieces => {
            let ranks: HashMap<&str, usize> =
                merges.iter().enumerate().rev().map(|(rank, m)| (&*m.0, rank)).collect();
            let score = |token: &str| -(*ranks.get(token).unwrap_or(&merges.len()) as f32);
            let scores = bpe.tokens.iter().map(|token| score(&token.0)).collect();
            let markers_take_spaces = bpe
                .added_tokens
                .iter()
                .any(|token| token["content"] == "<|end|>" && token["rstrip"] == true);
            VocabularyKind::SentencePiece {
                scores,
                space_prefix: bpe.space_prefix,
                markers_take_spaces,
            }
        }
    };
    let strips =
        |token: &Value| ["lstrip", "rstrip", "single_word"].iter().any(|key| token[key] == true);
    let exact = named.is_some()
        && !bpe.added_tokens.iter().any(strips)
        && bpe.frame.iter().all(|ids| ids.len() < 2);
    // These are matched in the text as it is written, before its spaces are spelled.
    let matched_as = |(token, kind): &(String, TokenKind)| match (kind, bpe.alphabet) {
        (TokenKind::UserDefined, Alphabet::Pieces) => (token.replace('\u{2581}', " "), *kind),
        _ => (token.clone(), *kind),
    };
    let [prefix, suffix] = bpe.frame.each_ref().map(|ids| ids.first().copied());
    Vocabulary {
        kind,
        tokens: bpe.tokens.iter().map(matched_as).collect(),
        prefix,
        suffix,
        json: (!exact).then(|| json.to_owned()),
    }
}

/// What decides the splitting, in the one spelling that `tokenizers` reduces all others to.
fn behaviour(bpe: &Bpe) -> Option<(Value, Value, bool)> {
    let json = bpe.json_around(r#"{"type":"BPE","vocab":{},"merges":[]}"#);
    let mut canonical: Value =
        serde_json::from_str(&tokenizers::canonicalize_str(&json).ok()?).ok()?;
    let whole_words = bpe.model.get("ignore_merges").is_some_and(|flag| flag == true);
    Some((canonical["normalizer"].take(), canonical["pre_tokenizer"].take(), whole_words))
}
