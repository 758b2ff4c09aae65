//! From a model's name to its files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use hotset_format::Source;

use crate::{Error, Options, Result};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// The bytes that have arrived.
    pub done: u64,
    /// Its size.
    pub total: u64,
}

pub(crate) type Progress = Arc<dyn Fn(Download<'_>) + Send + Sync>;

/// Which of a model's files will be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Text,
    /// The config will do, unless the weights are at hand.
    Outline,
    Everything,
}

/// Where a model is. Any path or name converts to this.
#[derive(Clone)]
pub enum Location {
    /// A GGUF file, a checkpoint folder or a llama2.c file. With the `hub` feature it may also be
    /// `org/name`, `org/name/file.gguf`, either with `@revision`, or a short name.
    Named(PathBuf),
    /// The bytes of a GGUF file, such as one built into the program.
    Memory(Vec<u8>),
}

impl<P: AsRef<Path>> From<P> for Location {
    fn from(name: P) -> Self {
        Self::Named(name.as_ref().to_owned())
    }
}

pub(crate) fn locate(model: Location, need: Need, options: &Options) -> Result<Source> {
    let model = match model {
        Location::Named(name) => name,
        Location::Memory(bytes) => return Ok(Source::from_bytes(bytes)?),
    };
    if model.exists() {
        return Ok(Source::open(model)?);
    }
    #[cfg(feature = "hub")]
    if let Some(name) = model.to_str().and_then(crate::hub::Name::parse) {
        return name.fetch(need, options.progress.as_ref());
    }
    let _ = (need, &options.progress);
    let others = match cfg!(feature = "hub") {
        true => "nor is it a Hugging Face id like org/name, or a short name like SmolLM2-135M",
        false => "and Hugging Face ids need the `hub` feature",
    };
    Err(Error::NotFound(format!("there is no file or folder `{}`, {others}", model.display())))
}
