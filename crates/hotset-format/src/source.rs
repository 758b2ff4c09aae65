//! Opening a model, whichever form it has.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    Checkpoint, DType, Error, ModelSpec, Result, TextSpec,
    error::{invalid, unsupported},
    folder,
    gguf::{self, reader::Gguf},
    llama2c::Llama2c,
    storage::Storage,
};

const ONLY_A_PART: &str = "this is only a part of a checkpoint; name its folder";

/// A model's files, recognized by their contents. Weights and text are read apart, on demand.
#[derive(Debug)]
pub struct Source {
    path: PathBuf,
    form: Form,
    tokenizer_folder: PathBuf,
}

#[derive(Debug)]
enum Form {
    Folder,
    /// A `config.json` alone.
    Config,
    Gguf(Gguf),
    Llama2c(Llama2c),
}

impl Source {
    /// Opens a checkpoint folder, a GGUF file or a llama2.c file. A `config.json` opens too, for
    /// its [`Self::outline`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let metadata = path.metadata().map_err(Error::io("open", path))?;
        if metadata.is_dir() {
            return Ok(Self {
                path: path.into(),
                form: Form::Folder,
                tokenizer_folder: path.into(),
            });
        }
        if !metadata.is_file() {
            return Err(invalid!(
                "{} is not a regular file, so it cannot be mapped",
                path.display()
            ));
        }
        Self::recognize(path, &Storage::map(path)?)
    }

    /// Opens a GGUF or llama2.c file that is already in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::recognize(Path::new("(memory)"), &Arc::new(Storage::Owned(bytes)))
    }

    fn recognize(path: &Path, storage: &Arc<Storage>) -> Result<Self> {
        let bytes = storage.bytes();
        let form = if bytes.starts_with(&gguf::MAGIC[..bytes.len().min(4)]) {
            Form::Gguf(gguf::open_first(path, storage)?)
        } else if path.extension().is_some_and(|extension| extension == "json")
            && bytes.trim_ascii_start().starts_with(b"{")
        {
            Form::Config
        } else if let Some(model) = Llama2c::parse(storage).map_err(|error| error.in_file(path))? {
            Form::Llama2c(model)
        } else {
            let problem = match bytes {
                [b'P', b'K', ..] | [0x80, 2..=5, ..] => folder::PICKLE_ADVICE,
                [_, _, _, _, _, _, _, _, b'{', ..] | [b'{', ..] => ONLY_A_PART,
                _ => "not a GGUF file, a llama2.c file or a checkpoint folder",
            };
            return Err(unsupported!("{}: {problem}", path.display()));
        };
        Ok(Self { path: path.into(), form, tokenizer_folder: path.with_file_name("") })
    }

    /// Takes a llama2.c file's tokenizer from `folder`, not from beside the file.
    pub fn with_tokenizer_folder(self, folder: PathBuf) -> Self {
        Self { tokenizer_folder: folder, ..self }
    }

    /// Refuses a checkpoint folder whose config is unsupported, even before it has any weights.
    pub fn check_config(&self) -> Result<()> {
        match self.form {
            Form::Folder => folder::config(&self.path).map(drop),
            _ => Ok(()),
        }
    }

    /// For a `config.json`, or a folder that has one and no weights: the model that it describes,
    /// and the type that its matrices would run in. Otherwise `None`; see [`Self::checkpoint`].
    pub fn outline(&self) -> Result<Option<(ModelSpec, DType)>> {
        match self.form {
            Form::Config => folder::outline(&self.path).map(Some),
            Form::Folder if !folder::has_weights(&self.path) => {
                folder::outline(&self.path.join("config.json")).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Finds and checks every tensor. No weights are read yet.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        match &self.form {
            Form::Folder => folder::checkpoint(&self.path),
            Form::Config => Err(unsupported!("{ONLY_A_PART}").in_file(&self.path)),
            Form::Gguf(first) => gguf::checkpoint(&self.path, first),
            Form::Llama2c(model) => model.checkpoint(&self.path).map_err(|e| e.in_file(&self.path)),
        }
    }

    /// Reads the tokenizer, the chat template and the sampling defaults.
    pub fn text(&self) -> Result<TextSpec> {
        match &self.form {
            Form::Folder => folder::text(&self.path),
            Form::Config => Err(unsupported!("{ONLY_A_PART}").in_file(&self.path)),
            Form::Gguf(first) => {
                gguf::text::read(&first.metadata).map_err(|e| e.in_file(&self.path))
            }
            Form::Llama2c(model) => model.text(&self.tokenizer_folder),
        }
    }
}
