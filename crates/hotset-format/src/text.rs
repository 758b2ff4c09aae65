//! What a model's files say about text: its tokenizer, its chat template and how it samples.

use std::{collections::BTreeMap, path::Path};

use crate::{
    Error, Result,
    error::{invalid, within},
    limits,
    storage::refuse_stand_ins,
};

/// Everything about a model but its weights and its maths.
#[derive(Clone, Debug, Default)]
pub struct TextSpec {
    /// Absent where the files hold no tokenizer.
    pub tokenizer: Option<TokenizerData>,
    /// Jinja source.
    pub chat_template: Option<String>,
    /// The text of special tokens, under names such as `bos_token`.
    pub named_tokens: BTreeMap<String, String>,
    /// What an empty prompt starts from.
    pub start_token: Option<u32>,
    /// The tokens that end a generation.
    pub end_tokens: Vec<u32>,
    /// How the model's authors suggest sampling.
    pub sampling: SamplingDefaults,
}

/// A checkpoint's generation config. Without a temperature, sampling is greedy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
}

/// A tokenizer as it is stored.
#[derive(Clone, Debug)]
pub enum TokenizerData {
    /// A checkpoint's form.
    Json(TokenizerJson),
    /// GGUF's form.
    Vocabulary(Vocabulary),
}

/// A tokenizer in `transformers`' terms.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenizerJson {
    /// The text of a `tokenizer.json`.
    pub tokenizer: String,
    /// The entries of `tokenizer_config.json` that override it.
    pub overrides: serde_json::Value,
}

/// A tokenizer in GGUF's terms.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    /// How text is split into tokens.
    pub kind: VocabularyKind,
    /// Each id's text and kind.
    pub tokens: Vec<(String, TokenKind)>,
    /// The token put before a text.
    pub prefix: Option<u32>,
    /// The token put after a text.
    pub suffix: Option<u32>,
    /// The whole `tokenizer.json`, where the above cannot express it.
    pub json: Option<TokenizerJson>,
}

/// How a vocabulary splits text.
#[derive(Clone, Debug, PartialEq)]
pub enum VocabularyKind {
    /// Byte-level BPE.
    BytePair {
        /// Pairs in order of rank, with a space between the two.
        merges: Vec<String>,
        /// llama.cpp's name for the splitting that comes first.
        pre_tokenizer: String,
    },
    /// SentencePiece BPE, with bytes to fall back on.
    SentencePiece {
        /// Of two possible merges, the one that gives the higher score comes first.
        scores: Vec<f32>,
        /// Whether a space is put before a text.
        space_prefix: bool,
        /// Whether a turn's markers swallow the white space after them, as Phi-3's do.
        markers_take_spaces: bool,
    },
}

/// What a token is, numbered as in GGUF and SentencePiece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// Text.
    Normal = 1,
    /// Stands for what cannot be encoded.
    Unknown,
    /// Marks structure, and is not text.
    Control,
    /// Text that is matched whole, before any splitting.
    UserDefined,
    /// Padding.
    Unused,
    /// One byte, written like `<0x0A>`.
    Byte,
}

impl TokenKind {
    pub(crate) fn from_number(number: u64) -> Self {
        use TokenKind::*;
        let known = [Unknown, Control, UserDefined, Unused, Byte];
        known.into_iter().find(|kind| *kind as u64 == number).unwrap_or(Normal)
    }
}

/// Reads one of a model's small files, if it exists.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let size = match path.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        metadata => metadata.map_err(Error::io("read", path))?.len(),
    };
    let text = || {
        within("the file's size", size, limits::HEADER_BYTES)?;
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        refuse_stand_ins(&bytes)?;
        // A byte-order mark overrides UTF-8.
        match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(text.into_owned()),
            (_, encoding, true) => Err(invalid!("not valid {}; save it as UTF-8", encoding.name())),
        }
    };
    text().map(Some).map_err(|error| error.in_file(path))
}
