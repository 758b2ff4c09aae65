//! From a folder of text files to a small LFM2 model in q8_0, sized to a cache.
//!
//! It uses every core, a text on each. Set `RAYON_NUM_THREADS=1` in the environment: otherwise candle
//! starts threads of its own too, and training takes about three times as long.
//!
//! ```no_run
//! use hotset_train::{Settings, Trainer};
//!
//! let mut trainer = Trainer::new("books".as_ref(), "model.gguf".as_ref(), &Settings::new(2 << 20))?;
//! while trainer.step()? {}
//! println!("{} bits a byte", trainer.finish()?.bits_per_byte);
//! # Ok::<(), hotset_train::Error>(())
//! ```
#![forbid(unsafe_code)]

mod corpus;
mod network;
mod optimizer;
mod resume;
mod shape;
mod trainer;
mod vocabulary;

use std::path::{Path, PathBuf};

pub use corpus::Corpus;
pub use trainer::{Point, Settings, Summary, Trainer};

/// The result of training.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be trained.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The corpus or the settings cannot give a model.
    #[error("{0}")]
    Invalid(String),
    /// The operating system refused.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// Which file.
        path: PathBuf,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The model could not be written.
    #[error(transparent)]
    Format(#[from] hotset_format::Error),
    /// The corpus could not be tokenized.
    #[error(transparent)]
    Text(#[from] hotset_tokenizer::Error),
    /// The arithmetic failed.
    #[error("training failed: {0}")]
    Tensor(#[from] candle_core::Error),
}

impl Error {
    fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}
