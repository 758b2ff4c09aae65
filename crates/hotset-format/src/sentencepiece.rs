//! SentencePiece's `tokenizer.model`, for checkpoints that have no `tokenizer.json`.

use prost::Message;
use serde_json::Value;

use crate::{
    Result, TokenKind, Vocabulary, VocabularyKind,
    config::Config,
    error::{invalid, unsupported, within},
    limits,
};

/// The fields of `sentencepiece_model.proto` that affect encoding.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(uint64, tag = "3")]
    kind: u64,
}

#[derive(Message)]
struct Trainer {
    #[prost(uint64, tag = "3")]
    algorithm: u64,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    space_prefix: Option<bool>,
}

/// `options` is the checkpoint's `tokenizer_config.json`.
pub(crate) fn read(bytes: &[u8], options: &Config) -> Result<Vocabulary> {
    const BPE: u64 = 2;
    // An empty piece takes two bytes, and twenty times that once parsed.
    within("the file's size", bytes.len() as u64, 4 * limits::VOCABULARY)?;
    let model = Model::decode(bytes).map_err(|e| invalid!("not a SentencePiece model: {e}"))?;
    if model.trainer.algorithm != BPE || !model.normalizer.character_map.is_empty() {
        return Err(unsupported!("only plain BPE is read from this file; add a tokenizer.json"));
    }
    let mut scores: Vec<f32> = model.pieces.iter().map(|piece| piece.score).collect();
    let token = |piece: Piece| (piece.text, TokenKind::from_number(piece.kind));
    let mut tokens: Vec<_> = model.pieces.into_iter().map(token).collect();

    let added = options.get("added_tokens_decoder").and_then(Value::as_object);
    for (id, token) in added.into_iter().flatten() {
        let (Ok(id), Some(text)) = (id.parse(), token["content"].as_str()) else { continue };
        let id = within("an added token's id", id, limits::VOCABULARY)?;
        tokens.resize(tokens.len().max(id + 1), (String::new(), TokenKind::Unused));
        if tokens[id].1 != TokenKind::Unknown {
            let special = token["special"] == true;
            tokens[id] =
                (text.into(), if special { TokenKind::Control } else { TokenKind::UserDefined });
        }
    }
    scores.resize(tokens.len(), 0.0);

    let named = |name: &str, usual: &str| {
        let text =
            options.get(name).and_then(|token| token.get("content").unwrap_or(token).as_str());
        tokens.iter().position(|token| token.0 == text.unwrap_or(usual)).map(|id| id as u32)
    };
    let markers_take_spaces = added.into_iter().flatten().any(|(_, token)| token["rstrip"] == true);
    let adds_prefix = options.parse("add_bos_token")?.unwrap_or(true);
    let adds_suffix = options.flag("add_eos_token")?;
    let space_prefix = options.parse("add_prefix_space")?.or(model.normalizer.space_prefix);
    Ok(Vocabulary {
        kind: VocabularyKind::SentencePiece {
            scores,
            space_prefix: space_prefix.unwrap_or(true),
            markers_take_spaces,
        },
        prefix: named("bos_token", "<s>").filter(|_| adds_prefix),
        suffix: named("eos_token", "</s>").filter(|_| adds_suffix),
        tokens,
        json: None,
    })
}
