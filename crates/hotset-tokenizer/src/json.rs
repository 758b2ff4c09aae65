//! Reading `tokenizer.json`.

use std::{collections::BTreeMap, fmt};

use hotset_format::{TokenKind, TokenizerJson, limits};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value, json};

use crate::{
    Error, Result,
    alphabet::{Alphabet, lone_byte},
    bpe::{Bpe, Merges, is_deepseek_marker, steps},
};

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Value>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

/// Read by hand: going through maps of values would take most of a small model's start-up.
#[derive(Default)]
struct Model {
    tokens: Tokens,
    merges: Vec<Merge>,
    options: Map<String, Value>,
}

#[derive(Default)]
struct Tokens(Vec<(String, TokenKind)>);

struct Merge((String, usize));

pub(crate) fn read(TokenizerJson { tokenizer, overrides }: &TokenizerJson) -> Result<Bpe> {
    let mut file: File = serde_json::from_str(tokenizer)
        .map_err(|e| Error::Tokenizer(format!("tokenizer.json: {e}")))?;
    file.add_tokens(overrides);
    let doubles_first_space = file.place_spaces(overrides);
    let File { added_tokens, normalizer, pre_tokenizer, post_processor, model } = file;
    let Model { mut tokens, merges, mut options } = model;
    options.insert("type".into(), "BPE".into());

    let is_bytes = steps(&pre_tokenizer).any(|step| step["type"] == "ByteLevel");
    for (token, kind) in tokens.0.iter_mut().filter(|_| !is_bytes) {
        if lone_byte(token).is_some() {
            *kind = TokenKind::Byte;
        }
    }
    for added in &added_tokens {
        let (Some(id), Some(text)) = (added["id"].as_u64(), added["content"].as_str()) else {
            return Err(Error::tokenizer("an added token lacks its id or content"));
        };
        let kind =
            if added["special"] == true { TokenKind::Control } else { TokenKind::UserDefined };
        tokens.put(id, text.to_owned(), kind).map_err(Error::tokenizer)?;
    }
    let unknown = options.get("unk_token").and_then(Value::as_str);
    if let Some(token) = unknown.and_then(|text| tokens.0.iter_mut().find(|token| token.0 == text))
    {
        token.1 = TokenKind::Unknown;
    }

    let prefixes = |step: &Value| match step["type"].as_str() {
        Some("Metaspace") => step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
        kind => kind == Some("Prepend"),
    };
    Ok(Bpe {
        alphabet: if is_bytes { Alphabet::Bytes } else { Alphabet::Pieces },
        space_prefix: { steps(&normalizer).chain(steps(&pre_tokenizer)).any(prefixes) },
        doubles_first_space,
        frame: frame(&post_processor)?,
        tokens: tokens.0,
        merges: Merges::Ranked(merges.into_iter().map(|merge| merge.0).collect()),
        model: options,
        normalizer,
        pre_tokenizer,
        added_tokens,
    })
}

