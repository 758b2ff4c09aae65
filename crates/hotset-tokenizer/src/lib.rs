//! Text to token ids and back, with streaming decode and chat templates.
//!
//! ```
//! use hotset_format::Checkpoint;
//! use hotset_tokenizer::Tokenizer;
//!
//! let config = r#"{"model_type": "llama", "vocab_size": 2000, "hidden_size": 8,
//!     "num_hidden_layers": 1, "num_attention_heads": 1}"#;
//! let tokenizer = Tokenizer::new(Checkpoint::synthetic(config, 0)?.synthetic_text())?;
//! let ids = tokenizer.encode("to be, or 不", false)?;
//! assert_eq!(tokenizer.decode(&ids), "to be, or 不");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod alphabet;
mod bpe;
mod chat;
mod gguf;
#[cfg(feature = "grammar")]
mod grammar;
mod json;
mod stream;
mod template;
mod tokenizer;

pub use chat::Message;
#[cfg(feature = "grammar")]
pub use grammar::{Grammar, Grammars, Matcher};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;

/// The result of tokenizing.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why text could not be turned into tokens.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files hold no tokenizer.
    #[error("this model has no tokenizer; put its tokenizer.json beside it")]
    Missing,
    /// The tokenizer is damaged, or of a kind that is not implemented.
    #[error("cannot use the tokenizer: {0}")]
    Tokenizer(String),
    /// The model has no chat template.
    #[error("this model has no chat template; use an instruction-tuned model, or `generate`")]
    NoTemplate,
    /// The chat template is damaged, or refused the conversation.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// The schema or the pattern is wrong, or too complex to follow.
    #[error("cannot constrain the output: {0}")]
    Grammar(String),
}

impl Error {
    fn tokenizer(cause: impl std::fmt::Display) -> Self {
        Self::Tokenizer(cause.to_string())
    }
}
