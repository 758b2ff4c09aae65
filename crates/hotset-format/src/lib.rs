//! Model files: Hugging Face checkpoints, GGUF and llama2.c in, GGUF out.
//!
//! A family maps its config and tensor names onto one [`ModelSpec`]. The spec is lowered once into
//! a [`Program`] of coarse [`Step`]s, which name the [`Weight`]s that a [`Checkpoint`] supplies.
//!
//! ```
//! use hotset_format::{Checkpoint, DType, Precision, Source, export};
//!
//! let config = r#"{"model_type": "llama", "vocab_size": 300, "hidden_size": 64,
//!     "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}"#;
//! let checkpoint = Checkpoint::synthetic(config, 7)?;
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("tiny.gguf");
//! let precision = Precision { dtype: Some(DType::Q8_0), head_dtype: None };
//! export(&checkpoint, &checkpoint.synthetic_text(), precision, &path)?;
//! assert_eq!(Source::open(&path)?.checkpoint()?.spec().width, 64);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod binding;
mod checkpoint;
mod codec;
mod config;
mod cursor;
mod dtype;
mod error;
mod export;
mod family;
mod folder;
mod gguf;
pub mod limits;
mod llama2c;
mod lower;
mod program;
mod reader;
mod rope;
mod sentencepiece;
mod source;
mod spec;
mod storage;
mod synthetic;
mod tensor;
mod text;

pub use checkpoint::{Checkpoint, Precision};
pub use codec::Unpacked;
pub use dtype::{BlockForm, DType, Levels};
pub use error::{Error, Result};
pub use export::{export, export_size};
pub use folder::{PICKLE_ADVICE, SHARD_INDEX, TEXT_FILES, WEIGHTS_FILE, shard_names};
pub use gguf::split_names;
pub use program::{
    Attention, Convolution, Experts, Input, LatentProjections, Program, Project, Projections, Role,
    Step, Up, Weight,
};
pub use reader::Reader;
pub use rope::{Rope, RopeScaling};
pub use source::Source;
pub use spec::{
    Activation, FeedForward, Groups, Latent, Layer, Mixer, ModelSpec, NormKind, Routing, Scoring,
};
pub use tensor::{Sectors, Tensor};
pub use text::{
    SamplingDefaults, TextSpec, TokenKind, TokenizerData, TokenizerJson, Vocabulary, VocabularyKind,
};
