//! GGUF's vocabularies, which name their splitting where `tokenizer.json` spells it out.

use std::collections::HashMap;

use hotset_format::{TokenKind, TokenizerJson, Vocabulary, VocabularyKind, limits};
use serde_json::{Map, Value, json};

use crate::{
    Error, Result,
    alphabet::Alphabet,
    bpe::{Bpe, Merges, is_deepseek_marker, steps},
};

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

// An export finds its name by comparing patterns, so these are the checkpoints' to the character:
// their line breaks are literal, and Unicode normalization would change some of the escaped letters.
const CJK: &str = "[一-龥\u{800}-一가-\u{d7ff}]+";
const DEEPSEEK_LLM: &[&str] = &[
    "[\r\n]",
    "\\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-\u{1f7d}ᾀ-ᾴᾶ-ᾼ\u{1fbe}ῂ-ῄῆ-ῌῐ-\u{1fd3}ῖ-\u{1fdb}ῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤ\u{2126}ℨ\u{212a}-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+",
    "\\s?[!-/:-~！-／：-\u{ff5e}‘-‟\u{3000}-。]+",
    r"\s+$",
    CJK,
];
const DEEPSEEK_CODER: &[&str] = &["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK];
const DEEPSEEK_V3: &[&str] = &[
    r"\p{N}{1,3}",
    "[一-龥\u{3040}-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
];

/// How a byte-level family splits text before merging.
struct Splitting {
    /// llama.cpp's names for it. The first is the one that is written.
    names: &'static [&'static str],
    /// Each splits the pieces of the one before. With none, GPT-2's pattern applies.
    patterns: &'static [&'static str],
    lone_digits: bool,
    composes: bool,
    /// Whether a word that is a token is taken whole, without merging.
    whole_words: bool,
}

const fn splitting(names: &'static [&'static str], patterns: &'static [&'static str]) -> Splitting {
    Splitting { names, patterns, lone_digits: false, composes: false, whole_words: false }
}

const SPLITTINGS: [Splitting; 11] = [
    splitting(&["gpt-2", "phi-2", "granite-docling"], &[]),
    Splitting { composes: true, ..splitting(&["olmo", "mpt"], &[]) },
    Splitting { lone_digits: true, ..splitting(&["smollm", "starcoder", "refact"], &[]) },
    Splitting {
        whole_words: true,
        ..splitting(&["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"], &[LLAMA3])
    },
    splitting(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    Splitting { composes: true, ..splitting(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    Splitting { whole_words: true, ..splitting(&["tekken"], &[TEKKEN]) },
    splitting(&["gpt-4o"], &[GPT4O]),
    Splitting { lone_digits: true, ..splitting(&["deepseek-llm"], DEEPSEEK_LLM) },
    Splitting { lone_digits: true, ..splitting(&["deepseek-coder"], DEEPSEEK_CODER) },
    splitting(&["deepseek-v3"], DEEPSEEK_V3),
];

impl Splitting {
    fn apply(&self, bpe: &mut Bpe) {
        let splits = self.patterns.iter().map(|pattern| {
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        });
        let digits = self.lone_digits.then(|| json!({"type": "Digits", "individual_digits": true}));
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": self.patterns.is_empty()});
        let mut all: Vec<Value> = splits.chain(digits).chain([bytes]).collect();
        bpe.pre_tokenizer = match all.len() {
            1 => all.remove(0),
            _ => json!({"type": "Sequence", "pretokenizers": all}),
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
    let Vocabulary { kind, mut tokens, prefix, suffix, json } = vocabulary;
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
    for (id, (token, kind)) in tokens.iter_mut().enumerate() {
        if *kind == TokenKind::UserDefined && is_deepseek_marker(token) {
            *kind = TokenKind::Control;
        }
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
fn behaviour(bpe: &Bpe) -> Option<(Vec<Value>, Value, bool)> {
    let json = bpe.json_around(r#"{"type":"BPE","vocab":{},"merges":[]}"#);
    let mut canonical: Value =
        serde_json::from_str(&tokenizers::canonicalize_str(&json).ok()?).ok()?;
    let whole_words = bpe.model.get("ignore_merges").is_some_and(|flag| flag == true);
    // It keeps an empty sequence, which is the same as none.
    let normalizers = steps(&canonical["normalizer"]).cloned().collect();
    Some((normalizers, canonical["pre_tokenizer"].take(), whole_words))
}