impl File {
    /// Takes in the tokens that only `tokenizer_config.json` lists, or that it lists differently.
    fn add_tokens(&mut self, overrides: &Value) {
        let mut by_id: BTreeMap<_, _> =
            self.added_tokens.drain(..).map(|token| (token["id"].as_u64(), token)).collect();
        for (id, token) in overrides["added_tokens_decoder"].as_object().into_iter().flatten() {
            let (Ok(id), Some(token)) = (id.parse::<u64>(), token.as_object()) else { continue };
            let mut whole = json!({"id": id, "special": false, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
            token.iter().for_each(|(key, value)| whole[key] = value.clone());
            by_id.insert(Some(id), whole);
        }
        self.added_tokens.extend(by_id.into_values());
        for token in &mut self.added_tokens {
            if token["content"].as_str().is_some_and(is_deepseek_marker) {
                token["special"] = true.into();
            }
        }
    }

    /// `transformers` takes the places of a Llama tokenizer's added spaces from its config. Returns
    /// whether the file had SentencePiece's rule, by which a text that starts with a space gets one too.
    fn place_spaces(&mut self, overrides: &Value) -> bool {
        let is_llama = matches!(
            overrides["tokenizer_class"].as_str(),
            Some("LlamaTokenizer" | "LlamaTokenizerFast")
        );
        if !is_llama || steps(&self.pre_tokenizer).any(|step| step["type"] != "Metaspace") {
            return false;
        }
        let scheme = match (&overrides["add_prefix_space"], &overrides["legacy"]) {
            (Value::Bool(false), _) => "never",
            (_, Value::Bool(true)) => "always",
            _ => "first",
        };
        self.pre_tokenizer = json!({"type": "Metaspace", "replacement": "\u{2581}", "prepend_scheme": scheme, "split": false});
        steps(&self.normalizer.take()).any(|step| step["type"] == "Prepend") && scheme != "never"
    }
}

fn frame(post_processor: &Value) -> Result<[Vec<u32>; 2]> {
    let mut frame = [Vec::new(), Vec::new()];
    for step in steps(post_processor).filter(|step| step["type"] != "ByteLevel") {
        let pieces = step["single"].as_array().filter(|_| step["type"] == "TemplateProcessing");
        let unsupported =
            || Error::Tokenizer(format!("the post-processor {} is not supported", step["type"]));
        let mut side = 0;
        for piece in pieces.ok_or_else(unsupported)? {
            match piece["SpecialToken"]["id"].as_str() {
                Some(name) => {
                    let ids = Vec::<u32>::deserialize(&step["special_tokens"][name]["ids"]);
                    frame[side].extend(ids.map_err(Error::tokenizer)?);
                }
                None => side = 1,
            }
        }
    }
    Ok(frame)
}

impl Tokens {
    fn put(&mut self, id: u64, text: String, kind: TokenKind) -> Result<(), String> {
        if id >= limits::VOCABULARY as u64 {
            return Err(format!("token id {id} is past the limit of {}", limits::VOCABULARY));
        }
        self.0.resize(self.0.len().max(id as usize + 1), (String::new(), TokenKind::Unused));
        self.0[id as usize] = (text, kind);
        Ok(())
    }
}

/// Implements `Deserialize` for a type from the methods of a visitor.
macro_rules! deserialize {
    ($type:ident, $expecting:literal, $($methods:tt)*) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Reader;
                impl<'de> Visitor<'de> for Reader {
                    type Value = $type;
                    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                        f.write_str($expecting)
                    }
                    $($methods)*
                }
                deserializer.deserialize_any(Reader)
            }
        }
    };
}

deserialize! { Model, "a model",
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Model, A::Error> {
        let mut model = Model::default();
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "vocab" => model.tokens = map.next_value()?,
                "merges" => model.merges = map.next_value()?,
                "type" => match map.next_value::<String>()?.as_str() {
                    "BPE" => {}
                    other => return Err(de::Error::custom(format!("only BPE is supported, not {other}"))),
                },
                _ => drop(model.options.insert(key, map.next_value()?)),
            }
        }
        Ok(model)
    }
}

deserialize! { Tokens, "a BPE vocabulary",
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Tokens, A::Error> {
        let mut tokens = Tokens::default();
        while let Some((text, id)) = map.next_entry()? {
            tokens.put(id, text, TokenKind::Normal).map_err(de::Error::custom)?;
        }
        Ok(tokens)
    }
}

deserialize! { Merge, "a pair of tokens",
    fn visit_str<E: de::Error>(self, pair: &str) -> Result<Merge, E> {
        Merges::join(pair.to_owned()).map(Merge).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Merge, A::Error> {
        let mut part = |index| pair.next_element::<String>()?.ok_or_else(|| de::Error::invalid_length(index, &self));
        let left: String = part(0)?;
        let split = left.len();
        Ok(Merge((left + &part(1)?, split)))
    }
}
